"""Runs one cell in a process of its own. A crash or a hang becomes a result like any other."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from tinydiffusion.cell import Cell
from tinydiffusion.measure import progress
from tinydiffusion.measure.machine import describe_machine
from tinydiffusion.measure.spawn import explain_exit, kill_tree, worker_command
from tinydiffusion.result import Result

LOG = "log.txt"
POLL_S = 1.0
OnProgress = Callable[[str, float | None], None]


def run_cell(folder: Path, on_progress: OnProgress = lambda phase, left_s: None) -> Result:
    cell = Cell.load(folder)
    try:
        problem = run_worker(folder, on_progress)
    except OSError as error:
        problem = f"The worker could not start: {error}."
    if not (folder / "result.json").exists():
        machine = describe_machine(cell.label)
        Result.without_timings(cell, "failed", problem, machine=machine).save(folder)
    return Result.load(folder)


def run_worker(folder: Path, on_progress: OnProgress, *flags: str) -> str:
    """Returns how the worker ended, for when it left no answer of its own."""
    cell = Cell.load(folder)
    Path(cell.cache_dir).mkdir(parents=True, exist_ok=True)
    # Two cells at once would slow each other, so commands that share a cache take turns.
    turn = FileLock(Path(cell.cache_dir) / "measuring.lock")
    while not turn.is_locked:
        try:
            turn.acquire(timeout=POLL_S)
        except Timeout:
            on_progress("waiting for another command's cell", None)
    try:
        with (folder / LOG).open("wb") as log:
            worker = subprocess.Popen(
                worker_command(folder, *flags, python=cell.python),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            )
        try:
            return _wait(worker, folder, cell.timeout, on_progress)
        finally:
            if worker.poll() is None:
                kill_tree(worker.pid)
                worker.wait()
            (folder / progress.FILE).unlink(missing_ok=True)
    finally:
        turn.release()


def _wait(
    worker: subprocess.Popen[bytes], folder: Path, timeout: float | None, on_progress: OnProgress
) -> str:
    started, phase = time.monotonic(), "starting"
    while True:
        try:
            code = worker.wait(POLL_S)
        except subprocess.TimeoutExpired:
            if latest := progress.read(folder):
                phase = latest[0]
                on_progress(*latest)
            if timeout is not None and time.monotonic() - started > timeout:
                return f"Timed out after {timeout:g} s, at: {phase}. Raise timeout= to allow more."
        else:
            phase = (progress.read(folder) or (phase,))[0]
            lines = (folder / LOG).read_text("utf-8", "replace").strip().splitlines()
            last_words = f" {lines[-1][:300]}" if lines and code > 0 else ""
            return f"The worker {explain_exit(code)}, at: {phase}.{last_words}"
