"""Merges LoRA files into the weights, once, so that every engine exports the same network."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinydiffusion.errors import CellFailed, first_line
from tinydiffusion.host.cache import versions
from tinydiffusion.models.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from tinydiffusion.models.model import Model

_DOWN = re.compile(r"(lora_A|lora_down|lora\.down|lora_linear_layer\.down|_lora\.down)\.weight$")


def merged(plain: Model, files: list[Path], scale: float) -> Checkpoint:
    """`plain`'s checkpoint, with the networks that the files change replaced."""
    key = {
        "base": plain.fingerprint,
        "files": [plain.cache.fingerprint([file]) for file in files],
        "scale": scale,
        **versions("diffusers", "peft"),
    }
    entry = plain.cache.get("weights", "lora", key, partial(_merge, plain, files, scale))
    changed = {name: entry.path / name for name in entry.info["networks"]}
    return replace(plain.checkpoint, networks=plain.checkpoint.networks | changed)


def _merge(plain: Model, files: list[Path], scale: float, folder: Path) -> dict[str, Any]:
    from safetensors import safe_open

    from tinydiffusion.pipeline.stock import stock_pipeline

    pipeline = stock_pipeline(plain, "cpu")
    networks = {name: getattr(pipeline, name) for name in plain.checkpoint.networks}
    changed: set[str] = set()
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                pairs = sum(bool(_DOWN.search(key)) for key in list(tensors.keys()))
            if not pairs:
                raise ValueError("it holds no LoRA weights")
            pipeline.load_lora_weights(
                str(file.parent), weight_name=file.name, use_safetensors=True, local_files_only=True
            )
        except Exception as error:  # the converters raise whatever their look-ups do
            raise CellFailed(_misfit(file, first_line(error))) from error
        placed = {
            n: sum(hasattr(m, "lora_A") for m in net.modules()) for n, net in networks.items()
        }
        if sum(placed.values()) < pairs:  # diffusers only logs the layers that it leaves out
            raise CellFailed(_misfit(file, f"{sum(placed.values())} of its {pairs} layers fit"))
        changed |= {name for name, count in placed.items() if count}
        pipeline.fuse_lora(components=[n for n, c in placed.items() if c], lora_scale=scale)
        pipeline.unload_lora_weights()
    for name in changed:
        networks[name].save_pretrained(folder / name)
    return {"networks": sorted(changed)}


def _misfit(file: Path, reason: str) -> str:
    return f"Cannot merge {file}: {reason.rstrip('.:')}. Give a LoRA that was made for this model."
