"""A cached fp32 run of the stock pipeline: its pictures, and one input and output of each stage."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tinydiffusion.cache import Cache, versions
from tinydiffusion.measure.machine import hardware
from tinydiffusion.models.parts import seeded_inputs, timed_stages
from tinydiffusion.models.sd import StableDiffusion

TENSORS = "tensors.safetensors"
_WORK = ("scheduler", "height", "width", "steps", "guidance", "batch_size", "seed", "part")


def reference(model: StableDiffusion, device: str, cache: Cache) -> Path:
    """A file with `images` and, for each stage, `<stage>.<port>`. It is of the first prompt."""
    cell = model.cell
    key = {
        "checkpoint": model.fingerprint,
        "prompts": [cell.prompt(0), cell.negative_prompt],
        "hardware": hardware(device),
        **{name: getattr(cell, name) for name in _WORK},
        **versions("torch", "diffusers", "transformers"),
    }
    stock = model.at(precision="fp32", accelerated=False)
    record = partial(_record if cell.part == "pipeline" else _record_part, stock, device)
    return cache.get("references", "stock", key, record).path / TENSORS


def _record_part(model: StableDiffusion, device: str, folder: Path) -> None:
    from safetensors.torch import save_file

    tensors = {}
    for name, stage in timed_stages(model).items():
        inputs = seeded_inputs(stage, model.cell.seed)
        output = stage.load().to(device)(*(tensor.to(device) for tensor in inputs))
        for port, tensor in zip((*stage.inputs, stage.output), (*inputs, output), strict=True):
            tensors[f"{name}.{port.name}"] = port.zeros().copy_(tensor)
    save_file(tensors, folder / TENSORS)


def _record(model: StableDiffusion, device: str, folder: Path) -> None:
    import numpy as np
    import torch
    from safetensors.torch import save_file

    from tinydiffusion.models.loop import Untimed
    from tinydiffusion.models.stock import around, clocked, stock_pipeline

    pipeline = stock_pipeline(model, device)
    calls: dict[str, list[list[torch.Tensor]]] = {name: [] for name in model.stages}

    def keep(stage: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        text = [kwargs["encoder_hidden_states"]] if stage == "unet" else []
        if stage != "unet" or len(calls[stage]) <= model.cell.steps // 2:
            calls[stage].append([t.cpu() for t in (*args, *text, output[0])])
        return output

    with ExitStack() as hooks:
        hooks.enter_context(around(pipeline.text_encoder, "forward", partial(keep, "clip")))
        hooks.enter_context(around(pipeline.unet, "forward", partial(keep, "unet")))
        hooks.enter_context(around(pipeline.vae, "decode", partial(keep, "vae")))
        images = clocked(pipeline, model, device).generate(model.cell.prompt(0), Untimed()).images

    # The stock pipeline encodes the prompt, then the negative prompt; a stage takes both at once.
    calls["clip"] = [[torch.cat(pair) for pair in zip(*reversed(calls["clip"]), strict=True)]]
    tensors = {"images": torch.from_numpy(np.stack([np.asarray(i) for i in images]))}
    for name, stage in model.stages.items():
        for port, tensor in zip((*stage.inputs, stage.output), calls[name][-1], strict=True):
            tensors[f"{name}.{port.name}"] = port.zeros().copy_(tensor)
    save_file(tensors, folder / TENSORS)
