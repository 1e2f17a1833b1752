"""Runs the candidates of `tinydiffusion tune` as cells of one sweep, within a deadline."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from tinydiffusion.analysis.search import ROLES, Choice, Trial
from tinydiffusion.cell import DEFAULTS, Cell
from tinydiffusion.cli.config_file import to_words
from tinydiffusion.cli.plan import planned
from tinydiffusion.engines.base import engine_class
from tinydiffusion.errors import Unsupported, UsageError
from tinydiffusion.models.families import expected_family
from tinydiffusion.result import ALL_STAGES, Result
from tinydiffusion.sweep.process import run_cell
from tinydiffusion.sweep.runner import Ledger

SCREENING_STEPS = 2
SHORT_GENERATION_S = 2.0  # below this, a process costs more than its runs, so nothing is cut short
CLOSING_S = 6  # for the report and MLflow
_LOOPED = ("unet", "controlnet", "refiner")


class Trials:
    def __init__(
        self, ledger: Ledger, work: list[str], config_dir: Path | None, deadline: float
    ) -> None:
        self.ledger, self.work, self.config_dir = ledger, work, config_dir
        self.deadline = deadline - CLOSING_S
        self.skipped = 0
        self._generations_s: list[float] = []  # each trial's, for the whole request
        self._start_s = 0.0  # what a process has cost at least, beside its runs
        self._has_reference = False

    def run(self, choice: Choice, whole: bool, final: bool = False) -> Trial | None:
        try:
            with planned([*self.work, *to_words(choice)], False, self.config_dir) as plan:
                asked = plan.cells[0]
            engine_class(asked.engine_class).resolve(asked)
        except (UsageError, Unsupported):
            return None
        cell = self._shortened(asked, whole, final)
        left_s = self.deadline - time.monotonic() - (0 if final else self._cost_s(1))
        if left_s <= max(1, self._cost_s(cell.warmup + cell.runs) if whole else self._start_s):
            if not (final and left_s > self._cost_s(1)):
                self.skipped += 1
                return None
            cell = replace(cell, warmup=0, runs=1)
        # One slow build must leave time for the other candidates.
        share = 0.5 if self._generations_s and not whole else 1
        started = time.monotonic()
        result = self._measure(replace(cell, timeout=round(left_s * share, 1)), choice, final)
        if result.status != "ok":
            return None
        trial = Trial(choice, result, _stages_ms(result, asked.steps / cell.steps), whole)
        runs_s = (result.median_ms("total") or 0) / 1000 * (cell.warmup + cell.runs)
        spent_s = max(time.monotonic() - started - runs_s, 0.1)
        self._start_s = min(self._start_s or spent_s, spent_s)
        self._generations_s.append(trial.total_ms / 1000)
        self._has_reference |= whole
        return trial

    def _cost_s(self, generations: int) -> float:
        """Of a verified trial. The reference picture takes about as long as the slowest."""
        if not self._generations_s:
            return 0
        reference_s = 0 if self._has_reference else self._start_s + max(self._generations_s)
        return 1.2 * (self._start_s + generations * min(self._generations_s) + reference_s)

    def _shortened(self, cell: Cell, whole: bool, final: bool) -> Cell:
        known = self._generations_s
        short = min(known) < SHORT_GENERATION_S if known else cell.model == "tiny"
        if final:
            return replace(
                cell, verify=True, runs=max(cell.runs, 15) if short else min(cell.runs, 3)
            )
        if short:
            return replace(cell, verify=whole, warmup=1, runs=5)
        if whole:
            return replace(cell, verify=True, warmup=0, runs=1)
        # Image-to-image runs only a share of its steps.
        partial = cell.init_image or cell.refiner or cell.model == "sdxl_refiner"
        share = min(cell.strength or expected_family(cell).strength, cell.refiner_strength)
        steps = min(cell.steps, int(SCREENING_STEPS / (share if partial else 1)) + bool(partial))
        return replace(cell, verify=False, warmup=1, runs=1, steps=steps)

    def _measure(self, cell: Cell, choice: Choice, final: bool) -> Result:
        usual = DEFAULTS | {"precision": "auto", "threads": None}
        words = to_words({k: v for k, v in choice.items() if usual.get(k, "") != v})
        label = " ".join(words).replace("engine=", "", 1).replace("provider=", "", 1)
        label += " (lossy)" * bool(cell.lossy) + " (random weights)" * (cell.weights == "random")
        sweep = self.ledger.sweep
        folder = sweep.add(cell, label, len(sweep.cells))
        sweep.save()
        result = run_cell(folder)
        self.ledger.add(folder, result)
        outcome = f"{result.status}: {result.error}"
        if result.status == "ok":
            psnr_db = (result.fidelity or {}).get("psnr_db")
            outcome = f"{result.median_ms('total'):,.1f} ms for {cell.steps} steps"
            outcome += f", {result.peak_gpu_mb or result.peak_rss_mb:,.0f} MB"
            outcome += "" if psnr_db is None else f", {psnr_db:.1f} dB"
        self.ledger.console.print(f"{'confirming ' * final}{label}: {outcome}")
        return result


def _stages_ms(result: Result, more_steps: float) -> dict[str, float]:
    stages = dict.fromkeys(ROLES, 0.0)
    for name in ALL_STAGES:
        stages[name] = (result.median_ms(name) or 0) * (more_steps if name in _LOOPED else 1)
    return stages
