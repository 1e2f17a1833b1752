"""Turns whatever stopped a cell into its status and cause."""

from __future__ import annotations

import re
import traceback
from contextlib import suppress

from tinydiffusion.errors import CellFailed, Unsupported, UsageError, explain_os_error, first_line
from tinydiffusion.result import Status


class Transient(CellFailed):
    """Nothing about the cell itself was wrong."""


def diagnose(error: Exception) -> tuple[Status, str, bool]:
    """The status, the cause, and whether the failure is transient."""
    if disk := explain_os_error(error.__cause__ or error):
        return "failed", disk, True
    if isinstance(error, Unsupported):
        return "unsupported", str(error), False
    if isinstance(error, CellFailed | UsageError):
        return "failed", str(error), isinstance(error, Transient)
    with suppress(OSError):
        traceback.print_exception(error)  # into the cell's log
    cause = f"{type(error).__name__}: {first_line(error)}"
    if re.search(
        r"MemoryError|out of memory|(can't|cannot|failed to) allocate|bad_alloc", cause, re.I
    ):
        cause = f"Out of memory: try a smaller size or batch, or memory=low. ({cause[:200]})"
    return "failed", cause, False
