"""Runs a planned grid to the end, publishing each result as it arrives."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console

from tinydiffusion.analysis.rows import append_csv, csv_row
from tinydiffusion.analysis.table import print_table
from tinydiffusion.cell import Cell
from tinydiffusion.files import scrub
from tinydiffusion.result import Result
from tinydiffusion.sweep.display import Display
from tinydiffusion.sweep.folder import OUTPUTS, Sweep
from tinydiffusion.sweep.process import LOG, run_cell
from tinydiffusion.sweep.tracking import Store, Tracker, table_link

Launcher = Callable[[Sequence[Path]], None]


def run_sweep(
    cells: Sequence[Cell],
    command: Sequence[str],
    store: Store | None,
    launcher: Launcher | None = None,
) -> int:
    """Returns the exit status."""
    console = Console(markup=False, highlight=False, emoji=False)
    sweep = Sweep.create(cells, command)
    shown = Path(os.path.relpath(sweep.path))

    def say(text: str) -> None:
        console.print(text, soft_wrap=True)

    say(f"{len(cells)} cell{'s' * (len(cells) > 1)} in {shown}")
    tracker = Tracker(store, sweep, cells, warn=say)
    display = Display(console, len(cells))
    results: dict[str, Result] = {}
    try:
        if launcher:
            launcher(sweep.folders)
        with display.live:
            for folder in sweep.folders:
                label = sweep.cells[folder.name]
                display.begin(label)
                done = (folder / "result.json").exists()
                result = Result.load(folder) if done else run_cell(folder, display.update)
                results[folder.name] = result
                display.finish(result)
                # Between cells, so that none of this competes with a timed run.
                row = csv_row(sweep.path.name, folder.name, result)
                for table in (sweep.path / "results.csv", OUTPUTS / "results.csv"):
                    append_csv(table, row, warn=say)
                tracker.log(label, folder, result)
    finally:
        statuses = [result.status for result in results.values()]
        good = "ok" in statuses and "failed" not in statuses
        tracker.close("KILLED" if len(results) < len(cells) else "FINISHED" if good else "FAILED")
        if results:
            print_table(console, [(sweep.cells[name], result) for name, result in results.items()])

    if "failed" in statuses:
        say(f"Each cell's folder has its {LOG}.")
    say(f"Pictures, result files and results.csv: {shown}")
    if store and sweep.mlflow:
        link = table_link(scrub(store.uri), sweep.mlflow)
        say(f"MLflow: {link}" if store.is_server else "To browse it in MLflow: tinydiffusion ui")
    return 0 if good else 1
