"""The page of `compare`: what changed from one sweep to another, and then the evidence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tinydiffusion.analysis.comparison import match
from tinydiffusion.analysis.groups import Group
from tinydiffusion.analysis.labels import label_peers
from tinydiffusion.analysis.report import sheet, words
from tinydiffusion.analysis.report.figures import MAX_BARS, Plot
from tinydiffusion.analysis.report.findings import Point
from tinydiffusion.analysis.report.page import MAX_PLOTTED, Sources
from tinydiffusion.analysis.report.rendering import engine_colour, render
from tinydiffusion.analysis.report.tables import NOTHING, Row, Table, Value, image_value
from tinydiffusion.analysis.report.words import count, listed
from tinydiffusion.analysis.report.workloads import titles
from tinydiffusion.analysis.table import number
from tinydiffusion.files import publish
from tinydiffusion.result import DIFFERENT

PAGE = "compare.html"
MAX_STRIPS = 100
_TONES = {"faster": "good", "slower": "bad"}
_CHECKS = ("fail_above", "min_psnr", "max_perceptual", "fail_memory_above")


class Change(NamedTuple):
    a: Group
    b: Group
    found: Mapping[str, Any]  # its entry in `compare --json`
    label: str  # within its workload

    @property
    def total(self) -> Mapping[str, Any]:
        return dict(self.found["stages"].get("total", {}))


@dataclass
class Section:
    title: str
    table: Table
    stages: Table | None
    plots: list[Plot]
    strips: list[sheet.Strip]


def write_changes(
    before: Sequence[Group],
    after: Sequence[Group],
    outcome: Mapping[str, Any],
    folder: Path,
    sources: Sources,
) -> Path:
    """`outcome` is that of `comparison.compare` for the same cells."""
    workloads = _workloads(match(before, after), outcome["cells"])
    named = {
        f"{change.label} at {brief}" if brief else change.label: change
        for brief, changes in zip(_briefs(list(workloads)), workloads.values(), strict=True)
        for change in changes
    }
    per_workload = max(1, MAX_STRIPS // max(1, len(workloads)))
    sections = [
        Section(
            title,
            _table(changes),
            _stage_table(changes),
            _plots(changes) if index < MAX_PLOTTED else [],
            _strips(changes[:per_workload]) if index < MAX_STRIPS else [],
        )
        for index, (title, changes) in enumerate(workloads.items())
    ]
    a, b = (
        listed([*dict.fromkeys(f"“{sources.names[cell.sweep]}”" for cell in side)])
        for side in (before, after)
    )
    timed = {name: change for name, change in named.items() if change.total}
    worst = max(timed.values(), key=lambda change: change.total["change"], default=None)
    page = render(
        PAGE,
        title=f"From {a} to {b}",
        subtitle=f"A is {a}, and B is {b} · {count(len(named), 'cell')} in both",
        headline=_headline(named),
        points=[_time(timed), _images(named), _memory(named)],
        gate=_gate(outcome),
        outcome=outcome,
        command=worst and sources.command(worst.b),
        sections=sections,
        differences=_differences(outcome["differences"]),
        map_note=sheet.MAP_NOTE,
    )
    folder.mkdir(parents=True, exist_ok=True)
    publish(folder / PAGE, page)
    return folder / PAGE


def _workloads(
    pairs: Sequence[tuple[Group, Group]], entries: Sequence[Mapping[str, Any]]
) -> dict[str, list[Change]]:
    """By B's request, and within one, the largest slowdown first."""
    by_work: dict[Any, list[Change]] = {}
    for (a, b), found in zip(pairs, entries, strict=True):
        by_work.setdefault((b if b.done else a).work, []).append(Change(a, b, found, ""))
    sets = list(by_work.values())
    shown = [[one.b if one.b.done else one.a for one in changes] for changes in sets]
    workloads = {}
    for title, changes, cells in zip(titles(shown), sets, shown, strict=True):
        labels = label_peers([cell.first.result for cell in cells], [""] * len(cells))
        changes = [one._replace(label=text) for one, text in zip(changes, labels, strict=True)]
        workloads[title] = sorted(changes, key=lambda one: -one.total.get("change", -1))
    return workloads


