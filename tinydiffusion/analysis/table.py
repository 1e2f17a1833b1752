"""The table of a sweep's cells, for the terminal and the report."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table

from tinydiffusion.analysis.groups import Group
from tinydiffusion.analysis.intervals import MARGIN, Ratio
from tinydiffusion.result import ALL_STAGES

MAX_SHOWN_SPAN = 10  # an unresolved interval that is wider than this says nothing
_SHOWN_STAGES = [stage for stage in ALL_STAGES if stage not in ("prep", "serving")]


def printable(text: str) -> str:
    """With control characters spelt out, since a terminal would obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def print_table(console: Console, groups: Sequence[Group]) -> None:
    if any(group.done for group in groups):
        print_rows(console, *cell_rows(groups))
    for note in [*notes(groups), *(f"warning: {text}" for text in warnings(groups))]:
        console.print(printable(note), soft_wrap=True)
    if any(group.done for group in groups):  # otherwise the causes are still on the screen
        for label, status, error in failures(groups):
            console.print(printable(f"{label}: {status}: {error}"), soft_wrap=True)


def print_rows(console: Console, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(headers[0], box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for header in headers[1:]:
        table.add_column(header, justify="right")
    for row in rows:
        table.add_row(*map(printable, row))
    # Rich would cut numbers short to fit, and a wrapped line is the lesser evil.
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table, crop=False, width=None)


def cell_rows(groups: Sequence[Group]) -> tuple[list[str], list[list[str]]]:
    done = [group for group in groups if group.done]
    attention = (g.done[0].loop_samples_ms for g in done if g.config.get("part") == "attention")
    timed = [*_SHOWN_STAGES, *dict.fromkeys(name for names in attention for name in names), "total"]
    intervals = any(group.speed_up and not group.speed_up.one_round for group in done)
    columns: dict[str, Callable[[Group], str]] = {
        "ran on": _place,
        **{f"{_heading(name)}\nms": partial(_median, name) for name in timed},
        "it/s": lambda group: number(group.median(lambda r: r.unet_it_per_s)),
        "RSS\nMB": lambda group: number(group.median(lambda r: r.peak_rss_mb)),
        "GPU\nMB": _gpu_memory,
        "PSNR\ndB": lambda group: number(group.psnr_db),
        "perceptual": lambda g: "-" if g.perceptual is None else f"{g.perceptual:.3f}",
        "image": partial(_image, len({_basis(g) for g in done if g.quality}) > 1),
        "speed-up\n(95%)" if intervals else "speed-up": _speed_up,
    }
    values = {name: [column(group) for group in done] for name, column in columns.items()}
    values = {name: column for name, column in values.items() if set(column) != {"-"}}
    if len(set(values.get("ran on", ()))) == 1:
        del values["ran on"]
    filled = iter(zip(*values.values(), strict=True))
    rows = [
        [group.label, *(next(filled) if group.done else [group.first.result.status])]
        for group in groups
    ]
    return ["cell", *values], [row + [""] * (len(values) + 1 - len(row)) for row in rows]


def notes(groups: Sequence[Group]) -> list[str]:
    done = [group for group in groups if group.done]
    results = [result for group in done for result in group.done]
    ratios = [group.speed_up for group in done if group.speed_up]
    found = []
    if done:
        found.append(
            f"Medians of the timed runs, on {', '.join(dict.fromkeys(map(_place, done)))}."
        )
    if ratios:
        found.append(f"Speed-up is of TOTAL, against {_baselines(done)}.")
    found += interval_notes(ratios)
    found += quality_notes(done)
    if any(result.random_weights for result in results):
        found.append("Random weights: times and memory hold, but the images are noise.")
    if any(group.lossy for group in done):
        found.append("A lossy cell skips part of the work, and its image differs.")
    if any(result.external for result in results):
        found.append("External cells were measured by other tools, and are not verified.")
    if any(result.memory.get("gpu", {}).get("scope") == "device" for result in results):
        found.append("* is the whole device's memory, other programs' included.")
    return found


def interval_notes(ratios: Sequence[Ratio]) -> list[str]:
    found = []
    if any(ratio.one_round for ratio in ratios):
        found.append(
            "One round gives a ratio, but no interval or verdict. To be sure, add rounds=auto."
        )
    verdicts = {ratio.verdict for ratio in ratios if not ratio.one_round}
    if "tie" in verdicts:
        found.append(f"A tie is known to be within {MARGIN:.0%}.")
    if "unresolved" in verdicts:
        found.append(
            f"Unresolved is neither known to differ nor known to be within {MARGIN:.0%}. It needs "
            "more rounds: rounds=auto, with a larger budget if that ran out."
        )
    return found


def quality_notes(groups: Sequence[Group]) -> list[str]:
    """What the fidelity figures are against, and of how many prompts."""
    known = [group.quality for group in groups if group.quality]
    return list(dict.fromkeys(f"Fidelity ({q.coverage}) is against {q.against}." for q in known))


def warnings(groups: Sequence[Group]) -> list[str]:
    """Each once, with the cells that it is about unless that is all of them."""
    about = defaultdict(list)
    for group in groups:
        for text in group.warnings:
            about[text].append(group.label)
    found = []
    for text, labels in about.items():
        more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
        everywhere = len(labels) >= sum(bool(group.done) for group in groups)
        found.append(text if everywhere else f"{', '.join(labels[:3])}{more}: {text}")
    return found


def failures(groups: Sequence[Group]) -> list[tuple[str, str, str]]:
    results = ((group.label, member.result) for group in groups for member in group.members)
    return list(
        dict.fromkeys((label, r.status, str(r.error)) for label, r in results if r.status != "ok")
    )


def ratio_text(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    if ratio.low is None or ratio.high is None:
        return f"{ratio.value:.2f}x"
    text = f"{ratio.value:.2f}x"
    if ratio.high < MAX_SHOWN_SPAN * ratio.low or ratio.verdict != "unresolved":
        text += f" ({ratio.low:.2f}-{ratio.high:.2f})"
    return f"{ratio.verdict}: {text}" if ratio.verdict in ("tie", "unresolved") else text


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _speed_up(group: Group) -> str:
    return "baseline" if group.baseline is group else ratio_text(group.speed_up)


def _baselines(groups: Sequence[Group]) -> str:
    labels = [group.label for group in groups if group.baseline is group]
    if len(labels) == 1:
        return labels[0]
    more = f" and {len(labels) - 4} more" if len(labels) > 4 else ""
    return f"the baseline with the same work: {', '.join(labels[:4])}{more}"


def _basis(group: Group) -> str:
    if not group.quality:
        return ""
    return f"{group.quality.coverage}, {group.quality.fixed or 'own reference'}"


def _image(bases_differ: bool, group: Group) -> str:
    """If every row has the same reference and number of prompts, a note says them once."""
    if not group.quality:
        return "-"
    return f"{group.quality.words} ({_basis(group)})" if bases_differ else group.quality.words


def _heading(name: str) -> str:
    return name.replace("_", "\n") if "_" in name else name.upper()


def _place(group: Group) -> str:
    words = (group.config.get(key) for key in ("provider", "precision"))
    return " ".join(filter(None, words)) or "an unnamed device"


def _median(name: str, group: Group) -> str:
    return number(group.median_ms(name))


def _gpu_memory(group: Group) -> str:
    whole_device = group.done[0].memory.get("gpu", {}).get("scope") == "device"
    text = number(group.median(lambda result: result.peak_gpu_mb))
    return f"{text}*" if whole_device else text
