"""The search behind `tinydiffusion tune`: one choice at a time, and slow candidates drop out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tinydiffusion.result import Result

Choice = dict[str, Any]  # config keys and their values
CLOSE = 1.25  # an engine this much slower than the best is dropped
WORTHWHILE = 0.97  # a change must take this share of the time, or less
ROLES = ("clip", "unet", "vae")
UNMIXABLE = ("diffusers", "optimum", "mixed")


class Trial(NamedTuple):
    choice: Choice
    result: Result
    stages_ms: dict[str, float]  # for the whole request, though the trial may have had fewer steps
    whole: bool  # it was verified end to end

    @property
    def total_ms(self) -> float:
        return sum(self.stages_ms.values())


class Bench(Protocol):
    def run(self, choice: Choice, whole: bool, final: bool = False) -> Trial | None:
        """None if it cannot run, fails, or does not fit in the budget."""


@dataclass
class Space:
    """The values to try. The first of each list is the one that changes nothing."""

    places: list[Choice]  # an engine and a provider, the most promising first
    precision: list[str]
    threads: list[int | None]
    memory: list[str]
    deep_cache: list[int]
    guidance_until: list[float]
    mix: bool = True


@dataclass
class Search:
    space: Space
    bench: Bench
    min_psnr_db: float | None
    max_memory_mb: float | None
    trials: list[Trial] = field(default_factory=list)

    def run(self) -> Trial | None:
        """The winner, confirmed end to end."""
        space = self.space
        usual = {key: getattr(space, key)[0] for key in ("precision", "threads", "memory")}
        usual |= {"deep_cache": space.deep_cache[0], "guidance_until": space.guidance_until[0]}
        screened = [t for place in space.places if (t := self._try(place | usual))]
        for trial in list(screened):
            if not self._fits(trial):
                lighter = (self._try(trial.choice | {"memory": m}) for m in space.memory[1:])
                screened += filter(None, lighter)
        if leaders := self._ranked(screened):
            close = [t for t in leaders[:2] if t.total_ms < leaders[0].total_ms * CLOSE]
            self._improve(close, screened)
        return self._confirm()

    def meets_limits(self, trial: Trial) -> bool:
        if not trial.whole or self.min_psnr_db is None:
            return self._fits(trial)
        psnr_db = (trial.result.fidelity or {}).get("psnr_db")
        return self._fits(trial) and psnr_db is not None and psnr_db >= self.min_psnr_db

    def _improve(self, leaders: list[Trial], screened: list[Trial]) -> None:
        space, best = self.space, leaders[0]
        for trial in leaders:
            for precision in space.precision[1:]:
                # Its speed is cheap to learn, and its fidelity is not.
                quick = self._try(trial.choice | {"precision": precision}, counts=False)
                if quick and quick.total_ms < best.total_ms * WORTHWHILE:
                    best = self._better(best, self._try(quick.choice, whole=True))
        if space.mix and (mixture := self._mixture(best, screened)):
            best = self._better(best, self._try(mixture, best.whole))
        for threads in space.threads[1:]:
            fewer = self._better(best, self._try(best.choice | {"threads": threads}, best.whole))
            if fewer is best:
                break
            best = fewer
        if best.choice["engine"] not in UNMIXABLE[:2]:
            self._trade_fidelity(best)

    def _trade_fidelity(self, start: Trial) -> None:
        """Both options cost more fidelity the further they go, so this walks along the limit."""
        shares = self.space.guidance_until
        for interval in self.space.deep_cache:
            passed = []
            # Only the first row climbs. Each later one comes down from where the last stopped.
            climbing = interval == self.space.deep_cache[0]
            for share in shares[1:] if climbing else reversed(shares):
                change = {"deep_cache": interval, "guidance_until": share}
                trial = self._try(start.choice | change, whole=True)
                good = trial is not None and self.meets_limits(trial)
                passed += [share] * good
                if good != climbing:
                    break
            if not (passed or climbing):
                return
            shares = shares[: shares.index(passed[-1]) + 1] if passed else shares[:1]

    def _mixture(self, best: Trial, screened: list[Trial]) -> Choice | None:
        """The fastest engine for each stage, if that promises enough."""
        alike = [
            trial
            for trial in (best, *screened)
            if trial.choice["engine"] not in UNMIXABLE
            and all(trial.choice[key] == best.choice[key] for key in ("provider", "precision"))
            and trial.choice["memory"] == "normal"
        ]
        if not alike:
            return None
        fastest = {
            role: min((t.stages_ms[role], t.choice["engine"]) for t in alike) for role in ROLES
        }
        saved_ms = sum(best.stages_ms[role] - ms for role, (ms, _) in fastest.items())
        if best.total_ms - saved_ms > best.total_ms * WORTHWHILE:
            return None
        engines = {f"engine.{role}": engine for role, (_, engine) in fastest.items()}
        return best.choice | {"engine": "mixed", "memory": "normal"} | engines

    def _confirm(self) -> Trial | None:
        """Two finalists if they are close, since a short trial's luck could have ranked them."""
        confirmed: list[Trial] = []
        seen: list[Choice] = []
        ranked = self._ranked(self.trials)
        for trial in ranked:
            if len(confirmed) == 2 or (confirmed and trial.total_ms > ranked[0].total_ms * CLOSE):
                break
            if trial.choice not in seen:
                seen.append(trial.choice)
                final = self.bench.run(trial.choice, whole=True, final=True)
                confirmed += [final] if final and self.meets_limits(final) else []
        # With the budget spent, a trial that ran every step is the next best proof.
        return next(iter(self._ranked(confirmed) or [t for t in ranked if t.whole]), None)

    def _try(self, choice: Choice, whole: bool = False, counts: bool = True) -> Trial | None:
        trial = self.bench.run(choice, whole)
        self.trials += [trial] if trial and counts else []
        return trial

    def _better(self, best: Trial, other: Trial | None) -> Trial:
        wins = other and self.meets_limits(other) and other.total_ms < best.total_ms * WORTHWHILE
        return other if other and wins else best

    def _ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        return sorted(filter(self.meets_limits, trials), key=lambda trial: trial.total_ms)

    def _fits(self, trial: Trial) -> bool:
        peak_mb = trial.result.peak_gpu_mb or trial.result.peak_rss_mb or 0
        return self.max_memory_mb is None or peak_mb <= self.max_memory_mb
