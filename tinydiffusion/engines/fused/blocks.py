"""diffusers' blocks, rewritten on a set of kernels. `fusing` puts them in place."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tinydiffusion.engines.fused.kernels.portable import (
    BAND_BYTES,
    Affine,
    Layer,
    Portable,
    to_pixels,
    to_planes,
)
from tinydiffusion.errors import Unsupported
from tinydiffusion.host.allocator import discard_pages


class Convolution(nn.Module):
    def __init__(self, kernels: Portable, stock: nn.Conv2d, norm: Any = None) -> None:
        super().__init__()
        self.layer, self.norm = kernels.layer(stock), norm

    def forward(self, x: Tensor) -> Tensor:
        return to_planes(self.layer(to_pixels(x), self.norm, silu=True))


class Upsample(nn.Module):
    def __init__(self, kernels: Portable, stock: nn.Conv2d, owns_input: bool) -> None:
        super().__init__()
        self.layer, self.owns_input = kernels.layer(stock), owns_input

    def forward(self, x: Tensor, output_size: Any = None) -> Tensor:
        size = tuple(output_size or (2 * side for side in x.shape[2:]))
        y = self.layer(to_pixels(x), size=size)
        if self.owns_input:
            _release(x)
        return to_planes(y)


class Resnet(nn.Module):
    def __init__(self, kernels: Portable, stock: Any, owns_input: bool) -> None:
        super().__init__()
        self.norm1, self.conv1 = stock.norm1, kernels.layer(stock.conv1)
        self.norm2, self.conv2 = stock.norm2, kernels.layer(stock.conv2)
        self.time = stock.time_emb_proj and kernels.layer(stock.time_emb_proj)
        self.shortcut = stock.conv_shortcut and kernels.layer(stock.conv_shortcut)
        self.kernels, self.owns_input = kernels, owns_input
        self.twins = False

    def forward(self, x: Tensor, temb: Any = None) -> Tensor:
        x = to_pixels(x[: len(x) // 2] if self.twins else x)
        time = self.time and self.time(F.silu(temb[: len(x)]))
        spent = self.owns_input and self.shortcut is not None
        if spent and self.kernels.banded and time is None and x.nbytes > 8 * BAND_BYTES:
            hidden, residual = self._consume(x, self.shortcut)
        else:
            hidden = self.conv1(x, self.norm1, silu=True, add=time)
            residual = self.shortcut(x) if self.shortcut else x
        if spent:
            _release(x)
        overwrite = self.owns_input or self.shortcut is not None
        x = self.conv2(hidden, self.norm2, silu=True, residual=residual, overwrite=overwrite)
        return to_planes(torch.cat([x, x]) if self.twins else x)

    def _consume(self, x: Tensor, shortcut: Layer) -> tuple[Tensor, Tensor]:
        """The first convolution and the shortcut, which grow as the input's pages are given back.

        Whole, the three would be a decoder's peak. Each band has its halo, so this is exact.
        """
        scale, shift = self.kernels.affine(x, self.norm1)
        hidden, residual = (x.new_empty(*x.shape[:3], shortcut.out_features) for _ in range(2))
        step = max(1, 2 * BAND_BYTES // x[0, 0].nbytes)
        for i, image in enumerate(x.split(1)):
            affine = Affine(scale[i : i + 1], shift[i : i + 1])
            for top in range(0, x.shape[1], step):
                start, bottom = max(top - 1, 0), top + step
                band = self.conv1(image[:, start : bottom + 1], affine, silu=True)
                hidden[i, top:bottom] = band[0, top - start : bottom - start]
                residual[i, top:bottom] = shortcut(image[:, top:bottom])[0]
                discard_pages(image.data_ptr(), image[:, : bottom - 1].nbytes)
        return hidden, residual


class SelfAttention(nn.Module):
    def __init__(self, kernels: Portable, stock: Any) -> None:
        super().__init__()
        self.kernels, self.heads = kernels, stock.heads
        self.qkv = kernels.layer(stock.to_q, stock.to_k, stock.to_v)
        self.out = kernels.layer(stock.to_out[0])

    def attend(self, qkv: Tensor, residual: Tensor, overwrite: bool = True) -> Tensor:
        query, key, value = qkv.chunk(3, dim=-1)
        mixed = self.kernels.attention(query, key, value, self.heads)
        return self.out(mixed, residual=residual, overwrite=overwrite)


class PixelAttention(SelfAttention):
    """Attention over an image's pixels, which has its own normalisation and residual."""

    def __init__(self, kernels: Portable, stock: Any, owns_input: bool) -> None:
        super().__init__(kernels, stock)
        self.norm, self.owns_input = stock.group_norm, owns_input

    def forward(self, x: Tensor, temb: Any = None, **others: Any) -> Tensor:
        _refuse(others)
        x = to_pixels(x)
        qkv = self.qkv(x, self.norm).flatten(1, 2)
        return to_planes(self.attend(qkv, x.flatten(1, 2), self.owns_input).view(x.shape))


