"""The attention implementations that the torch engines can choose between."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tinydiffusion.cell import Cell
from tinydiffusion.engines.base import require
from tinydiffusion.errors import Unsupported

if TYPE_CHECKING:
    import torch

CHOICES = ("sdpa", "plain", "sliced", "xformers")


def probe_attention(cell: Cell) -> None:
    if cell.options["attention"] == "xformers":
        require("xformers", "Run pip install xformers, or use engine.attention=sdpa.")
        if cell.provider not in ("cuda", "rocm"):
            raise Unsupported("xformers runs only on cuda and rocm. Use engine.attention=sdpa.")


def use_attention(module: torch.nn.Module, choice: str) -> None:
    """Sets it in the denoiser and the VAE. The text encoder keeps transformers' own."""
    from diffusers.models import attention_processor as processors

    make = {
        "sdpa": processors.AttnProcessor2_0,
        "plain": processors.AttnProcessor,
        "sliced": lambda: processors.SlicedAttnProcessor(1),  # one head's scores at a time
        "xformers": processors.XFormersAttnProcessor,
    }[choice]
    for layer in module.modules():
        if isinstance(layer, processors.Attention):
            layer.set_processor(make())
