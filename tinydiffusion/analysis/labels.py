"""Short names for the cells of a sweep, made of what differs between them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from tinydiffusion.cell import DEFAULTS, FILES, LOSSY, Cell, with_defaults
from tinydiffusion.result import Machine, Result

_SELF_EXPLAINING = ("engine", "size", "model", "provider", "precision", "scheduler", "machine")
Facts = dict[str, Any]


def label_cells(cells: Sequence[Cell]) -> list[str]:
    facts = [
        _facts(cell.config)
        | {"round": cell.round}
        | ({"size": "native"} if cell.native_size else {})
        for cell in cells
    ]
    return _labels(facts, [cell.config for cell in cells])


def label_results(results: Sequence[Result]) -> list[str]:
    """Each is unique."""
    facts = [
        _facts(with_defaults(r.config)) | {"machine": machine_name(r.machine)} for r in results
    ]
    for fact, result in zip(facts, results, strict=True):
        # What a cell never resolved, or another tool never said, is no difference.
        unresolved = [key for key in ("provider", "precision") if fact.get(key) == "auto"]
        for key in (*unresolved, *(k for k in ("threads", "strength") if fact.get(k) is None)):
            fact.pop(key, None)
        if result.external or not result.machine:
            del fact["machine"]
    labels, seen = [], Counter[str]()
    for label, result in zip(_labels(facts, [r.config for r in results]), results, strict=True):
        label += " (external)" * bool(result.external)
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label} #{seen[label]}")
    return labels


def machine_name(machine: Machine) -> str:
    return str(machine.get("label") or str(machine.get("id"))[:8])


def folder_name(index: int, label: str) -> str:
    return f"{index:03d}-" + re.sub(r"\W+", "-", label, flags=re.ASCII)[:48].strip("-")


def _labels(facts: Sequence[Facts], configs: Sequence[Facts]) -> list[str]:
    """What varies comes first, since MLflow clips a run's name at about 18 characters."""
    keys = dict.fromkeys(key for fact in facts for key in fact)
    varying = [key for key in keys if len({str(fact[key]) for fact in facts if key in fact}) > 1]
    if "model" in varying:  # these are then mostly the models' own defaults
        varying = [key for key in varying if key != "prompts"]
    # An option is worth naming only where one engine runs with several values of it.
    first_options: dict[str, Facts] = {}
    for config in configs:
        first = first_options.setdefault(config["engine"], config["options"])
        varying += [key for key, value in config["options"].items() if first.get(key) != value]
    shown = dict.fromkeys([*varying, "engine", *LOSSY])
    labels = []
    for fact, config in zip(facts, configs, strict=True):
        values = {
            key: value
            for key, value in (fact | config["options"]).items()
            if value not in ("", None)
        }
        off = [key for key in LOSSY if values.get(key, DEFAULTS[key]) == DEFAULTS[key]]
        words = [_word(key, values[key]) for key in shown if key in values and key not in off]
        words += ["(lossy)"] * (len(off) < len(LOSSY))
        if config["weights"] == "random" and "weights" not in shown:
            words.append("(random weights)")
        labels.append(" ".join(words))
    return labels


def _facts(config: Facts) -> Facts:
    facts = {"engine": config["engine"]}
    if config.get("height"):
        facts["size"] = f"{config['width']}x{config['height']}"
    facts |= {k: v for k, v in config.items() if k not in ("hub_id", "options", "width", "height")}
    for key in FILES:
        if key in config and not isinstance(config[key], list):
            facts[key] = PurePath(config[key]).name if config[key] else ""
    if config.get("prompts"):
        facts["prompts"] = config["prompts"][0][:20]
    else:
        facts.pop("prompts", None)
    if "lora" in config:
        facts["lora"] = "+".join(PurePath(file).stem for file in config["lora"])
    if "python" in config:
        facts["python"] = PurePath(config["python"] or "").parent.parent.name
    return facts


def _word(key: str, value: Any) -> str:
    if key in _SELF_EXPLAINING:
        return str(value)
    if isinstance(value, float):
        value = f"{value:g}"
    return f"{key}={str(value).lower() if isinstance(value, bool) else value}"
