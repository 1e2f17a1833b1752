"""Two cells on one device would slow each other, so workers take turns, whoever started them."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tinydiffusion.cell import Cell
from tinydiffusion.files import digest
from tinydiffusion.host import nvidia
from tinydiffusion.host.machine import machine_id
from tinydiffusion.measure import progress


@contextmanager
def turn(cell: Cell, folder: Path) -> Iterator[None]:
    """`cell` is resolved. The system frees the lock however its holder ends."""
    device = _device(cell.provider)
    name = f"{digest([machine_id(), device])}.lock"
    shared = os.environ.get("TINYDIFFUSION_LOCKS") or Path(tempfile.gettempdir(), "tinydiffusion")
    for place in (Path(shared), Path(cell.cache_dir, "locks")):
        lock = FileLock(place / name, mode=0o666)
        with suppress(OSError):
            place.mkdir(parents=True)
            place.chmod(0o777)  # other users' commands wait too
        try:
            lock.acquire(timeout=0)
        except Timeout:
            kind = "CPU" if device == "cpu" else "GPU"
            progress.report(folder, f"{progress.WAITING} for another command to leave the {kind}")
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
        return next((card.uuid for card in nvidia.visible_cards()), "gpu")
    return "cpu" if provider == "cpu" else "gpu"
