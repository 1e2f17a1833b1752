"""The configs of the full-size models, so that they can be built without a download."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tinydiffusion.errors import CellFailed
from tinydiffusion.files import read_json

DATA = Path(__file__).parent / "data"
TINY = DATA / "tiny"
NETWORKS = ("text_encoder", "unet", "vae")


def architecture(model: str) -> dict[str, dict[str, Any]]:
    """Each component's class, and its config as far as that differs from the class's defaults."""
    if model == "tiny":
        index = read_json(TINY / "model_index.json")
        files = {name: TINY / name / "config.json" for name in NETWORKS}
        files["scheduler"] = TINY / "scheduler" / "scheduler_config.json"
        parts = {n: {"class": index[n][1], "config": read_json(f)} for n, f in files.items()}
        return parts | {"tokenizer": {"pad_token": "<|endoftext|>"}}
    known: dict[str, dict[str, dict[str, Any]]] = read_json(DATA / "architectures.json")
    if model not in known:
        raise CellFailed(f"No architecture is bundled for model={model}. Give weights=<folder>.")
    return known[model]


def construct(component: dict[str, Any]) -> Any:
    """A newly initialised network or scheduler."""
    import diffusers
    import transformers

    if hasattr(diffusers, component["class"]):
        return getattr(diffusers, component["class"]).from_config(component["config"])
    cls = getattr(transformers, component["class"])
    return cls(cls.config_class(**component["config"]))
