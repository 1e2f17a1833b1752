"""Two cells on one device would slow each other, so workers take turns, whoever started them."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tinydiffusion.cell import Cell
from tinydiffusion.files import digest
from tinydiffusion.host import nvidia
from tinydiffusion.host.machine import machine_id
from tinydiffusion.measure import alternation, progress


@contextmanager
def turn(cell: Cell, folder: Path) -> Iterator[None]:
    """`cell` is resolved. For workers that alternate, their driver holds the device."""
    if alternation.arrive():
        yield
        return
    with holding(cell.provider, cell.cache_dir, lambda phase: progress.report(folder, phase)):
        yield


@contextmanager
def holding(provider: str, cache_dir: str, on_wait: Callable[[str], None]) -> Iterator[None]:
    """The system frees the lock however its holder ends."""
    device = _device(provider)
    name = f"{digest([machine_id(), device])}.lock"
    shared = os.environ.get("TINYDIFFUSION_LOCKS") or Path(tempfile.gettempdir(), "tinydiffusion")
    for place in (Path(shared), Path(cache_dir, "locks")):
        lock = FileLock(place / name, mode=0o666)
        with suppress(OSError):
            place.mkdir(parents=True)
            place.chmod(0o777)  # other users' commands wait too
        try:
            lock.acquire(timeout=0)
        except Timeout:
            kind = "CPU" if device == "cpu" else "GPU"
            on_wait(f"{progress.WAITING} for another command to leave the {kind}")
            lock.acquire(poll_interval=0.25)
        except OSError:
            continue
        break
    try:
        yield
    finally:
        lock.release()


def _device(provider: str) -> str:
    if provider in nvidia.PROVIDERS:
        return next((gpu.uuid for gpu in nvidia.visible_gpus()), "gpu")
    return "cpu" if provider == "cpu" else "gpu"