class CrossAttention(nn.Module):
    def __init__(self, kernels: Portable, stock: Any) -> None:
        super().__init__()
        self.kernels, self.heads = kernels, stock.heads
        self.q, self.out = kernels.layer(stock.to_q), kernels.layer(stock.to_out[0])
        self.kv = kernels.layer(stock.to_k, stock.to_v)
        self.remembered: dict[torch.Size, Tensor] = {}  # by the shape of the text

    def remember(self, text: Tensor) -> None:
        """Keys and values are the same at every step. Their address stays, for CUDA graphs."""
        kv = self.kv(text)
        self.remembered.setdefault(text.shape, kv).copy_(kv)

    def attend(self, x: Tensor, norm: nn.LayerNorm, text: Tensor) -> Tensor:
        kv = self.remembered[text.shape] if self.remembered else self.kv(text)
        key, value = kv.chunk(2, dim=-1)
        query, residual = self.q(x, norm), x
        if len(query) < len(key):  # twins part here, where each meets its own text
            query, residual = torch.cat([query, query]), torch.cat([residual, residual])
        mixed = self.kernels.attention(query, key, value, self.heads)
        return self.out(mixed, residual=residual, overwrite=True)


class TransformerLayer(nn.Module):
    def __init__(self, kernels: Portable, stock: Any) -> None:
        super().__init__()
        self.norm1, self.norm2, self.norm3 = stock.norm1, stock.norm2, stock.norm3
        self.own = SelfAttention(kernels, stock.attn1)
        self.cross = CrossAttention(kernels, stock.attn2)
        self.widen = kernels.layer(stock.ff.net[0].proj, gated=True)
        self.narrow = kernels.layer(stock.ff.net[2])

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        x = self.own.attend(self.own.qkv(x, self.norm1), x)
        x = self.cross.attend(x, self.norm2, text)
        return self.narrow(self.widen(x, self.norm3), residual=x, overwrite=True)


class Transformer(nn.Module):
    def __init__(self, kernels: Portable, stock: Any) -> None:
        super().__init__()
        self.norm, self.enter = stock.norm, kernels.layer(stock.proj_in)
        self.layers = nn.ModuleList(TransformerLayer(kernels, b) for b in stock.transformer_blocks)
        self.leave = kernels.layer(stock.proj_out)
        self.twins = False

    def forward(
        self, x: Tensor, encoder_hidden_states: Tensor, return_dict: bool = False, **others: Any
    ) -> tuple[Tensor]:
        _refuse(others)
        x = to_pixels(x)
        tokens = self.enter(x[: len(x) // 2] if self.twins else x, self.norm).flatten(1, 2)
        for layer in self.layers:
            tokens = layer(tokens, encoder_hidden_states)
        pixels = tokens.unflatten(1, x.shape[1:3])
        return (to_planes(self.leave(pixels, residual=x)),)


def before_the_text(module: nn.Module) -> list[Resnet | Transformer]:
    """The blocks in which the two guidance halves are the same, so that one serves for both."""
    network: Any = next((m for m in module.modules() if hasattr(m, "time_embedding")), None)
    if network is None or not hasattr(network, "down_blocks"):
        return []
    if getattr(network, "class_embedding", None) or hasattr(network, "add_embedding"):
        return []  # their time embeddings differ already
    first = network.down_blocks[0]
    blocks = (first.resnets[0], *getattr(first, "attentions", [])[:1])
    return [block for block in blocks if isinstance(block, Resnet | Transformer)]


def layers_of(module: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in module.named_modules() if isinstance(m, Layer)}


def _refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if torch.is_tensor(value) or value:
            raise Unsupported(f"The attention blocks of engine=fused take no {name}.")


def _release(x: Tensor) -> None:
    """Frees a decoder's map at once. diffusers holds a block's input until the block has ended."""
    if x.is_cpu:
        x.untyped_storage().resize_(0)
