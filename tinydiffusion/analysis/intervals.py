"""Confidence intervals for times. They work on logarithms, since noise multiplies.

The unit is a process wherever there are several: runs inside one share its memory layout, its
tuning and its minute on the machine, so they agree with each other more than they should.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

CONFIDENCE = 0.95
# Timings are not quite normal, so an interval uses only this share of its allowed error.
CAUTION = 0.8
Rounds = Mapping[int, Sequence[float]]  # each round's samples
Verdict = Literal["faster", "slower", "tie", "unknown"]


class Ratio(NamedTuple):
    value: float
    low: float | None = None  # None if there are too few samples
    high: float | None = None
    one_process: bool = True  # the interval leaves out drift and the spread between processes

    @property
    def verdict(self) -> Verdict:
        """Of the denominator, when the ratio is of times."""
        if self.low is None or self.high is None:
            return "unknown"
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "tie"


def typical(rounds: Rounds) -> float:
    return statistics.median(statistics.median(samples) for samples in rounds.values())


def interval(rounds: Rounds) -> tuple[float, float] | None:
    """For one cell's time."""
    logs = _units(rounds)
    if len(logs) < 2:
        return None
    return _around(typical(rounds), statistics.fmean(logs), _error(logs), len(logs) - 1, CONFIDENCE)


def speed_up(
    before: Rounds, after: Rounds, interleaved: bool, confidence: float = CONFIDENCE
) -> Ratio:
    """`before` over `after`.

    Rounds that were interleaved are paired, which cancels drift. Otherwise it is Welch's interval.
    """
    value, one_process = typical(before) / typical(after), min(len(before), len(after)) < 2
    shared = sorted(before.keys() & after.keys())
    if interleaved and len(shared) > 1:
        logs = [_log_median(before[number]) - _log_median(after[number]) for number in shared]
        centre, error, freedom = statistics.fmean(logs), _error(logs), len(logs) - 1.0
    else:
        sides = [_units(before), _units(after)]
        if min(map(len, sides)) < 2:
            return Ratio(value)
        centre = statistics.fmean(sides[0]) - statistics.fmean(sides[1])
        error = math.hypot(*map(_error, sides))
        spread = sum(_error(side) ** 4 / (len(side) - 1) for side in sides)
        freedom = error**4 / spread if spread else 1.0
    return Ratio(value, *_around(value, centre, error, freedom, confidence), one_process)


def _units(rounds: Rounds) -> list[float]:
    if len(rounds) > 1:
        return [_log_median(samples) for samples in rounds.values()]
    return [math.log(sample) for samples in rounds.values() for sample in samples]


def _log_median(samples: Sequence[float]) -> float:
    return math.log(statistics.median(samples))


def _error(values: Sequence[float]) -> float:
    mean, count = statistics.fmean(values), len(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / (count - 1) / count)


def _around(
    shown: float, centre: float, error: float, freedom: float, confidence: float
) -> tuple[float, float]:
    """Student's interval, widened if need be to hold the figure that is shown, a median."""
    from scipy.special import stdtrit

    margin = min(float(stdtrit(freedom, 1 - (1 - confidence) * CAUTION / 2)) * error, 20)
    return min(shown, math.exp(centre - margin)), max(shown, math.exp(centre + margin))
