"""How often the statistics call two cells different, on a simulated noisy machine.

The machine drifts by 2% between one process and the next, and slows by a steady 0.5% too. Each
process has an offset of 3%, each run a noise of 3%, and one run in twenty takes up to twice as
long.
"""

from __future__ import annotations

import numpy as np

from tinydiffusion.analysis.intervals import speed_up

RUNS = 5


def share_called(slowdown: float, rounds: int, sweeps: int, seed: int = 0) -> float:
    """With no slowdown, the share that is called different; with one, the share called slower."""
    rng, called = np.random.default_rng(seed), 0
    for _ in range(sweeps):
        level, cells = 0.0, ({}, {})
        for number in range(rounds):
            for index in (1, 0) if number % 2 else (0, 1):  # the order of a real sweep
                level += rng.normal(0.005, 0.02)
                runs = np.exp(level + rng.normal(0, 0.03) + rng.normal(0, 0.03, RUNS))
                runs *= 1 + (rng.random(RUNS) < 0.05) * rng.random(RUNS)
                cells[index][number] = (runs * (1 + slowdown * index)).tolist()
        verdict = speed_up(*cells, interleaved=True).verdict
        called += verdict == "slower" if slowdown else verdict in ("faster", "slower")
    return called / sweeps


if __name__ == "__main__":
    print("rounds  identical called different  10% slowdown found")
    for rounds in (1, 2, 3, 4, 5, 6, 7, 8, 10):
        shares = (share_called(slowdown, rounds, 10_000) for slowdown in (0, 0.1))
        print(f"{rounds:>6}" + "".join(f"{share:>24.1%}" for share in shares))
