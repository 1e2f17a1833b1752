"""Runs the candidates of `tinydiffusion tune` as cells of one sweep, within a deadline."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tinydiffusion.cell import DEFAULTS, Cell
from tinydiffusion.config.config_file import to_words
from tinydiffusion.config.plan import planned
from tinydiffusion.engines.base import engine_class
from tinydiffusion.errors import Unsupported, UsageError
from tinydiffusion.models.families import expected_family
from tinydiffusion.result import ALL_STAGES, Result
from tinydiffusion.sweep.process import run_cell
from tinydiffusion.sweep.runner import Ledger
from tinydiffusion.tune.search import ROLES, Choice, Trial

SCREENING_STEPS = 2
SHORT_GENERATION_MS = 2000  # below this, a process costs more than its runs, so none is cut short
CLOSING_S = 6  # for the report and MLflow
_LOOPED = ("unet", "controlnet", "refiner")


class Trials:
    def __init__(
        self, ledger: Ledger, work: list[str], config_dir: Path | None, deadline: float
    ) -> None:
        self.ledger, self.work, self.config_dir = ledger, work, config_dir
        self.deadline = deadline - CLOSING_S
        self.skipped = 0
        self._budget_s = self.deadline - time.monotonic()
        self._seen: list[Trial] = []
        self._start_s = 0.0  # the least that a process has cost beside its runs
        self._has_reference = False

    def run(self, choice: Choice, whole: bool, final: bool = False) -> Trial | None:
        try:
            with planned([*self.work, *to_words(choice)], False, self.config_dir) as plan:
                asked = plan.cells[0]
            engine_class(asked.engine_class).resolve(asked)
        except (UsageError, Unsupported):
            return None
        left_s = self.deadline - time.monotonic() - (0 if final else self._reserve_s(asked))
        fitting = (c for c in self._forms(asked, whole, final) if self._cost_s(c, asked) < left_s)
        if (cell := next(fitting, None)) is None:
            self.skipped += 1
            return None
        # One slow build must leave time for the other candidates.
        share = 0.5 if self._seen and not whole else 1
        started = time.monotonic()
        result = self._measure(replace(cell, timeout=max(1, round(left_s * share))), choice, final)
        if result.status != "ok":
            return None
        runs_s = (result.median_ms("total") or 0) / 1000 * (cell.warmup + cell.runs)
        spent_s = max(time.monotonic() - started - runs_s, 0.1)
        self._start_s = min(self._start_s or spent_s, spent_s)
        self._has_reference |= whole and cell.steps == asked.steps
        self._seen.append(
            Trial(choice, result, _stages_ms(result, asked.steps / cell.steps), whole)
        )
        return self._seen[-1]

    def _forms(self, cell: Cell, whole: bool, final: bool) -> Iterator[Cell]:
        """The ways to run a trial, the best first."""
        fastest_ms = min((trial.total_ms for trial in self._seen), default=None)
        short = fastest_ms < SHORT_GENERATION_MS if fastest_ms else cell.model == "tiny"
        cell = replace(cell, verify=whole)
        if final:
            yield replace(cell, runs=max(cell.runs, 15) if short else min(cell.runs, 3))
        elif short:
            yield replace(cell, warmup=1, runs=5)
        if not whole:
            yield replace(cell, warmup=1, runs=1, steps=_few_steps(cell))
            return
        # Fewer steps still prove a winner, but say nothing of what a lossy option costs.
        least = _few_steps(cell) if final and not cell.lossy else cell.steps
        for steps in range(cell.steps, least - 1, -1):
            yield replace(cell, warmup=0, runs=1, steps=steps)

    def _reserve_s(self, asked: Cell) -> float:
        """For confirming the winner: with every step, unless that takes most of the budget."""
        once = replace(asked, verify=True, warmup=0, runs=1)
        whole_s = self._cost_s(once, asked)
        shortest_s = self._cost_s(replace(once, steps=_few_steps(asked)), asked)
        return whole_s if whole_s < self._budget_s / 2 else shortest_s

    def _cost_s(self, cell: Cell, asked: Cell) -> float:
        """A guess. The reference picture takes about as long as the slowest engine."""
        if not self._seen:
            return 1
        unrun = 1 - cell.steps / asked.steps
        times_s = [
            (trial.total_ms - unrun * sum(trial.stages_ms[name] for name in _LOOPED)) / 1000
            for trial in self._seen
        ]
        cached = not cell.verify or (self._has_reference and not unrun)
        reference_s = 0 if cached else self._start_s + max(times_s)
        generations = cell.warmup + cell.runs + cell.verify
        return 1.2 * (self._start_s + generations * min(times_s) + reference_s)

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


def _few_steps(cell: Cell) -> int:
    """Image-to-image runs only a share of its steps."""
    if not (cell.init_image or cell.refiner or cell.model == "sdxl_refiner"):
        return min(cell.steps, SCREENING_STEPS)
    share = min(cell.strength or expected_family(cell).strength, cell.refiner_strength)
    return min(cell.steps, int(SCREENING_STEPS / share) + 1)


def _stages_ms(result: Result, more_steps: float) -> dict[str, float]:
    stages = dict.fromkeys(ROLES, 0.0)
    for name in ALL_STAGES:
        stages[name] = (result.median_ms(name) or 0) * (more_steps if name in _LOOPED else 1)
    return stages
