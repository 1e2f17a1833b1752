"""Replaces a network's blocks with ours. One of any other design keeps its own code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tinydiffusion.engines.fused.blocks import (
    Convolution,
    PixelAttention,
    Resnet,
    Transformer,
    Upsample,
)
from tinydiffusion.engines.fused.kernels.portable import Portable

_ENDING = ("conv_norm_out", "conv_act", "conv_out")


def fuse(module: Any, kernels: Portable, attention: bool = True, decoding: bool = False) -> None:
    """In place. Without `attention`, only the blocks that are made of convolutions."""
    decoding |= isinstance(module, Decoder)  # it has no skip connections to keep
    norm, activation, last = (getattr(module, n, None) for n in _ENDING)
    if _is_group_norm(norm) and type(activation) is nn.SiLU and _is_plain_convolution(last):
        module.conv_out = Convolution(kernels, module.conv_out, norm)
        module.conv_norm_out = module.conv_act = nn.Identity()
    if attention and hasattr(module, "processor") and type(kernels) is not Portable:
        module.forward = partial(_with_our_attention, kernels, module.forward)
    new: nn.Module | None
    for name, child in list(module.named_children()):
        # CLIP's patch embedding and torch's own attention read their layers' weights themselves.
        if isinstance(child, Convolution | nn.MultiheadAttention):
            continue
        if hasattr(child, "patch_embedding"):
            continue
        if _is_plain_resnet(child):
            new = Resnet(kernels, child, decoding)
        elif _is_plain_upsample(child):
            new = Upsample(kernels, child.conv, decoding)
        else:
            new = _with_attention(child, kernels, decoding) if attention else None
        if new is None:
            fuse(child, kernels, attention, decoding)
        else:
            setattr(module, name, new)


class _OurAttention(TorchFunctionMode):
    """Gives the kernels every plain call of torch's SDPA, in this thread alone."""

    def __init__(self, kernels: Portable) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self._attend if func is F.scaled_dot_product_attention else func
        return run(*args, **kwargs or {})

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, *more: Any, **named: Any) -> Any:
        special = any(isinstance(one, Tensor) or one for one in (*more, *named.values()))
        alike = key.shape == value.shape and key.shape[:2] == query.shape[:2]
        if special or query.ndim != 4 or not alike:
            return F.scaled_dot_product_attention(query, key, value, *more, **named)
        heads = query.shape[1]
        query, key, value = (part.transpose(1, 2).flatten(2) for part in (query, key, value))
        mixed = self.kernels.attention(query, key, value, heads)
        return mixed.unflatten(2, (heads, -1)).transpose(1, 2)


def _with_our_attention(
    kernels: Portable, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with _OurAttention(kernels):
        return forward(*args, **kwargs)


def _with_attention(block: Any, kernels: Portable, decoding: bool) -> nn.Module | None:
    if type(block) is Transformer2DModel and _is_plain_transformer(block):
        return Transformer(kernels, block)
    if _is_pixel_attention(block):
        return PixelAttention(kernels, block, decoding)
    if _is_plain_convolution(block):
        return Convolution(kernels, block)
    return kernels.layer(block) if _is_plain_linear(block) else None


def _is_plain_linear(layer: Any) -> bool:
    return isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward


def _is_plain_convolution(layer: Any) -> bool:
    return (
        isinstance(layer, nn.Conv2d)
        and type(layer).forward is nn.Conv2d.forward
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(layer.padding, str)
        and all(pair[0] == pair[1] for pair in (layer.kernel_size, layer.stride, layer.padding))
    )


def _is_group_norm(norm: Any) -> bool:
    return type(norm) is nn.GroupNorm and norm.affine


def _has_plain_layers(block: nn.Module) -> bool:
    """None is wrapped, as by a LoRA that was not merged, or pads in another way."""
    for layer in block.modules():
        if hasattr(layer, "base_layer"):
            return False
        if isinstance(layer, nn.Conv2d | nn.Linear) and not (
            _is_plain_convolution(layer) or _is_plain_linear(layer)
        ):
            return False
    return True


def _is_plain_resnet(block: Any) -> bool:
    return (
        type(block) is ResnetBlock2D
        and isinstance(block.nonlinearity, nn.SiLU)
        and block.output_scale_factor == 1
        # A decoder's blocks say "group", and have no time embedding.
        and (block.time_embedding_norm == "default" or block.time_emb_proj is None)
        and not (block.up or block.down or block.skip_time_act)
        and _has_plain_layers(block)
    )


def _is_plain_upsample(block: Any) -> bool:
    return (
        type(block) is Upsample2D
        and block.use_conv
        and block.interpolate
        and block.norm is None
        and _is_plain_convolution(getattr(block, "conv", None))
    )


def _is_plain_transformer(block: Any) -> bool:
    return (
        block.is_input_continuous
        and _has_plain_layers(block)
        and all(
            layer.norm_type == "layer_norm"
            and isinstance(layer.ff.net[0], GEGLU)
            and not (layer.only_cross_attention or layer.double_self_attention or layer.pos_embed)
            and not hasattr(layer, "fuser")
            and _is_plain_attention(layer.attn1)
            and _is_plain_attention(layer.attn2)
            for layer in block.transformer_blocks
        )
    )


def _is_plain_attention(block: Any) -> bool:
    return (
        type(block) is Attention
        and type(block.processor) is AttnProcessor2_0
        and not (block.norm_cross or block.norm_q or block.spatial_norm)
        and block.rescale_output_factor == 1
    )


def _is_pixel_attention(block: Any) -> bool:
    return (
        _is_plain_attention(block)
        and _is_group_norm(block.group_norm)
        and block.residual_connection
        and not block.is_cross_attention
        and _has_plain_layers(block)
    )