def _briefs(titles: Sequence[str]) -> list[str]:
    """Each title without the parts that all have, unless two would then be alike."""
    parts = [title.split(", ") for title in titles]
    shared = set.intersection(*map(set, parts))
    briefs = [" ".join(part for part in own if part not in shared) for own in parts]
    return briefs if len(set(briefs)) == len(briefs) else list(titles)


def _with_finding(changes: Mapping[str, Change], finding: str) -> list[str]:
    return [name for name, change in changes.items() if change.total.get("finding") == finding]


def _worse_images(changes: Mapping[str, Change]) -> list[str]:
    def different(cell: Group) -> bool:
        return words.quality_words(cell)[0] == DIFFERENT

    return [name for name, one in changes.items() if different(one.b) and not different(one.a)]


def _headline(changes: Mapping[str, Change]) -> Value:
    broke = [name for name, one in changes.items() if one.a.done and not one.b.done]
    among = f"of {count(len(changes), 'cell')}"
    for some, what in (
        (broke, "no longer runs"),
        (_worse_images(changes), "changes the image in"),
        (_with_finding(changes, "slower"), "is slower in"),
    ):
        if some:
            return Value(f"B {what} {len(some)} {among}", listed(some), "bad")
    if faster := _with_finding(changes, "faster"):
        return Value(f"B is faster in {len(faster)} {among}", listed(faster), "good")
    if not any(change.total for change in changes.values()):
        return Value("No cell ran in both sweeps", "", "doubt")
    if _with_finding(changes, "unresolved"):
        return Value("The data cannot say whether the time changed", "", "doubt")
    return Value("B is as fast as A")


def _time(timed: Mapping[str, Change]) -> Point:
    if not timed:
        return Point("Time", "Not measured", "", "doubt")
    tally = [
        f"{len(names)} {word}"
        for finding, word in (
            ("slower", "slower"),
            ("faster", "faster"),
            ("tie", "tied"),
            ("unresolved", "unresolved"),
        )
        if (names := _with_finding(timed, finding))
    ]
    name, largest = max(timed.items(), key=lambda item: abs(item[1].total["change"]))
    value = _change(largest.total)
    detail = f"The largest change is in {name}: {value.text} ({value.note})."
    if _with_finding(timed, "unresolved"):
        detail += " To be sure, run both with rounds=auto."
    return Point("Time", ", ".join(tally), detail)


def _images(changes: Mapping[str, Change]) -> Point:
    ran = {name: one for name, one in changes.items() if one.b.done}
    known = {name: one.b.quality for name, one in ran.items() if one.b.quality}
    if not known:
        return Point("Image", "Never verified", "No image of B was compared.", "doubt")
    name = min(known, key=lambda one: known[one].psnr_db or 0)
    detail = (
        f"The furthest from its reference in B has {words.quality_figures(known[name])}: {name}."
    )
    if len(known) < len(ran):
        detail += f" Not verified: {listed([one for one in ran if one not in known])}."
    if any(one.b.first.result.random_weights for one in ran.values()):
        detail += " With random weights, the images are noise."
    if worse := _worse_images(changes):
        return Point("Image", f"{len(worse)} now visibly different", detail, "bad")
    if all(one.b.first.result.random_weights for one in ran.values()):
        return Point("Image", "Random weights", detail, "doubt")
    return Point("Image", "None became visibly different", detail, "good")


def _memory(changes: Mapping[str, Change]) -> Point:
    peaks = [
        (peak, kind, name)
        for name, change in changes.items()
        for kind, peak in change.found["memory"].items()
    ]
    if not peaks:
        return Point("Memory", "Not measured", "", "doubt")
    peak, kind, name = max(peaks, key=lambda one: abs(one[0]["change"]))
    sizes = f"{peak['a_mb']:,.0f} to {peak['b_mb']:,.0f} MB"
    detail = f"The largest change is in {name}: peak {kind.upper()} from {sizes}."
    return Point("Memory", f"{peak['change']:+.1%}", detail)


