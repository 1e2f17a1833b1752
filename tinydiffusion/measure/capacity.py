"""Holds a cell's needs against the memory of the place where it would run."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import psutil

from tinydiffusion.cell import Cell
from tinydiffusion.host import nvidia
from tinydiffusion.models.footprint import check_fits


def check_capacity(cell: Cell) -> None:
    if cell.provider in nvidia.PROVIDERS:
        check_fits(cell, nvidia.largest_memory_bytes(), "the GPU", offloads=True)
    elif cell.provider not in ("rocm", "migraphx", "directml"):  # the rest use the host's memory
        check_fits(cell, host_bytes(), "this machine", offloads=cell.provider != "cpu")


def host_bytes() -> int:
    """The RAM, or a container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)
