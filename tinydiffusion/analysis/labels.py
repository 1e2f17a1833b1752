"""Short names for the cells of a sweep, made of what differs between them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from tinydiffusion.cell import Cell

_SELF_EXPLAINING = ("engine", "size", "model", "provider", "precision", "scheduler")


def label_cells(cells: Sequence[Cell]) -> list[str]:
    """What varies comes first, since MLflow clips a run's name at about 18 characters."""
    facts = [_facts(cell) for cell in cells]
    varying = [key for key in facts[0] if len({str(fact[key]) for fact in facts}) > 1]
    if "model" in varying:  # these are then mostly the models' own defaults
        varying = [key for key in varying if key != "prompts"]
    # An option is worth naming only where one engine runs with several values of it.
    first_options: dict[str, dict[str, Any]] = {}
    for cell in cells:
        first = first_options.setdefault(cell.engine, cell.options)
        varying += [key for key, value in cell.options.items() if first.get(key) != value]
    shown = dict.fromkeys([*varying, "engine"])
    labels = []
    for cell, fact in zip(cells, facts, strict=True):
        values = fact | cell.options
        words = [_word(key, values[key]) for key in shown if key in values]
        if cell.weights == "random" and "weights" not in shown:
            words.append("(random weights)")
        labels.append(" ".join(words))
    return labels


def folder_name(index: int, label: str) -> str:
    return f"{index:03d}-" + re.sub(r"\W+", "-", label, flags=re.ASCII)[:48].strip("-")


def _facts(cell: Cell) -> dict[str, Any]:
    config = cell.config
    size = f"{config.pop('width')}x{config.pop('height')}"
    del config["hub_id"], config["options"]
    config["prompts"] = config["prompts"][0][:20]
    config["weights"] = PurePath(config["weights"]).name
    config["python"] = cell.python and PurePath(cell.python).parent.parent.name
    first = {"engine": cell.engine, "size": "native" if cell.native_size else size}
    return first | config | {"round": cell.round}


def _word(key: str, value: Any) -> str:
    if key in _SELF_EXPLAINING:
        return str(value)
    if isinstance(value, float):
        value = f"{value:g}"
    return f"{key}={str(value).lower() if isinstance(value, bool) else value}"
