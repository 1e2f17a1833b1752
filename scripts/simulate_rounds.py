"""How often the statistics call two cells different, on a simulated noisy machine.

The machine drifts by 2% between one process and the next, and slows by a steady 0.5% too. Each
process has an offset of 3%, each run a noise of 3%, and one run in twenty takes up to twice as
long. The cells run one after the other, so nothing here gains from alternating their runs.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Iterator

import numpy as np

from tinydiffusion.analysis.intervals import Ratio, speed_up
from tinydiffusion.analysis.stopping import MAX_ROUNDS, speed_up_is_sure

RUNS = 5
Round = tuple[list[float], list[float]]  # the runs of the baseline, and of the other cell


def simulated(slowdown: float, rng: np.random.Generator, noise: float = 1) -> Iterator[Round]:
    """`noise` scales the drift, the offsets and the runs' noise."""
    level = 0.0
    for number in itertools.count():
        cells = {}
        for index in (1, 0) if number % 2 else (0, 1):  # the order of a real sweep
            level += noise * rng.normal(0.005, 0.02)
            runs = np.exp(level + noise * (rng.normal(0, 0.03) + rng.normal(0, 0.03, RUNS)))
            runs *= 1 + (rng.random(RUNS) < 0.05) * rng.random(RUNS)
            cells[index] = (runs * (1 + slowdown * index)).tolist()
        yield cells[0], cells[1]


def replay(rounds: Iterable[Round], auto: bool = True) -> tuple[Ratio, int]:
    """The speed-up that the table would show, and how many of the rounds it took."""
    before: dict[int, list[float]] = {}
    after: dict[int, list[float]] = {}
    for number, (first, second) in enumerate(rounds):
        before[number], after[number] = first, second
        if auto and speed_up_is_sure(before, after):
            break
    return speed_up(before, after, interleaved=True), len(before)


def sweeps(
    slowdown: float, rounds: int, count: int, auto: bool, noise: float = 1
) -> list[tuple[Ratio, int]]:
    """With `auto`, `rounds` is how many fit in the budget."""
    rng = np.random.default_rng(0)
    return [
        replay(itertools.islice(simulated(slowdown, rng, noise), rounds), auto)
        for _ in range(count)
    ]


def share_called(
    slowdown: float, rounds: int, count: int, auto: bool = False, noise: float = 1
) -> float:
    """With no slowdown, the share that is called different; with one, the share called slower."""
    wanted = ("slower",) if slowdown else ("slower", "faster")
    outcomes = sweeps(slowdown, rounds, count, auto, noise)
    return statistics.fmean(ratio.verdict in wanted for ratio, _ in outcomes)


def main() -> None:
    print("| rounds | identical called different | 10% slowdown found |")
    for rounds in (2, 3, 4, 6, 8, 10):
        shares = (share_called(slowdown, rounds, 2000) for slowdown in (0, 0.1))
        print(f"| {rounds} | {' | '.join(f'{share:.1%}' for share in shares)} |")
    print("\nrounds=auto")
    print("| noise | rounds in the budget | identical called different | 5% found | 2x: rounds |")
    for noise, rounds in [(0.5, 6), (0.5, 12), (1, 6), (1, 12), (1, 25), (2, MAX_ROUNDS)]:
        count = 200 if rounds == MAX_ROUNDS else 1000
        false, found = (share_called(by, rounds, count, True, noise) for by in (0, 0.05))
        twice = sweeps(-0.5, rounds, count, True, noise)
        taken = statistics.median(number for _, number in twice)
        held = statistics.fmean((r.low or 0) <= 2 <= (r.high or 0) for r, _ in twice)
        print(f"| {noise} | {rounds} | {false:.1%} | {found:.1%} | {taken:g} | held {held:.1%} |")


if __name__ == "__main__":
    main()
