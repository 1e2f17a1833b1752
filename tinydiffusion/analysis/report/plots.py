"""The report's plots, as PNG. Each is None when the data has nothing for it."""

from __future__ import annotations

import io
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tinydiffusion.analysis.groups import Group, comparable, pareto_front
from tinydiffusion.analysis.intervals import interval
from tinydiffusion.analysis.labels import label_results
from tinydiffusion.analysis.report.findings import MAX_WORKLOADS, work_name
from tinydiffusion.analysis.table import number
from tinydiffusion.result import ALL_STAGES, Result

MAX_BARS = 100
MAX_LINES = 10
WIDTH_IN, ROW_IN = 10, 0.26
_STYLE: Any = {
    "text.parse_math": False,  # a label may hold a user's dollar signs
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_PALETTE = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee7733", "#009988")
_STAGE_COLOURS = {"prep": "#bbbbbb", "serving": "#555555"} | dict(
    zip(
        ("unet", "vae", "clip", "controlnet", "encode", "refiner", "safety"), _PALETTE, strict=False
    )
)


def draw(groups: Sequence[Group]) -> dict[str, bytes]:
    done = [group for peers in comparable(groups) for group in peers]
    plots: dict[str, Callable[[Sequence[Group]], Figure | None]] = {
        "stages": _stages,
        "latency": _latency_and_memory,
        "scaling": _scaling,
        "fidelity": _fidelity,
    }
    files = {}
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of missing glyphs
        for name, plot in plots.items():
            if figure := plot(done):
                files[name] = _png(figure)
    return files


def _png(figure: Figure) -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return data.getvalue()


def _bar_chart(groups: Sequence[Group], panels: int) -> tuple[Figure, list[Any]]:
    """Laid out by hand: fitting a hundred labels would take seconds."""
    height = 1.15 + ROW_IN * len(groups)
    labels = [_short(group.label) for group in groups]
    figure = Figure((WIDTH_IN, height))
    left = (0.3 + 0.068 * max(map(len, labels))) / WIDTH_IN
    frame = {"left": left, "right": 0.97, "bottom": 0.5 / height, "top": 1 - 0.45 / height}
    axes = list(figure.subplots(1, panels, squeeze=False, gridspec_kw=frame)[0])
    for panel in axes:
        panel.set(yticks=[], ylim=(len(groups) - 0.4, -0.6))
        panel.grid(axis="y", visible=False)
        panel.locator_params(axis="x", nbins=10 // panels)
    for row, label in enumerate(labels):
        place = axes[0].get_yaxis_transform()
        axes[0].text(-0.01, row, label, ha="right", va="center", transform=place)
    return figure, axes


def _short(label: str) -> str:
    return label if len(label) <= 80 else f"{label[:45]}…{label[-34:]}"


def _legend(figure: Figure, colours: dict[str, str]) -> None:
    patches = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=patches, loc="upper right", ncols=min(len(patches), 9))


def _stages(done: Sequence[Group]) -> Figure | None:
    groups = [group for group in done if group.median_ms("unet")][:MAX_BARS]
    if not groups:
        return None
    figure, (axes,) = _bar_chart(groups, 1)
    ends, used = [0.0] * len(groups), {}
    for stage in ALL_STAGES:
        widths = [group.median_ms(stage) or 0 for group in groups]
        if any(widths):
            used[stage] = _STAGE_COLOURS[stage]
            axes.barh(range(len(groups)), widths, 0.7, ends, color=used[stage])
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
    for row, (group, end) in enumerate(zip(groups, ends, strict=True)):
        axes.text(end, row, f" {number(group.total_ms)}", va="center")
    axes.set(xlabel="ms for one generation", xlim=(0, max(ends) * 1.12))
    _legend(figure, used)
    return figure


def _latency_and_memory(done: Sequence[Group]) -> Figure | None:
    if not (groups := done[:MAX_BARS]):
        return None
    engines = dict.fromkeys(group.config["engine"] for group in groups)
    colours = {engine: _PALETTE[i % len(_PALETTE)] for i, engine in enumerate(engines)}
    panels = {"total ms": [(g.total_ms, interval(g.samples("total"))) for g in groups]}
    for kind, title in (("rss", "peak resident MB"), ("gpu", "peak GPU MB")):
        bars = [_memory(group, kind) for group in groups]
        if any(peak for peak, _ in bars):
            panels[title] = bars
    figure, axes = _bar_chart(groups, len(panels))
    for panel, (title, bars) in zip(axes, panels.items(), strict=True):
        values = [value for value, _ in bars]
        panel.barh(
            range(len(bars)), values, 0.7, color=[colours[g.config["engine"]] for g in groups]
        )
        spans = [(row, *span) for row, (_, span) in enumerate(bars) if span]
        if spans:
            panel.hlines(*zip(*spans, strict=True), color="black", linewidth=1.2)
        panel.set(xlabel=title, xlim=(0, max(values) * 1.3))
    _legend(figure, colours)
    return figure


def _memory(group: Group, kind: str) -> tuple[float, tuple[float, float] | None]:
    """The range over rounds, or with one round a deviation of the later images' peaks."""

    def peak(result: Result) -> float | None:
        return result.peak_rss_mb if kind == "rss" else result.peak_gpu_mb

    if not (peaks := group.values(peak)):
        return 0.0, None
    middle = statistics.median(peaks)
    spread = group.done[0].memory.get(kind, {}).get("later_std_mb") or 0
    return middle, (min(peaks), max(peaks)) if len(peaks) > 1 else (
        middle - spread,
        middle + spread,
    )


def _scaling(done: Sequence[Group]) -> Figure | None:
    series = defaultdict(list)
    for group in sorted(done, key=lambda one: (bool(one.lossy), one.total_ms)):
        if group.config.get("height"):
            rest = {k: v for k, v in group.config.items() if k not in ("height", "width")}
            series[str((group.sweep, group.machine.get("id"), rest))].append(group)
    lines = [line for line in series.values() if len({_pixels(g) for g in line}) > 1][:MAX_LINES]
    if not lines:
        return None
    figure = Figure((WIDTH_IN, 4), layout="constrained")
    axes = figure.subplots()
    sizeless = [line[0].first.result.with_config(height=None) for line in lines]
    for line, label in zip(lines, label_results(sizeless), strict=True):
        line.sort(key=_pixels)
        axes.plot([*map(_pixels, line)], [g.total_ms for g in line], "o-", label=_short(label))
    sizes = {_pixels(g): f"{g.config['width']}x{g.config['height']}" for ln in lines for g in ln}
    axes.set(xscale="log", xlabel="picture size", ylabel="total ms", ylim=(0, None))
    axes.set_xticks(list(sizes), list(sizes.values()))
    axes.minorticks_off()
    figure.legend(loc="outside right upper")
    return figure


def _pixels(group: Group) -> int:
    return int(group.config["height"] * group.config["width"])


def _fidelity(done: Sequence[Group]) -> Figure | None:
    sets = [[group for group in peers if group.psnr_db is not None] for peers in comparable(done)]
    sets = sorted(filter(None, sets), key=lambda peers: -len(peers))[:MAX_WORKLOADS]
    if not sets:
        return None
    figure = Figure((WIDTH_IN, 2.8 * len(sets)), layout="constrained")
    for index, peers in enumerate(sets, start=1):
        axes, front = figure.add_subplot(len(sets), 1, index), pareto_front(peers)
        axes.plot(*_points(peers), "o", color="#aaaaaa", markersize=4)
        axes.plot(*_points(front), drawstyle="steps-post", color="black", linewidth=1)
        named = [*front, *(group for group in peers if group not in front)][: len(_PALETTE)]
        for group, colour in zip(named, _PALETTE, strict=False):
            axes.plot(*_points([group]), "o", color=colour, label=_short(group.label))
        axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
        slowest = max(group.total_ms for group in peers)
        axes.set(title=work_name(peers[0]), xlabel="total ms", ylabel="PSNR, dB")
        axes.set(xlim=(0, slowest * 1.1), ylim=(0, 105))
    return figure


def _points(groups: Sequence[Group]) -> tuple[list[float], list[float]]:
    return [group.total_ms for group in groups], [group.psnr_db or 0 for group in groups]
