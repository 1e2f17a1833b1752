"""Attention in the form that Apple recommends for the Neural Engine, known as split einsum.

Tensors are [batch, channels, 1, tokens], projections are 1x1 convolutions, and each head is a pair
of einsums that need no reshape. See Apple's "Deploying Transformers on the Apple Neural Engine".
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor


def use_split_einsum(module: torch.nn.Module) -> int:
    """Sets it in the plain attention layers of a UNet or a ControlNet, and counts them."""
    layers: list[Any] = [layer for layer in module.modules() if _is_plain(layer)]
    for layer in layers:
        layer.set_processor(SplitEinsum())
    return len(layers)


class SplitEinsum:
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
    ) -> Tensor:
        if attention_mask is not None or hidden_states.ndim != 3:
            stock = AttnProcessor2_0()
            return stock(attn, hidden_states, encoder_hidden_states, attention_mask, temb)
        x = _channels_first(hidden_states)
        context = x if encoder_hidden_states is None else _channels_first(encoder_hidden_states)
        queries = (_project(attn.to_q, x) * attn.scale).chunk(attn.heads, dim=1)
        keys = _project(attn.to_k, context).transpose(1, 3).chunk(attn.heads, dim=3)
        values = _project(attn.to_v, context).chunk(attn.heads, dim=1)
        heads = []
        for query, key, value in zip(queries, keys, values, strict=True):
            weights = torch.einsum("bchq,bkhc->bkhq", query, key).softmax(dim=1)
            heads.append(torch.einsum("bkhq,bchk->bchq", weights, value))
        return _project(attn.to_out[0], torch.cat(heads, dim=1)).squeeze(2).transpose(1, 2)


def _is_plain(layer: Any) -> bool:
    if not isinstance(layer, Attention) or type(layer.processor) is not AttnProcessor2_0:
        return False
    norms = (layer.group_norm, layer.spatial_norm, layer.norm_cross, layer.norm_q, layer.norm_k)
    return not any(norms) and not layer.residual_connection and layer.rescale_output_factor == 1


def _channels_first(tokens: Tensor) -> Tensor:
    return tokens.transpose(1, 2).unsqueeze(2)


def _project(linear: Any, x: Tensor) -> Tensor:
    return F.conv2d(x, linear.weight[:, :, None, None], linear.bias)
