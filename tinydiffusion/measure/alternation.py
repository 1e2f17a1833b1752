"""A worker's side of alternating its runs with other loaded workers.

Only one of them works at a time. It pauses by writing a line to the driver, and then blocks on
its standard input. For a worker that runs alone, everything here does nothing.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

PAUSED = b"tinydiffusion: paused\n"
# A process is idle if it computes for under `IDLE_S` in `QUIET_S`. On a busy machine even a
# spinning thread gets only a small share.
QUIET_S, IDLE_S = 0.05, 0.001
MAX_SPIN_S = 2.0  # OpenMP's and ONNX Runtime's threads spin for a while after their last task

awake = threading.Event()  # for threads that poll
awake.set()


@dataclass
class _Link:
    to_driver: BinaryIO
    import_libraries: Callable[[], None]
    neighbours: int | None


_link: _Link | None = None


def join(neighbours: int, import_libraries: Callable[[], None]) -> None:
    """Standard output becomes the line to the driver, and whatever is printed goes to the log."""
    global _link
    sys.stdout.flush()
    _link = _Link(os.fdopen(os.dup(1), "wb", buffering=0), import_libraries, neighbours)
    os.dup2(2, 1)


def neighbours() -> int | None:
    """How many other workers ran between this one's runs."""
    return _link.neighbours if _link else None


def arrive() -> bool:
    """Does the imports, which all workers do at once, and waits. False if it runs alone."""
    if _link is None:
        return False
    _link.import_libraries()
    _goes_quiet()
    _wait(_link)
    return True


def pause() -> None:
    """Lets the others run. Threads that never stop spinning would slow them, so then it goes on."""
    if _link is None or _link.neighbours is None:
        return
    awake.clear()
    if _goes_quiet():
        _wait(_link)
    else:
        print("Its threads spin while it is idle, so it finishes before the other cells go on.")
        _link.neighbours = None
    awake.set()


def _goes_quiet() -> bool:
    deadline = time.monotonic() + MAX_SPIN_S
    while time.monotonic() < deadline:
        used_s = time.process_time()
        time.sleep(QUIET_S)
        if time.process_time() - used_s < IDLE_S:
            return True
    return False


def _wait(link: _Link) -> None:
    try:
        link.to_driver.write(PAUSED)
        answer = os.read(0, 1)
    except OSError:
        answer = b""
    if not answer:  # the driver has gone, and its hold on the device with it
        os._exit(1)
