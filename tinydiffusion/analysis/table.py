"""The table that closes a sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table

from tinydiffusion.result import Result

# Cells that agree on these make the same pictures, so their times can be compared.
_WORK = (
    "model",
    "weights",
    "scheduler",
    "height",
    "width",
    "steps",
    "guidance",
    "batch_size",
    "part",
)
Row = tuple[str, Result]


def speed_ups(results: Sequence[Result]) -> list[float | None]:
    """Against the first `diffusers` cell with the same work, or else the first that has it."""
    ratios: list[float | None] = []
    for result in results:
        peers = [
            other
            for other in results
            if other.status == "ok"
            and other.round == result.round
            and all(other.config[key] == result.config[key] for key in _WORK)
        ]
        baseline = min(peers, key=lambda r: r.config["engine"] != "diffusers", default=result)
        before, after = baseline.median_ms("total"), result.median_ms("total")
        ratios.append(before / after if before and after and len(peers) > 1 else None)
    return ratios


def print_table(console: Console, rows: Sequence[Row]) -> None:
    if any(result.status == "ok" for _, result in rows):
        table = _table(rows)
        # Rich would cut numbers short to fit, and a wrapped line is the lesser evil.
        table.width = console.measure(table, options=console.options.update_width(1000)).maximum
        console.print(table, crop=False, width=None)
    for note in _notes(rows):
        console.print(note, soft_wrap=True)


def _table(rows: Sequence[Row]) -> Table:
    results = [result for _, result in rows if result.status == "ok"]
    attention = (r.loop_samples_ms for r in results if r.config["part"] == "attention")
    blocks = dict.fromkeys(name for names in attention for name in names)
    columns: dict[str, Callable[[Result], str]] = {
        "ran on": lambda r: f"{r.config['provider']} {r.config['precision']}",
        "CLIP\nms": partial(_median, "clip"),
        "UNET\nms": partial(_median, "unet"),
        "VAE\nms": partial(_median, "vae"),
        **{f"{name.replace('_', chr(10))}\nms": partial(_median, name) for name in blocks},
        "TOTAL\nms": partial(_median, "total"),
        "it/s": lambda r: _number(r.unet_it_per_s),
        "RSS\nMB": lambda r: _number(r.peak_rss_mb),
        "GPU\nMB": _gpu_memory,
        "PSNR\ndB": lambda r: _number((r.fidelity or {}).get("psnr_db")),
    }
    columns = {name: f for name, f in columns.items() if set(map(f, results)) != {"-"}}
    if len(set(map(columns["ran on"], results))) == 1:
        del columns["ran on"]
    table = Table("cell", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for header in (*columns, "speed\n-up"):
        table.add_column(header, justify="right")
    for (label, result), ratio in zip(rows, speed_ups([result for _, result in rows]), strict=True):
        if result.status == "ok":
            values = [column(result) for column in columns.values()]
            table.add_row(label, *values, "-" if ratio is None else f"{ratio:.2f}x")
        else:
            table.add_row(label, result.status, style="dim")
    return table


def _notes(rows: Sequence[Row]) -> list[str]:
    results = [result for _, result in rows]
    done = [result for result in results if result.status == "ok"]
    notes = []
    if done:
        places = dict.fromkeys(f"{r.config['provider']} {r.config['precision']}" for r in done)
        notes.append(f"Medians of the timed runs, on {', '.join(places)}.")
    if any(speed_ups(results)):
        stock = any(result.config["engine"] == "diffusers" for result in done)
        baseline = "diffusers" if stock else "the first cell"
        notes.append(f"Speed-up is of TOTAL, against {baseline} with the same work.")
    if any(result.random_weights for result in done):
        notes.append("Random weights: times and memory hold, but the pictures are noise.")
    if any(result.memory.get("gpu", {}).get("scope") == "device" for result in done):
        notes.append("* is the whole device's memory, other programs' included.")
    notes += [f"warning: {w}" for w in dict.fromkeys(w for r in results for w in r.warnings)]
    if done:  # otherwise the causes are still on the screen
        notes += [f"{label}: {r.status}: {r.error}" for label, r in rows if r.status != "ok"]
    return notes


def _median(name: str, result: Result) -> str:
    return _number(result.median_ms(name))


def _gpu_memory(result: Result) -> str:
    gpu = result.memory.get("gpu", {})
    return _number(gpu.get("peak_mb")) + "*" * (gpu.get("scope") == "device")


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")
