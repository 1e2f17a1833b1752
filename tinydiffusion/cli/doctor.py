"""`tinydiffusion doctor`: which engines and providers work here, and why others do not."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rich.text import Text

from tinydiffusion.cell import Cell
from tinydiffusion.cli.parser import Parser
from tinydiffusion.config.plan import planned
from tinydiffusion.engines.base import bundled_engines, engine_class, engine_libraries
from tinydiffusion.errors import Unsupported
from tinydiffusion.files import scrub
from tinydiffusion.host.machine import describe_machine
from tinydiffusion.sweep.process import run_cell
from tinydiffusion.sweep.runner import plain_console

_ABOUT = """\
Try every engine on every provider: first a probe, then a verified picture from the tiny model.
Overrides narrow or change the trial, as in `doctor engine=ort` or `doctor cache_dir=DIR`."""
_STYLES = {"works": "green", "found": "green", "broken": "red", "no": "yellow", "?": "dim"}


def main(words: Sequence[str]) -> int:
    parser = Parser("doctor", _ABOUT)
    parser.add_overrides()
    parser.add_argument("--quick", action="store_true", help="only probe: seconds, not minutes")
    args = parser.parse_intermixed_args(words)
    trial = [f"engine={','.join(bundled_engines())}", "steps=2", "warmup=0", "runs=1"]
    with planned([*trial, *args.overrides], True, args.config_dir) as plan:
        cells = plan.cells

    console = plain_console()
    machine = describe_machine(None, libraries=engine_libraries(*cells))
    console.print(f"{machine['cpu']}, {machine['ram_mb']:,} MB, {machine['os']}")
    console.print(", ".join(f"{name} {version}" for name, version in machine["versions"].items()))
    broken, previous = False, None
    for cell in _with_each_provider(cells):
        verdict, detail = _examine(cell, args.quick)
        broken |= verdict == "broken"
        if previous is None or previous[0] != cell.engine:
            console.print(f"\n{cell.engine}", style="bold")
        shown = "As above." if detail and previous == (cell.engine, detail) else detail
        previous = (cell.engine, detail)
        status = (f"{verdict:<7}", _STYLES[verdict])
        console.print(Text.assemble(f"  {cell.provider:<9}", status, shown))
    console.print(f"\n{_cache_report(Path(cells[0].cache_dir))}")
    return int(broken)


def _with_each_provider(cells: Sequence[Cell]) -> Iterator[Cell]:
    for cell in cells:
        offered = engine_class(cell.engine_class).providers
        for provider in offered if cell.provider == "auto" else [cell.provider]:
            yield replace(cell, provider=provider)


def _examine(cell: Cell, quick: bool) -> tuple[str, str]:
    if cell.python is None:  # another interpreter has to speak for itself
        try:
            engine_class(cell.engine_class).resolve(cell)
        except Unsupported as error:
            return "no", str(error)
        if quick:
            return "found", "not run"
    elif quick:
        return "?", "Its own interpreter is asked only without --quick."
    with tempfile.TemporaryDirectory() as folder:
        cell.save(Path(folder))
        result = run_cell(Path(folder))
    if result.status == "unsupported":
        return "no", str(result.error)
    if result.status == "failed":
        again = f"tinydiffusion engine={cell.engine} provider={cell.provider}"
        return "broken", f"{result.error} For a log, run: {again}"
    fidelity = f", {result.fidelity['psnr_db']:.0f} dB from stock" if result.fidelity else ""
    return "works", f"{result.config['precision']}{fidelity}"


def _cache_report(root: Path) -> str:
    sizes = {
        kind.name: sum(file.stat().st_size for file in kind.rglob("*") if file.is_file()) / 2**20
        for kind in sorted(root.glob("*/"))
    }
    parts = ", ".join(f"{name} {size:,.0f}" for name, size in sizes.items() if size >= 0.5)
    detail = f" ({parts})" if parts else ""
    return (
        f"Cache: {sum(sizes.values()):,.0f} MB in {scrub(str(root))}{detail}\n"
        "To clear it, delete that folder or any folder in it. What is needed is made again."
    )
