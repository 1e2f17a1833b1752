"""How often identical cells are called different on this machine, for real.

    python scripts/check_rounds.py [CELLS] [ROUNDS]

It runs one `tiny` cell several times over in one sweep, and holds each copy against each other.
"""

from __future__ import annotations

import itertools
import sys

import tinydiffusion
from tinydiffusion.analysis.groups import Stored, gather

if __name__ == "__main__":
    cells, rounds = map(int, sys.argv[1:] or (8, 4))
    results = tinydiffusion.benchmark(
        "tracking.enabled=false", seed=[0] * cells, rounds=rounds, verify=False, quiet=True
    )
    pairs = list(itertools.combinations(gather(Stored("", None, r) for r in results), 2))
    different = sum(a.over(b).verdict != "tie" for a, b in pairs)
    print(f"{rounds} rounds: {different} of {len(pairs)} pairs were called different")
    alone = [gather(Stored("", None, r) for r in results if r.round == n) for n in range(rounds)]
    pairs = [pair for groups in alone for pair in itertools.combinations(groups, 2)]
    different = sum(a.over(b).verdict != "tie" for a, b in pairs)
    print(f"each round alone: {different} of {len(pairs)}")
