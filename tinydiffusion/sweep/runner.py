"""Runs what a sweep still lacks, publishing each result as it arrives."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from tinydiffusion.analysis.groups import Group, Stored, gather
from tinydiffusion.analysis.rows import csv_row, merge_csv
from tinydiffusion.analysis.table import print_table
from tinydiffusion.errors import UsageError
from tinydiffusion.files import scrub
from tinydiffusion.result import Result
from tinydiffusion.sweep import gpus as cards
from tinydiffusion.sweep.display import Display
from tinydiffusion.sweep.folder import OUTPUTS, Sweep, in_grid_order
from tinydiffusion.sweep.process import LOG, Ending, record_failure, run_cell
from tinydiffusion.sweep.reporting import REPORT, write_sweep_report
from tinydiffusion.sweep.tracking.store import Store, table_link
from tinydiffusion.sweep.tracking.tracker import UNDELIVERED, Tracker

# Returns why a cell might be left without a result.
Launcher = Callable[[Sequence[Path]], str]
CSV_INTERVAL_S = 60  # the files are rewritten whole, so not after every short cell


def plain_console(quiet: bool = False, stderr: bool = False) -> Console:
    return Console(
        markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet, stderr=stderr
    )


class Ledger:
    """A sweep's results so far, and their copies in MLflow and the CSV files."""

    def __init__(self, sweep: Sweep, tracker: Tracker, console: Console) -> None:
        self.sweep, self.tracker, self.console = sweep, tracker, console
        self.results: dict[Path, Result] = {}
        self._written_at = time.monotonic()

    def add(self, folder: Path, result: Result) -> None:
        """Between cells, so that none of this competes with a timed run."""
        self.results[folder] = result
        self.tracker.log(self.sweep.cells[folder.name], folder, result)
        if time.monotonic() - self._written_at > CSV_INTERVAL_S:
            self.write_csv()

    def write_csv(self) -> None:
        rows = [
            csv_row(one.sweep, folder.name, one.result) for folder, one in self._stored().items()
        ]
        for table in (self.sweep.path / "results.csv", OUTPUTS / "results.csv") if rows else ():
            merge_csv(table, rows, warn=self.console.print)
        self._written_at = time.monotonic()

    def groups(self) -> list[Group]:
        return gather(self._stored().values())

    @property
    def good(self) -> bool:
        statuses = {result.status for result in self.results.values()}
        return "ok" in statuses and "failed" not in statuses

    def _stored(self) -> dict[Path, Stored]:
        folders = in_grid_order(list(self.results))
        return {
            folder: Stored(self.sweep.path.name, folder, self.results[folder]) for folder in folders
        }


@contextmanager
def keeping(
    sweep: Sweep, store: Store | None, console: Console, patient: bool = False
) -> Iterator[Ledger]:
    """Holds the sweep. However the block ends, its results are published and its run is closed."""
    with sweep.held():
        ledger = Ledger(sweep, Tracker(store, sweep, console.print, patient), console)
        finished = False
        try:
            for folder in sweep.folders:
                if (folder / "result.json").exists():
                    ledger.add(folder, Result.load(folder))
            yield ledger
            finished = len(ledger.results) == len(sweep.cells)
        finally:
            ledger.write_csv()
            if finished and ledger.results:
                _write_report(ledger)
            ledger.tracker.close(
                "KILLED" if not finished else "FINISHED" if ledger.good else "FAILED"
            )


def run_sweep(
    sweep: Sweep, store: Store | None, console: Console, launcher: Launcher | None = None
) -> Ledger:
    shown = shown_path(sweep.path)
    close_abandoned(store, console, but=sweep)
    with keeping(sweep, store, console) as ledger:
        missing = [folder for folder in sweep.folders if folder not in ledger.results]
        some = f"{len(missing)} of " * bool(ledger.results)
        console.print(f"{some}{len(sweep.cells)} cell{'s' * (len(sweep.cells) > 1)} in {shown}")
        display = Display(console, len(missing))
        try:
            for folder, result in _run(sweep, missing, display, launcher):
                display.finish(sweep.cells[folder.name], result)
                ledger.add(folder, result)
        finally:
            display.live.stop()
            print_table(console, ledger.groups())

    if any(result.status == "failed" for result in ledger.results.values()):
        console.print(f"Each cell's folder has its {LOG}.")
    console.print(f"Pictures, result files and results.csv: {shown}")
    if (sweep.path / REPORT).exists():
        console.print(f"Report: {shown / REPORT / 'report.html'}")
    if store and ledger.tracker.reachable:
        link = table_link(scrub(store.uri), sweep.mlflow)
        local = "To browse it in MLflow: tinydiffusion ui"
        console.print(f"MLflow: {link}" if store.is_server else local)
    return ledger


def close_abandoned(store: Store | None, console: Console, but: Sweep | None = None) -> None:
    """Delivers and closes the runs of sweeps whose command died, or whose store was away.

    A server is asked only by a command that would talk to it anyway.
    """
    for marker in OUTPUTS.glob(f"[!.]*/{UNDELIVERED}"):
        with suppress(UsageError, OSError):  # among them: its command is alive
            sweep = Sweep.open(marker.parent)
            same = store and store.record["uri"] == sweep.mlflow.get("uri")
            own = Store.of(sweep, store.uri if store and same else None)
            if own and (same or own.database) and not (but and but.path == sweep.path):
                with keeping(sweep, own, console):
                    pass


def shown_path(path: Path) -> Path:
    with suppress(ValueError):  # on another drive
        return Path(os.path.relpath(path))
    return path


def _run(
    sweep: Sweep, missing: Sequence[Path], display: Display, launcher: Launcher | None
) -> Iterator[tuple[Path, Result]]:
    if launcher and missing:
        ending = Ending(launcher(missing), transient=True)
        for folder in missing:  # one that is still missing must not run on this machine instead
            done = (folder / "result.json").exists()
            yield folder, Result.load(folder) if done else record_failure(folder, ending)
        return
    if len(missing) > 1 and len(uuids := cards.shared_cards()) > 1:
        pooled = list(filter(cards.wants_a_card, missing))
        missing = [folder for folder in missing if folder not in pooled]
        yield from cards.side_by_side(pooled, uuids)
    display.live.start()
    for folder in missing:
        display.begin(sweep.cells[folder.name])
        yield folder, run_cell(folder, display.update)


def _write_report(ledger: Ledger) -> None:
    try:
        write_sweep_report(ledger.sweep, ledger.groups())
    except OSError as error:
        ledger.console.print(f"warning: The report could not be written: {error.strerror}.")
