"""The keys `rounds` and `budget`."""

from __future__ import annotations

import re

from tinydiffusion.errors import UsageError

MAX_ROUNDS = 1_000
DEFAULT_BUDGET = "10m"
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def planned_rounds(rounds: int | str) -> int:
    """How many rounds are known before anything runs. `auto` adds the others as it goes."""
    if rounds == "auto":
        return 1
    if not re.fullmatch(r"-?[0-9]{1,20}", str(rounds)):
        raise UsageError(f"rounds={rounds} must be a whole number, or auto.")
    nearest = min(max(int(rounds), 1), MAX_ROUNDS)
    if nearest != int(rounds):
        raise UsageError(
            f"rounds={rounds} is outside 1 to {MAX_ROUNDS}. The nearest valid value is {nearest}."
        )
    return nearest


def budget_seconds(rounds: int | str, budget: str | None) -> float | None:
    """None for a fixed number of rounds."""
    if rounds != "auto":
        if budget is not None:
            raise UsageError("budget limits rounds=auto. Add that, or limit a cell with timeout=.")
        return None
    text = DEFAULT_BUDGET if budget is None else budget
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([a-z]*)", text.lower())
    if not match or match[2] not in _SECONDS or not float(match[1]):
        raise UsageError(f"Cannot read budget={text}. Write it as in budget=90s, 10m or 2h.")
    return float(match[1]) * _SECONDS[match[2]]