def _gate(outcome: Mapping[str, Any]) -> bool:
    """Whether any check was asked for."""
    return outcome["strict"] or any(outcome[name] is not None for name in _CHECKS)


def _change(stage: Mapping[str, Any]) -> Value:
    text, finding = f"{stage['change']:+.1%}", stage["finding"]
    if stage["one_round"]:
        return Value(text, "one round")
    if finding == "unresolved":
        return Value(text, finding)
    span = f"{stage['low']:+.1%} to {stage['high']:+.1%}"
    return Value(text, f"{finding}: {span}", _TONES.get(finding, ""))


def _table(changes: Sequence[Change]) -> Table:
    kinds = [k for k in ("rss", "gpu") if any(k in one.found["memory"] for one in changes)]
    rows = []
    for change in changes:
        sides = (change.a, change.b)
        values = [
            Value(number(cell.total_ms))
            if cell.done
            else Value(cell.first.result.status, "", "bad")
            for cell in sides
        ]
        values.append(_change(change.total) if change.total else NOTHING)
        values += [image_value(cell) if cell.done else NOTHING for cell in sides]
        for kind in kinds:
            if peak := change.found["memory"].get(kind):
                values.append(Value(number(peak["b_mb"]), f"from {number(peak['a_mb'])}"))
            else:
                values.append(NOTHING)
        cause = change.b.first.result.error or ""
        rows.append(Row(Value(change.label, cause), values, change.b.config["engine"]))
    headers = ["cell", "A ms", "B ms", "change", "image in A", "image in B"]
    return Table([*headers, *(f"{kind.upper()} MB" for kind in kinds)], rows)


def _stage_table(changes: Sequence[Change]) -> Table | None:
    stages = dict.fromkeys(s for one in changes for s in one.found["stages"] if s != "total")
    rows = []
    for change in changes:
        if change.total:
            found = change.found["stages"]
            values = [_change(found[stage]) if stage in found else NOTHING for stage in stages]
            rows.append(Row(Value(change.label), values, change.b.config["engine"]))
    return Table(["cell", *map(words.stage_name, stages)], rows) if stages else None


def _plots(changes: Sequence[Change]) -> list[Plot]:
    timed = [change for change in changes if change.total][:MAX_BARS]
    if len(timed) < 2:
        return []
    from tinydiffusion.analysis.report import plots

    rows = []
    for change in timed:
        total, span = change.total, None
        if total["finding"] != "unresolved":
            span = (100 * total["low"], 100 * total["high"])
        colour, text = engine_colour(change.b.config["engine"]), f"{total['change']:+.1%}"
        rows.append(plots.Bar(change.label, colour, 100 * total["change"], text, span))
    caption = "Left of zero is faster. A line is the 95% interval of a change that is resolved."
    drawing = plots.changes(rows, "% from A to B")
    return [Plot.of("change", "Change in total time", caption, drawing)]


def _strips(changes: Sequence[Change]) -> list[sheet.Strip]:
    """Each cell's worst image in B, beside the same one in A."""
    strips = []
    for change in changes:
        a, b = change.a.first, change.b.first
        if change.total and a.folder and b.folder:
            worst = next(iter(sheet.worst_first(b.result)), None)
            image = worst["image"] if worst else "images/000.png"
            verdict = Value("", words.shortened(worst["prompt"], 120) if worst else "")
            strips.append(
                sheet.strip("", (a.folder / image, b.folder / image), change.label, verdict)
            )
    return [one for one in strips if one and one.compared]


def _differences(differences: Mapping[str, Sequence[Mapping[str, Any]]]) -> Table | None:
    rows = [
        Row(Value(entry["key"], kind), [_setting(entry[side]) for side in "ab"])
        for kind, entries in differences.items()
        for entry in entries
    ]
    return Table(["what", "A", "B"], rows, prose=True) if rows else None


def _setting(value: Any) -> Value:
    return Value("not set" if value is None else words.shortened(str(value), 200))
