"""Two sweeps, cell by cell: what changed, how sure that is, and what else differs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from tinydiffusion.analysis import intervals
from tinydiffusion.analysis.gate import Gate
from tinydiffusion.analysis.groups import Group
from tinydiffusion.analysis.intervals import CONFIDENCE, Ratio
from tinydiffusion.analysis.table import interval_notes
from tinydiffusion.result import ALL_STAGES, Quality

Pair = tuple[Group, Group]


def compare(
    before: Sequence[Group], after: Sequence[Group], limit: float | None, gate: Gate | None = None
) -> dict[str, Any]:
    """The layout of `compare --json`. `limit` is the slowdown that is allowed, as a fraction."""
    gate = gate or Gate()
    pairs = match(before, after)
    timed = [(a, b) for a, b in pairs if a.total_ms and b.total_ms]
    # Bonferroni's correction: all the cells together raise a false alarm at most 5% of the time.
    confidence = 1 - (1 - CONFIDENCE) / max(len(timed), 1)
    cells = [_cell(a, b, limit, confidence) for a, b in pairs]
    paired = {id(group) for pair in pairs for group in pair}
    only_in_a = [group for group in before if id(group) not in paired]
    only_in_b = [group for group in after if id(group) not in paired]
    ran = [(a, b) for a, b in pairs if bool(a.done) == bool(b.done)]  # else one is still `auto`
    ratios = [ratio for a, b in timed if (ratio := b.over(a))]
    notes = interval_notes(ratios)
    if any(group.first.result.random_weights for pair in pairs for group in pair):
        notes.append("Cells with random weights show time and memory, and no image quality.")
    warnings = []
    if limit is not None and any(ratio.one_round for ratio in ratios):
        warnings.append(
            "--fail-above has only one round to go on, so it may fail on noise or miss a "
            "regression. Run both sweeps with rounds=auto."
        )
    return {
        "cells": cells,
        "only_in_a": [group.label for group in only_in_a],
        "only_in_b": [group.label for group in only_in_b],
        "differences": {
            "machine": _differences(ran, _hardware),
            "versions": _differences(ran, lambda group: group.machine.get("versions", {})),
            "config": _differences(ran, _settings),
        },
        "fail_above": limit,
        "regressions": [cell["cell"] for cell in cells if cell["regression"]],
        "notes": notes,
        **asdict(gate),
        "failures": gate.failures(zip(cells, pairs, strict=True), only_in_a, only_in_b, limit),
        "warnings": warnings,
    }


def match(before: Sequence[Group], after: Sequence[Group]) -> list[Pair]:
    """By request. Of the rest, a key that is constant within each sweep may differ between them."""
    varying = sorted(_varying(before) | _varying(after))

    def varied(group: Group) -> str:
        settings = _settings(group)
        return str([settings.get(key) for key in varying])

    pairs: list[Pair] = []
    left, right = list(before), list(after)
    for signature in (lambda group: group.first.result.cell_id, varied):
        waiting = defaultdict(list)
        for group in left:
            waiting[signature(group)].append(group)
        unmatched = []
        for group in right:
            if candidates := waiting[signature(group)]:
                pairs.append((candidates.pop(0), group))
            else:
                unmatched.append(group)
        left, right = [group for some in waiting.values() for group in some], unmatched
    return pairs


def _cell(a: Group, b: Group, limit: float | None, confidence: float) -> dict[str, Any]:
    stages = {
        stage: _stage(a, b, stage, ratio)
        for stage in (*ALL_STAGES, "total")
        if (ratio := b.over(a, stage))
    }
    slower = False
    if "total" in stages:
        total = _with_any_interval(a, b, "total", confidence)
        slower = _direction(total) == "slower" and 1 / total.value - 1 > (limit or 0)
    broke = bool(a.done) and not b.done
    return {
        "cell": b.label if a.label == b.label else f"{a.label} -> {b.label}",
        "a_status": a.first.result.status,
        "b_status": b.first.result.status,
        "a_rounds": len(a.done),
        "b_rounds": len(b.done),
        "stages": stages,
        "memory": _memory(a, b),
        "fidelity": {"a": _fidelity(a.quality), "b": _fidelity(b.quality)},
        "regression": limit is not None and (slower or broke),
    }


def _stage(a: Group, b: Group, stage: str, speed_up: Ratio) -> dict[str, Any]:
    """Changes are fractions of the earlier time: 0.1 is 10% slower."""
    spanned = _with_any_interval(a, b, stage, CONFIDENCE)
    return {
        "a_ms": a.median_ms(stage),
        "b_ms": b.median_ms(stage),
        "change": 1 / speed_up.value - 1,
        "low": spanned.high and 1 / spanned.high - 1,
        "high": spanned.low and 1 / spanned.low - 1,
        "verdict": _direction(spanned),
        "one_round": speed_up.one_round,
        "finding": speed_up.verdict,
    }


def _with_any_interval(a: Group, b: Group, stage: str, confidence: float) -> Ratio:
    """With one round, that of the runs. Only the JSON and `--fail-above` go by it."""
    ratio = b.over(a, stage, confidence=confidence)
    if ratio and not ratio.one_round:
        return ratio
    return intervals.welch(a.samples(stage), b.samples(stage), confidence)


def _direction(ratio: Ratio) -> str:
    """The JSON's `verdict`, where a tie is any interval that includes no change."""
    if ratio.low is None or ratio.high is None:
        return "unknown"
    if ratio.low > 1:
        return "faster"
    return "slower" if ratio.high < 1 else "tie"


def _memory(a: Group, b: Group) -> dict[str, dict[str, float]]:
    """The peaks that both sides have."""
    found = {}
    for name, read in (("rss", attrgetter("peak_rss_mb")), ("gpu", attrgetter("peak_gpu_mb"))):
        a_mb, b_mb = a.median(read), b.median(read)
        if a_mb and b_mb:
            found[name] = {"a_mb": a_mb, "b_mb": b_mb, "change": b_mb / a_mb - 1}
    return found


def _fidelity(quality: Quality | None) -> dict[str, Any] | None:
    if quality is None:
        return None
    return asdict(quality) | {"words": quality.words, "summary": str(quality)}


def _settings(group: Group) -> dict[str, Any]:
    config = {key: value for key, value in group.config.items() if key not in ("options", "hub_id")}
    return config | {f"engine.{key}": value for key, value in group.config["options"].items()}


def _hardware(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.machine.items() if key != "versions"}


def _varying(groups: Sequence[Group]) -> set[str]:
    settings = [_settings(group) for group in groups if group.done] or [*map(_settings, groups)]
    keys = {key for one in settings for key in one if not key.startswith("engine.")}
    varying = {key for key in keys if len({str(one.get(key)) for one in settings}) > 1}
    options = {key for one in settings for key in one} - keys  # each is only some engines'
    return varying | {k for k in options if len({str(s[k]) for s in settings if k in s}) > 1}


def _differences(pairs: Sequence[Pair], read: Callable[[Group], Any]) -> list[dict[str, Any]]:
    found = {}
    for a, b in pairs:
        first, second = read(a), read(b)
        for key in {**first, **second}:
            if first.get(key) != second.get(key):
                entry = {"key": key, "a": first.get(key), "b": second.get(key)}
                found[str(entry)] = entry
    return list(found.values())
