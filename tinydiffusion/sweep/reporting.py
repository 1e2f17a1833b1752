"""Writes the pages for stored sweeps."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tinydiffusion.analysis.groups import Group
from tinydiffusion.analysis.report.page import write_report
from tinydiffusion.sweep.folder import OUTPUTS, Sweep

REPORT = "report"


def write_sweep_report(sweep: Sweep, groups: Sequence[Group]) -> Path:
    return write_report(groups, f"Sweep {sweep.path.name}", sweep.path / REPORT)


def write_comparison_page(
    before: Sequence[Group], after: Sequence[Group], outcome: dict[str, Any], out: Path | None
) -> Path:
    return write_report([*before, *after], "Comparison", out or OUTPUTS / "compare")
