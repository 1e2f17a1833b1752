"""Two sweeps, cell by cell: what changed, how sure that is, and what else differs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tinydiffusion.analysis.groups import Group
from tinydiffusion.analysis.intervals import CONFIDENCE, Ratio
from tinydiffusion.analysis.table import interval_notes
from tinydiffusion.result import ALL_STAGES

Pair = tuple[Group, Group]


def compare(before: Sequence[Group], after: Sequence[Group], limit: float | None) -> dict[str, Any]:
    """The layout of `compare --json`. `limit` is the slowdown that is allowed, as a fraction."""
    pairs = match(before, after)
    timed = [(a, b) for a, b in pairs if a.total_ms and b.total_ms]
    # Bonferroni's correction: all the cells together raise a false alarm at most 5% of the time.
    strict = 1 - (1 - CONFIDENCE) / max(len(timed), 1)
    cells = [_cell(a, b, limit, strict) for a, b in pairs]
    paired = {id(group) for pair in pairs for group in pair}
    ran = [(a, b) for a, b in pairs if bool(a.done) == bool(b.done)]  # else one is unresolved
    notes = interval_notes([ratio for a, b in timed if (ratio := b.over(a))])
    if any(group.first.result.random_weights for pair in pairs for group in pair):
        notes.append("Cells with random weights show time and memory, and no picture quality.")
    return {
        "cells": cells,
        "only_in_a": [group.label for group in before if id(group) not in paired],
        "only_in_b": [group.label for group in after if id(group) not in paired],
        "differences": {
            "machine": _differences(ran, _hardware),
            "versions": _differences(ran, lambda group: group.machine.get("versions", {})),
            "config": _differences(ran, _settings),
        },
        "fail_above": limit,
        "regressions": [cell["cell"] for cell in cells if cell["regression"]],
        "notes": notes,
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


def _cell(a: Group, b: Group, limit: float | None, strict: float) -> dict[str, Any]:
    stages = {
        stage: {"a_ms": a.median_ms(stage), "b_ms": b.median_ms(stage), **_change(ratio)}
        for stage in (*ALL_STAGES, "total")
        if (ratio := b.over(a, stage))
    }
    total = b.over(a, confidence=strict)
    slower = total and total.verdict == "slower" and 1 / total.value - 1 > (limit or 0)
    broke = bool(a.done) and not b.done
    return {
        "cell": b.label if a.label == b.label else f"{a.label} -> {b.label}",
        "a_status": a.first.result.status,
        "b_status": b.first.result.status,
        "stages": stages,
        "regression": limit is not None and bool(slower or broke),
    }


def _change(speed_up: Ratio) -> dict[str, Any]:
    """As fractions of the earlier time: 0.1 is 10% slower."""
    ends = {"change": speed_up.value, "low": speed_up.high, "high": speed_up.low}
    return {name: end and 1 / end - 1 for name, end in ends.items()} | {"verdict": speed_up.verdict}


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
