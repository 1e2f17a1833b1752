"""The attention implementations that the torch engines can choose between."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tinydiffusion.cell import Cell
from tinydiffusion.engines.base import require
from tinydiffusion.errors import Unsupported
from tinydiffusion.models.families import expected_family

if TYPE_CHECKING:
    import torch

CHOICES = ("sdpa", "plain", "sliced", "xformers", "triton")
_ON_A_GPU = ("xformers", "triton")


_JOINT = "The joint attention of SD3 and FLUX has only engine.attention=sdpa."


def probe_attention(cell: Cell) -> None:
    if cell.options["attention"] != "sdpa" and expected_family(cell).denoiser != "unet":
        raise Unsupported(_JOINT)
    if (choice := cell.options["attention"]) in _ON_A_GPU:
        if cell.provider not in ("cuda", "rocm"):
            raise Unsupported(f"{choice} runs only on cuda and rocm. Use engine.attention=sdpa.")
        require(choice, f"Run pip install {choice}, or use engine.attention=sdpa.")


def use_attention(module: torch.nn.Module, choice: str) -> None:
    """Sets it in a denoiser, a ControlNet or a VAE. The text encoder keeps transformers' own."""
    from diffusers.models import attention_processor as processors

    layers: list[Any] = [layer for layer in module.modules() if hasattr(layer, "processor")]
    if not all(isinstance(layer.processor, processors.AttnProcessor2_0) for layer in layers):
        if choice != "sdpa":
            raise Unsupported(_JOINT)
        return
    if choice == "triton":  # a VAE's one wide head stays with SDPA
        from tinydiffusion.engines.fused.kernels.triton_attention import TritonProcessor

        for layer in filter(TritonProcessor.serves, layers):
            layer.set_processor(TritonProcessor())
        return
    make = {
        "sdpa": processors.AttnProcessor2_0,
        "plain": processors.AttnProcessor,
        "sliced": lambda: processors.SlicedAttnProcessor(1),  # one head's scores at a time
        "xformers": processors.XFormersAttnProcessor,
    }[choice]
    for layer in layers:
        layer.set_processor(make())


def cast_attention(module: torch.nn.Module, precision: str) -> None:
    """Runs attention between its projections in fp32 or bf16, which have the range for scores."""
    import torch
    from diffusers.models.attention_processor import Attention

    wide = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    layers: list[Any] = [layer for layer in module.modules() if isinstance(layer, Attention)]
    for layer in layers:
        for projection in (layer.to_q, layer.to_k, layer.to_v):
            projection.register_forward_hook(lambda _, inputs, output: output.to(wide))
        layer.to_out[0].register_forward_pre_hook(lambda _, inputs: inputs[0].half())
