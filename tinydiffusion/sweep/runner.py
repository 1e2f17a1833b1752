"""Runs what a sweep still lacks, publishing each result as it arrives."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from tinydiffusion.analysis.groups import Group, Stored, gather
from tinydiffusion.analysis.rows import csv_row, merge_csv
from tinydiffusion.analysis.table import print_table, printable
from tinydiffusion.cell import Cell
from tinydiffusion.errors import UsageError
from tinydiffusion.files import scrub
from tinydiffusion.measure.reference import cost_notice
from tinydiffusion.result import Result
from tinydiffusion.sweep import alternating, gpus
from tinydiffusion.sweep.auto_rounds import AutoRounds
from tinydiffusion.sweep.display import Display
from tinydiffusion.sweep.folder import OUTPUTS, Sweep, in_grid_order, sweep_paths
from tinydiffusion.sweep.process import LOG, Ending, record_failure, run_cell
from tinydiffusion.sweep.reporting import write_sweep_report
from tinydiffusion.sweep.tracking.store import Store, table_link
from tinydiffusion.sweep.tracking.tracker import UNDELIVERED, Tracker

# Returns why a cell might be left without a result.
Launcher = Callable[[Sequence[Path]], str]
CSV_INTERVAL_S = 60  # the files are rewritten whole, so not after every short cell


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def plain_console(quiet: bool = False, stderr: bool = False) -> Console:
    """It prints text as text: neither markup nor escape codes take effect."""
    return _PlainConsole(
        markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet, stderr=stderr
    )


class Ledger:
    """A sweep's results so far, and their copies in MLflow and the CSV files."""

    def __init__(self, sweep: Sweep, tracker: Tracker, console: Console) -> None:
        self.sweep, self.tracker, self.console = sweep, tracker, console
        self.results: dict[Path, Result] = {}
        self.report: Path | None = None  # the page, once this command has written it
        self._written_at = time.monotonic()

    def add(self, folder: Path, result: Result) -> None:
        """Between cells, so that none of this competes with a timed run."""
        self.results[folder] = result
        self.tracker.log(self.sweep.cells[folder.name], folder, result)
        if time.monotonic() - self._written_at > CSV_INTERVAL_S:
            self.write_csv()

    def write_csv(self) -> None:
        key = self.sweep.key
        rows = [csv_row(key, folder.name, one.result) for folder, one in self._stored().items()]
        for table in (self.sweep.path / "results.csv", OUTPUTS / "results.csv") if rows else ():
            merge_csv(table, rows, warn=self.console.print)
        self._written_at = time.monotonic()

    def groups(self) -> list[Group]:
        return gather(self._stored().values())

    @property
    def missing(self) -> list[Path]:
        return [folder for folder in self.sweep.folders if folder not in self.results]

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
    sweep: Sweep,
    store: Store | None,
    console: Console,
    launcher: Launcher | None = None,
    more: Callable[[Ledger], bool] | None = None,
) -> Ledger:
    """`more` is asked whenever every cell has its result. It returns True if it has added cells."""
    shown = shown_path(sweep.path)
    close_abandoned(store, console, but=sweep)
    with keeping(sweep, store, console) as ledger:
        some = f"{len(ledger.missing)} of " if ledger.results else ""
        if ledger.results and not ledger.missing:
            console.print(f"Every cell in {shown} has its result.")
        elif count := len(sweep.cells):
            console.print(f"{some}{count} cell{'s' if count > 1 else ''} in {shown}")
        if notice := cost_notice(Cell.load(folder) for folder in ledger.missing):
            console.print(notice)
        display = Display(console, 0)
        auto = AutoRounds(sweep, sweep.budget_s, console.print) if sweep.budget_s else None
        try:
            while True:
                display.cells += len(ledger.missing)
                for folder, result in _run(ledger, display, launcher):
                    display.finish(sweep.cells[folder.name], result)
                    ledger.add(folder, result)
                    if auto:
                        auto.charge()
                added = auto.go_on(ledger.groups()) if auto else more and more(ledger)
                if not added:
                    break
        finally:
            display.live.stop()
            print_table(console, ledger.groups())

    if any(result.status == "failed" for result in ledger.results.values()):
        console.print(f"Each cell's folder has its {LOG}.")
    has_csv = (sweep.path / "results.csv").exists()
    console.print(f"Images{', results.csv' if has_csv else ''} and result files: {shown}")
    if ledger.report:
        console.print(f"Report: {shown_path(ledger.report)}")
    if store and ledger.tracker.reachable:
        link = table_link(scrub(store.uri), sweep.mlflow)
        local = "To browse it in MLflow: tinydiffusion ui"
        console.print(f"MLflow: {link}" if store.is_server else local)
    return ledger


def close_abandoned(store: Store | None, console: Console, but: Sweep | None = None) -> None:
    """Delivers and closes the runs of sweeps whose command died, or whose store was away.

    A server is asked only by a command that would talk to it anyway.
    """
    for path in (path for path in sweep_paths() if (path / UNDELIVERED).exists()):
        with suppress(UsageError, OSError):  # among them: its command is alive
            sweep = Sweep.open(path)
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
    ledger: Ledger, display: Display, launcher: Launcher | None
) -> Iterator[tuple[Path, Result]]:
    """The caller adds each result to the ledger, from which the next round is arranged."""
    sweep, missing = ledger.sweep, ledger.missing
    if launcher and missing:
        ending = Ending(launcher(missing), transient=True)
        for folder in missing:  # one that is still missing must not run on this machine instead
            done = (folder / "result.json").exists()
            yield folder, Result.load(folder) if done else record_failure(folder, ending)
        return
    if len(missing) > 1 and len(uuids := gpus.shared_gpus()) > 1:
        pooled = list(filter(gpus.wants_a_gpu, missing))
        missing = [folder for folder in missing if folder not in pooled]
        yield from gpus.side_by_side(pooled, uuids)
    display.live.start()
    for number, in_round in itertools.groupby(missing, lambda folder: Cell.load(folder).round):
        if number and sweep.alternate:
            batches = alternating.batches([*in_round], ledger.groups(), alternating.free_memory())
        else:
            batches = [alternating.Batch([folder]) for folder in in_round]
        for batch in batches:
            display.begin(*(sweep.cells[folder.name] for folder in batch.folders))
            if len(batch.folders) > 1:
                yield from alternating.run_together(batch, display.update)
            else:
                yield batch.folders[0], run_cell(batch.folders[0], display.update)


def _write_report(ledger: Ledger) -> None:
    try:
        ledger.report = write_sweep_report(ledger.sweep, ledger.groups())
    except OSError as error:
        ledger.console.print(f"warning: The report could not be written: {error.strerror}.")
