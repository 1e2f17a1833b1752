"""The pages' tables, as text that a template lays out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tinydiffusion.analysis.groups import Group
from tinydiffusion.analysis.report import words
from tinydiffusion.analysis.report.workloads import Workload, work_name
from tinydiffusion.analysis.table import number
from tinydiffusion.result import ALL_STAGES, IDENTICAL

_STAGES = [stage for stage in ALL_STAGES if stage not in ("prep", "serving")]


class Value(NamedTuple):
    text: str
    note: str = ""  # in small print, below
    tone: str = ""  # good, doubt or bad


class Row(NamedTuple):
    label: Value
    values: Sequence[Value]
    engine: str | None = None  # for its colour
    chosen: bool = False


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Row]
    prose: bool = False


NOTHING = Value("-")
Columns = dict[str, Callable[[Group], Value]]


def cell_table(workload: Workload, winner: Group | None) -> Table:
    columns: Columns = {"total ms": partial(_median, "total")}
    if len(workload.cells) > 1:
        columns["speed-up"] = _speed_up
    labels = {cell: _label(workload, cell) for cell in workload.cells}
    return _table("cell", labels, columns | _detail_columns(workload.cells), winner)


def plain_table(labels: Mapping[Group, Value], first_header: str = "cell") -> Table:
    """For cells that are not to be held against each other."""
    columns: Columns = {"total ms": partial(_median, "total")}
    return _table(first_header, labels, columns | _detail_columns(list(labels)))


def failure_table(labels: Mapping[Group, Value]) -> Table | None:
    """A cell is here if any round of it gave no timing."""
    rows = []
    for cell, label in labels.items():
        endings = [(m.result.status, m.result.error) for m in cell.members]
        for status, error in dict.fromkeys(endings):
            if status != "ok":
                some = ""
                if cell.done:
                    some = f"in {endings.count((status, error))} of {len(endings)} rounds"
                values = [Value(status, some, "bad" if status == "failed" else "doubt")]
                rows.append(Row(label, [*values, Value(str(error))], cell.config["engine"]))
    return Table(["cell", "status", "cause"], rows, prose=True) if rows else None


def workload_failures(workload: Workload) -> Table | None:
    return failure_table({cell: _label(workload, cell) for cell in workload.labels})


def cold_start_table(workload: Workload) -> Table | None:
    labels = {cell: _label(workload, cell) for cell in workload.cells if cell.done[0].setup_s}
    columns: Columns = {
        f"{name.replace('_', ' ')} s": partial(_setup, name)
        for name in ("export", "build", "load", "first_image")
    }
    return _table("cell", labels, columns | {"pays off after": _pay_off}) if labels else None


def images_to_pay_off(cell: Group) -> int | None:
    """None unless it is faster than its baseline."""
    if not (cell.baseline and cell.speed_up and cell.speed_up.value > 1):
        return None
    extra_s = _one_off_s(cell) - _one_off_s(cell.baseline)
    saved_s = (cell.baseline.total_ms - cell.total_ms) / 1000
    return max(1, math.ceil(extra_s / saved_s)) * int(cell.config.get("batch_size", 1))


def machine_tables(groups: Sequence[Group]) -> list[tuple[str, Table]]:
    """For each request that several machines ran: the best total of each engine and device."""
    by_work = defaultdict(list)
    for group in groups:
        if group.total_ms:
            by_work[group.work].append(group)
    tables = []
    for peers in by_work.values():
        best: dict[str, dict[str, float]] = defaultdict(dict)
        for cell in sorted(peers, key=lambda one: -one.total_ms):
            best[words.describe_machine(cell)][_unit(cell)] = cell.total_ms
        if len(best) > 1:
            units = sorted({unit for row in best.values() for unit in row})
            rows = [
                Row(Value(name), [Value(number(row.get(unit))) for unit in units])
                for name, row in sorted(best.items(), key=lambda item: min(item[1].values()))
            ]
            tables.append((work_name(peers), Table(["machine", *units], rows)))
    return tables


def software_table(groups: Sequence[Group]) -> Table | None:
    setups: dict[tuple[str, str], None] = {}
    for group in groups:
        if group.done and (versions := group.machine.get("versions")):
            software = ", ".join(f"{name} {version}" for name, version in versions.items())
            system = "; ".join(filter(None, [group.machine.get("os"), software]))
            setups[words.describe_machine(group), system] = None
    rows = [Row(Value(machine), [Value(system)]) for machine, system in setups]
    return Table(["machine", "software"], rows, prose=True) if rows else None


def image_value(cell: Group) -> Value:
    text, tone = words.quality_words(cell)
    quality = cell.quality
    if quality is None:
        return Value(text, "", tone)
    if quality.words == IDENTICAL:
        return Value(text, f"on {words.count(quality.prompts, 'prompt')}", tone)
    return Value(text, f"{quality.psnr_db:.1f} dB, {quality.coverage}", tone)


def _table(
    first_header: str, labels: Mapping[Group, Value], columns: Columns, winner: Group | None = None
) -> Table:
    """A column with nothing in it is left out."""
    filled = {name: {cell: read(cell) for cell in labels} for name, read in columns.items()}
    filled = {name: column for name, column in filled.items() if set(column.values()) != {NOTHING}}
    rows = [
        Row(label, [one[cell] for one in filled.values()], cell.config["engine"], cell is winner)
        for cell, label in labels.items()
    ]
    return Table([first_header, *filled], rows)


def _detail_columns(cells: Sequence[Group]) -> Columns:
    kernels = (c.done[0].loop_samples_ms for c in cells if c.config.get("part") == "attention")
    timed = [*_STAGES, *dict.fromkeys(name for names in kernels for name in names)]
    return {
        "image": image_value,
        **{f"{words.stage_name(name)} ms": partial(_median, name) for name in timed},
        "it/s": lambda cell: Value(number(cell.median(lambda r: r.unet_it_per_s))),
        "RSS MB": lambda cell: Value(number(cell.median(lambda r: r.peak_rss_mb))),
        "GPU MB": _gpu_memory,
    }


def _label(workload: Workload, cell: Group) -> Value:
    return Value(workload.labels[cell], workload.sweeps.get(cell, ""))


def _median(stage: str, cell: Group) -> Value:
    return Value(number(cell.median_ms(stage)))


def _speed_up(cell: Group) -> Value:
    ratio = cell.speed_up
    if ratio is None:
        return Value("baseline") if cell.baseline is cell else NOTHING
    if ratio.one_round:
        return Value(words.times(ratio.value), "one round")
    if ratio.verdict in ("faster", "slower"):
        return Value(words.times(ratio.value), words.span(ratio))
    if ratio.verdict == "tie":
        return Value(words.times(ratio.value), f"tie: {words.span(ratio)}")
    return Value(words.times(ratio.value), "unresolved")


def _gpu_memory(cell: Group) -> Value:
    whole = cell.done[0].memory.get("gpu", {}).get("scope") == "device"
    peak = number(cell.median(lambda result: result.peak_gpu_mb))
    return Value(peak, "whole device" if whole else "")


def _unit(cell: Group) -> str:
    unit = " ".join(filter(None, map(cell.config.get, ("engine", "provider", "precision"))))
    return f"{unit} {cell.lossy} (lossy)" if cell.lossy else unit


def _setup_s(cell: Group, name: str) -> float | None:
    return cell.median(lambda result: dict[str, Any](result.setup_s).get(name))


def _setup(name: str, cell: Group) -> Value:
    return Value(number(_setup_s(cell, name)))


def _one_off_s(cell: Group) -> float:
    first_s = max((_setup_s(cell, "first_image") or 0) - cell.total_ms / 1000, 0)
    return first_s + sum(_setup_s(cell, name) or 0 for name in ("export", "build", "load"))


def _pay_off(cell: Group) -> Value:
    if cell.speed_up is None:
        return Value("baseline") if cell.baseline else NOTHING
    if cell.speed_up.verdict == "tie":
        return Value("a tie")
    images = images_to_pay_off(cell)
    sure = cell.speed_up.verdict in ("faster", "slower")
    text = "never" if images is None else words.count(images, "image")
    return Value(text, "" if sure else "if the speed-up holds")
