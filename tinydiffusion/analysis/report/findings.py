"""What the numbers say: sentences, the cost of starting, and machines side by side."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tinydiffusion.analysis.groups import Group, comparable
from tinydiffusion.analysis.labels import machine_name
from tinydiffusion.analysis.table import number, ratio_text
from tinydiffusion.cell import ADD_ONS, LOSSY
from tinydiffusion.result import ALL_STAGES

MAX_WORKLOADS = 6
Rows = tuple[list[str], list[list[str]]]


def work_name(group: Group) -> str:
    config = group.config
    words = [str(config["model"])]
    if config.get("height"):
        words.append(f"{config['width']}x{config['height']}")
    if config.get("part", "pipeline") != "pipeline":
        words.append(f"{config['part']} alone")
    elif config.get("steps"):
        words.append(f"{config['steps']} steps")
    if config.get("scheduler", "default") != "default":
        words.append(str(config["scheduler"]))
    if config.get("batch_size", 1) > 1:
        words.append(f"batch {config['batch_size']}")
    words += [key for key in ADD_ONS if key not in LOSSY and config.get(key)]
    return ", ".join(words) + " (random weights)" * (config["weights"] == "random")


def sentences(groups: Sequence[Group]) -> list[str]:
    sets = sorted(comparable(groups), key=lambda peers: -len(peers))
    found = [_about(peers) for peers in sets[:MAX_WORKLOADS]]
    if len(sets) > MAX_WORKLOADS:
        found.append(f"The tables have {len(sets) - MAX_WORKLOADS} more workloads.")
    if missing := sum(not group.done for group in groups):
        found.append(
            f"{missing} of the {len(groups)} cells gave no timing; their causes are below."
        )
    return found


def cold_starts(groups: Sequence[Group]) -> Rows:
    headers = ["cell", "export s", "build s", "load s", "first image s", "pays off after"]
    rows = [
        [
            group.label,
            *(number(_setup_s(group, name)) for name in ("export", "build", "load", "first_image")),
            _pay_off(group),
        ]
        for group in groups
        if group.done and group.done[0].setup_s
    ]
    return headers, rows


def images_to_pay_off(group: Group) -> int | None:
    """None unless it is faster than its baseline."""
    if not (group.baseline and group.speed_up and group.speed_up.value > 1):
        return None
    extra_s = _one_off_s(group) - _one_off_s(group.baseline)
    saved_s = (group.baseline.total_ms - group.total_ms) / 1000
    return max(1, math.ceil(extra_s / saved_s)) * int(group.config.get("batch_size", 1))


def machine_tables(groups: Sequence[Group]) -> dict[str, Rows]:
    """For each workload, the best total of each engine and compute unit on each machine."""
    done = [group for group in groups if group.total_ms]
    if len({group.machine.get("id") for group in done}) < 2:
        return {}
    by_work = defaultdict(list)
    for group in done:
        by_work[group.work].append(group)
    tables: dict[str, Rows] = {}
    for peers in sorted(by_work.values(), key=lambda some: -len(some)):
        times: dict[str, dict[str, float]] = defaultdict(dict)
        for group in sorted(peers, key=lambda one: -one.total_ms):
            times[describe_machine(group)][_unit(group)] = group.total_ms
        units = sorted({unit for row in times.values() for unit in row})
        rows = [[name, *(number(row.get(unit)) for unit in units)] for name, row in times.items()]
        name = work_name(peers[0])
        tables[f"{name} #{len(tables) + 1}" if name in tables else name] = ["machine", *units], rows
    return tables


def describe_machine(group: Group) -> str:
    machine = group.machine
    if group.first.result.external:
        return f"{machine.get('label') or group.first.result.external} (external)"
    parts = filter(None, (machine.get("cpu"), (machine.get("gpu") or {}).get("name")))
    return f"{machine_name(machine)}: {', '.join(parts)}"


def _unit(group: Group) -> str:
    words = (group.config.get(key) for key in ("engine", "provider", "precision"))
    return " ".join(filter(None, words)) + f" {group.lossy} (lossy)" * bool(group.lossy)


def _about(peers: Sequence[Group]) -> str:
    best, *others = sorted(peers, key=lambda group: group.total_ms)
    parts = [f"{work_name(best)}: {best.label} takes {number(best.total_ms)} ms"]
    if others:
        ratios = {group.label: best.over(group) for group in others}
        level = [label for label, ratio in ratios.items() if ratio and ratio.verdict != "faster"]
        if level:
            more = f" and {len(level) - 3} more" if len(level) > 3 else ""
            parts.append(f", which the data cannot tell from {', '.join(level[:3])}{more}")
        else:
            parts.append(", the fastest")
        if best.baseline and best.speed_up and best.speed_up.verdict == "faster":
            parts.append(f". It is {ratio_text(best.speed_up)} as fast as {best.baseline.label}")
    if best.psnr_db is not None:
        parts.append(f". Its picture is {best.psnr_db:.0f} dB from the stock one")
    if best.lossy and (exact := next((group for group in others if not group.lossy), None)):
        parts.append(f". With nothing lossy, {exact.label} leads at {number(exact.total_ms)} ms")
    stages = {name: ms for name in ALL_STAGES if (ms := best.median_ms(name))}
    if len(stages) > 2:
        largest = max(stages, key=stages.__getitem__)
        share = stages[largest] / sum(stages.values())
        parts.append(f". The {largest} stage is {share:.0%} of its time")
    peaks = {g.label: mb for g in peers if (mb := g.median(lambda result: result.peak_rss_mb))}
    if len(peaks) > 1:
        smallest = min(peaks, key=peaks.__getitem__)
        parts.append(f". The least memory is {number(peaks[smallest])} MB, on {smallest}")
    return "".join(parts) + "."


def _setup_s(group: Group, name: str) -> float | None:
    return group.median(lambda result: dict[str, Any](result.setup_s).get(name))


def _one_off_s(group: Group) -> float:
    first_s = max((_setup_s(group, "first_image") or 0) - group.total_ms / 1000, 0)
    return first_s + sum(_setup_s(group, name) or 0 for name in ("export", "build", "load"))


def _pay_off(group: Group) -> str:
    if group.speed_up is None:
        return "baseline" if group.baseline else "-"
    if group.speed_up.verdict == "tie":
        return "a tie"
    images = images_to_pay_off(group)
    return "never" if images is None else f"{images:,} image{'s' * (images > 1)}"
