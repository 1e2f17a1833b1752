"""The C allocator's settings, which can change a VAE's time by a third."""

from __future__ import annotations

import ctypes
import os
import platform
from pathlib import PurePath
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_VARIABLES = ("MALLOC_", "GLIBC_TUNABLES", "PYTORCH_CUDA_ALLOC", "PYTORCH_ALLOC", "THP_MEM")


def configure_allocator(keep_freed_memory: bool) -> dict[str, Any]:
    """By default glibc unmaps each large tensor, and the next one faults its pages in again."""
    kept = False
    if keep_freed_memory and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        kept = bool(libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1))
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    return {
        "keeps_freed_memory": kept,
        "preloaded": [PurePath(library).name for library in preloaded],
        "environment": {k: v for k, v in os.environ.items() if k.startswith(_VARIABLES)},
    }
