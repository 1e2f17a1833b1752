"""Loads the networks, strictly."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers.models.attention_processor import Attention
from safetensors import SafetensorError
from safetensors.torch import load_file

from tinydiffusion.errors import CellFailed, first_line
from tinydiffusion.models.architectures import construct
from tinydiffusion.models.weights.checkpoint import weight_files
from tinydiffusion.models.weights.mapped import attach, plain_name

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def load(component: dict[str, Any], folder: Path, precision: str, mapped: bool = False) -> Any:
    """Both libraries fill missing weights with noise and carry on. Here that is an error."""
    try:
        if mapped or not hasattr(diffusers, component["class"]):
            with init_empty_weights():
                module = construct(component)
            missing = (attach if mapped else _fill)(module, weight_files(folder), DTYPES[precision])
        else:
            module, report = getattr(diffusers, component["class"]).from_pretrained(
                folder,
                torch_dtype=DTYPES[precision],
                use_safetensors=True,
                variant="fp16" if ".fp16" in weight_files(folder)[0].name else None,
                output_loading_info=True,
            )
            missing = list(report["missing_keys"])
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise CellFailed(
            f"Cannot load {folder}: {first_line(error)} Download or save it again."
        ) from error
    if missing:
        raise CellFailed(f"{folder} lacks {len(missing)} weights, such as {missing[0]}.")
    return module.eval().requires_grad_(False)


def _fill(module: Any, files: list[Path], dtype: torch.dtype) -> list[str]:
    """Matches names whichever version of transformers wrote them."""
    stored = {plain_name(k): t.to(dtype) for file in files for k, t in load_file(file).items()}
    names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    found = {name: stored[plain_name(name)] for name in names if plain_name(name) in stored}
    module.load_state_dict(found, strict=False, assign=True)
    return [name for name in names if name not in found]


class Cast(torch.nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype)


def keep_attention_in_fp32(network: torch.nn.Module) -> None:
    """Honours `upcast_attention`, which diffusers' default attention processor ignores."""
    layers: list[Any] = [module for module in network.modules() if isinstance(module, Attention)]
    for layer in layers:
        dtype = layer.to_out[0].bias.dtype
        for name in ("to_q", "to_k", "to_v"):
            setattr(layer, name, torch.nn.Sequential(getattr(layer, name), Cast(torch.float32)))
        layer.to_out[0] = torch.nn.Sequential(Cast(dtype), layer.to_out[0])
