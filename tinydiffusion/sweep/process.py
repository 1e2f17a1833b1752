"""Runs one cell in a process of its own. A crash or a hang becomes a result like any other."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import FileLock

from tinydiffusion.cell import Cell
from tinydiffusion.errors import explain_os_error
from tinydiffusion.host.machine import describe_machine
from tinydiffusion.measure import progress
from tinydiffusion.measure.spawn import explain_exit, from_outside, kill_tree, worker_command
from tinydiffusion.result import Result

LOG = "log.txt"
POLL_S = 1.0
STALL_S = 600  # a worker that computes for less than a fiftieth of this long has hung
OnProgress = Callable[[str, float | None], None]


class Ending(NamedTuple):
    cause: str
    transient: bool = False  # nothing about the cell itself was wrong


def run_cell(
    folder: Path,
    on_progress: OnProgress = lambda phase, left_s: None,
    environment: Mapping[str, str] | None = None,
) -> Result:
    """A cell that has its result, or is getting it from a cluster's job, does not run twice."""
    try:
        with FileLock(folder / ".lock"):
            if not (folder / "result.json").exists():
                ending = run_worker(folder, on_progress, environment=environment)
                if not (folder / "result.json").exists():
                    return record_failure(folder, ending)
    except OSError as error:
        cause = explain_os_error(error) or f"The worker could not start: {error}."
        return record_failure(folder, Ending(cause, transient=True))
    return Result.load(folder)


def record_failure(folder: Path, ending: Ending) -> Result:
    """On a full disk the result may live only in this command's output."""
    cell = Cell.load(folder)
    known = {"machine": describe_machine(cell.label), "transient": ending.transient}
    result = Result.without_timings(cell, "failed", ending.cause, **known)
    shutil.rmtree(folder / "images", ignore_errors=True)
    with suppress(OSError):
        result.save(folder)
    return result


def run_worker(
    folder: Path, on_progress: OnProgress, *flags: str, environment: Mapping[str, str] | None = None
) -> Ending:
    """Returns how the worker ended, for when it left no answer of its own."""
    cell = Cell.load(folder)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MLFLOW_TRACKING_")}
    (folder / progress.FILE).unlink(missing_ok=True)
    with (folder / LOG).open("wb") as log:
        worker = subprocess.Popen(
            worker_command(folder, *flags, python=cell.python),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env={**inherited, "PYTHONIOENCODING": "utf-8", **(environment or {})},
        )
    try:
        return _wait(worker, folder, cell.timeout, on_progress)
    finally:
        if worker.poll() is None:
            kill_tree(worker.pid)
            worker.wait()
        (folder / progress.FILE).unlink(missing_ok=True)


def _wait(
    worker: subprocess.Popen[bytes], folder: Path, timeout: float | None, on_progress: OnProgress
) -> Ending:
    started = looked = last_poll = time.monotonic()
    phase, used_s = "starting", 0.0
    while True:
        with suppress(subprocess.TimeoutExpired):
            return _ending(worker.wait(POLL_S), folder, phase)
        if latest := progress.read(folder):
            phase = latest[0]
            on_progress(*latest)
        now = time.monotonic()
        if phase.startswith(progress.WAITING):  # for another command, which is not the cell's time
            started += now - last_poll
        if phase.startswith((progress.WAITING, progress.FETCHING)):
            looked = now
        last_poll = now
        if timeout is not None and now - started > timeout:
            return Ending(
                f"Timed out after {timeout:g} s, at: {phase}. Raise timeout= to allow more."
            )
        if now - looked > STALL_S:
            before_s, used_s, looked = used_s, _cpu_s(worker.pid), now
            if abs(used_s - before_s) < STALL_S / 50:
                return Ending(f"The worker hung: it sat idle for {STALL_S:g} s, at: {phase}.")


def _ending(code: int, folder: Path, phase: str) -> Ending:
    phase = (progress.read(folder) or (phase,))[0]
    if code == progress.COULD_NOT_SAVE:
        cause = f"The result could not be written to {folder}. Free some space there, and resume."
        return Ending(cause, transient=True)
    lines = (folder / LOG).read_text("utf-8", "replace").strip().splitlines()
    last_words = f" {lines[-1][:300]}" if lines and code > 0 else ""
    return Ending(f"The worker {explain_exit(code)}, at: {phase}.{last_words}", from_outside(code))


def _cpu_s(pid: int) -> float:
    total = 0.0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            total += sum(process.cpu_times()[:4])
    return total
