"""A cached fp32 run of the stock pipeline: its pictures, and one input and output of each stage."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from tinydiffusion.host.cache import Cache, versions
from tinydiffusion.host.machine import hardware
from tinydiffusion.models.model import Model
from tinydiffusion.pipeline.calibration import work_key
from tinydiffusion.pipeline.parts import seeded_inputs, timed_stages

TENSORS = "tensors.safetensors"


def reference(model: Model, device: str, cache: Cache) -> Path:
    """A file as `record_stock` lays it out. It is of the first prompt, with nothing lossy."""
    cell = model.cell
    key = {
        "checkpoint": model.fingerprint,
        "work": [cell.prompt(0), cell.steps, cell.seed, cell.part],
        "hardware": hardware(device),
        **work_key(model),
        **versions("torch", "diffusers", "transformers"),
    }
    stock = model.at(precision="fp32", accelerated=False, deep_cache=1, guidance_until=1.0)
    record = partial(_record if cell.part == "pipeline" else _record_part, stock, device)
    return cache.get("references", "stock", key, record).path / TENSORS


def _record_part(model: Model, device: str, folder: Path) -> None:
    from safetensors.torch import save_file

    tensors: dict[str, Any] = {}
    for name, stage in timed_stages(model).items():
        inputs = seeded_inputs(stage, model.cell.seed)
        output = stage.load().to(device)(*(tensor.to(device) for tensor in inputs))
        tensors |= {f"{name}.{p.name}": t for p, t in zip(stage.inputs, inputs, strict=True)}
        tensors[f"{name}.output"] = stage.output.zeros().copy_(output)
    save_file(tensors, folder / TENSORS)


def _record(model: Model, device: str, folder: Path) -> None:
    from safetensors.torch import save_file

    from tinydiffusion.pipeline.recording import record_stock

    save_file(record_stock(model, device), folder / TENSORS)
