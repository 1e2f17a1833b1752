"""diffusers' blocks, rewritten on a set of kernels. A block of any other design stays as it is."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from tinydiffusion.engines.fused.kernels.portable import Portable, Product, to_pixels, to_planes


class Convolution(nn.Module):
    def __init__(self, kernels: Portable, stock: nn.Conv2d, norm: Any = None) -> None:
        super().__init__()
        self.product, self.norm = kernels.product(stock), norm

    def forward(self, x: Tensor) -> Tensor:
        return to_planes(self.product(to_pixels(x), self.norm, silu=True))


class Upsample(Convolution):
    def forward(self, x: Tensor, output_size: Any = None) -> Tensor:
        size = tuple(output_size or (2 * side for side in x.shape[2:]))
        return to_planes(self.product(to_pixels(x), size=size))


class Resnet(nn.Module):
    def __init__(self, kernels: Portable, stock: Any, owns_input: bool) -> None:
        super().__init__()
        self.norm1, self.conv1 = stock.norm1, kernels.product(stock.conv1)
        self.norm2, self.conv2 = stock.norm2, kernels.product(stock.conv2)
        self.time = stock.time_emb_proj and kernels.product(stock.time_emb_proj)
        self.shortcut = stock.conv_shortcut and kernels.product(stock.conv_shortcut)
        self.overwrite = owns_input or self.shortcut is not None
        self.twins = False

    def forward(self, x: Tensor, temb: Any = None) -> Tensor:
        x = to_pixels(x[: len(x) // 2] if self.twins else x)
        time = self.time and self.time(F.silu(temb[: len(x)]))
        hidden = self.conv1(x, self.norm1, silu=True, add=time)
        x = self.shortcut(x) if self.shortcut else x
        x = self.conv2(hidden, self.norm2, silu=True, residual=x, overwrite=self.overwrite)
        return to_planes(torch.cat([x, x]) if self.twins else x)


class SelfAttention(nn.Module):
    def __init__(self, kernels: Portable, stock: Any) -> None:
        super().__init__()
        self.kernels, self.heads = kernels, stock.heads
        self.qkv = kernels.product(*map(_linear, (stock.to_q, stock.to_k, stock.to_v)))
        self.out = kernels.product(_linear(stock.to_out[0]))

    def attend(self, qkv: Tensor, residual: Tensor) -> Tensor:
        query, key, value = qkv.chunk(3, dim=-1)
        mixed = self.kernels.attention(query, key, value, self.heads)
        return self.out(mixed, residual=residual, overwrite=True)


class PixelAttention(SelfAttention):
    """A decoder's attention, which has its own normalisation and residual."""

    def __init__(self, kernels: Portable, stock: Any) -> None:
        super().__init__(kernels, stock)
        self.norm = stock.group_norm

    def forward(self, x: Tensor, temb: Any = None) -> Tensor:
        x = to_pixels(x)
        qkv = self.qkv(x, self.norm).flatten(1, 2)
        return to_planes(self.attend(qkv, x.flatten(1, 2)).view(x.shape))


class LoneAttention(nn.Module):
    """An attention block outside a transformer that we know."""

    def __init__(self, kernels: Portable, stock: Any) -> None:
        super().__init__()
        self.kernels, self.heads = kernels, stock.heads
        self.q, self.out = (kernels.product(_linear(m)) for m in (stock.to_q, stock.to_out[0]))
        self.kv = kernels.product(_linear(stock.to_k), _linear(stock.to_v))

    def forward(self, x: Tensor, encoder_hidden_states: Any = None, **unused: Any) -> Tensor:
        source = x if encoder_hidden_states is None else encoder_hidden_states
        key, value = self.kv(source).chunk(2, dim=-1)
        return self.out(self.kernels.attention(self.q(x), key, value, self.heads))


class CrossAttention(LoneAttention):
    def __init__(self, kernels: Portable, stock: Any) -> None:
        super().__init__(kernels, stock)
        self.remembered: dict[torch.Size, Tensor] = {}  # by the shape of the text

    def remember(self, text: Tensor) -> None:
        """Keys and values are the same at every step. Their address stays, for CUDA graphs."""
        kv = self.kv(text)
        self.remembered.setdefault(text.shape, kv).copy_(kv)

    def attend(self, x: Tensor, residual: Tensor, text: Tensor) -> Tensor:
        key, value = self.remembered[text.shape].chunk(2, dim=-1)
        query = self.q(x)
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
        self.widen = kernels.product(stock.ff.net[0].proj, gated=True)
        self.narrow = kernels.product(stock.ff.net[2])

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        x = self.own.attend(self.own.qkv(self.norm1(x)), x)
        x = self.cross.attend(self.norm2(x), x, text)
        return self.narrow(self.widen(self.norm3(x)), residual=x, overwrite=True)


class Transformer(nn.Module):
    def __init__(self, kernels: Portable, stock: Any) -> None:
        super().__init__()
        self.norm, self.enter = stock.norm, kernels.product(stock.proj_in)
        self.layers = nn.ModuleList(TransformerLayer(kernels, b) for b in stock.transformer_blocks)
        self.leave = kernels.product(stock.proj_out)
        self.twins = False

    def forward(self, x: Tensor, encoder_hidden_states: Tensor, **unused: Any) -> tuple[Tensor]:
        x = to_pixels(x)
        tokens = self.enter(x[: len(x) // 2] if self.twins else x, self.norm).flatten(1, 2)
        for layer in self.layers:
            tokens = layer(tokens, encoder_hidden_states)
        pixels = tokens.unflatten(1, x.shape[1:3])
        return (to_planes(self.leave(pixels, residual=x)),)


def fuse(module: Any, kernels: Portable, attention: bool = True, decoding: bool = False) -> None:
    """Replaces the blocks in place. Without `attention`, only those made of convolutions."""
    decoding |= isinstance(module, Decoder)  # it has no skip connections to keep
    ending = (getattr(module, name, None) for name in ("conv_norm_out", "conv_act", "conv_out"))
    if tuple(map(type, ending)) == (nn.GroupNorm, nn.SiLU, nn.Conv2d):
        module.conv_out = Convolution(kernels, module.conv_out, module.conv_norm_out)
        module.conv_norm_out = module.conv_act = nn.Identity()
    new: nn.Module | None
    for name, child in list(module.named_children()):
        # CLIP's patch embedding reads its layer's weight itself.
        if isinstance(child, Convolution) or hasattr(child, "patch_embedding"):
            continue
        if _is_plain_resnet(child):
            new = Resnet(kernels, child, decoding)
        elif _is_plain_upsample(child):
            new = Upsample(kernels, child.conv)
        else:
            new = _with_attention(child, kernels, decoding) if attention else None
        if new is None:
            fuse(child, kernels, attention, decoding)
        else:
            setattr(module, name, new)


def before_the_text(module: nn.Module) -> list[Resnet | Transformer]:
    """The blocks in which the two guidance halves are the same, so that one serves for both."""
    network: Any = next((m for m in module.modules() if hasattr(m, "time_embedding")), None)
    if network is None or network.class_embedding or hasattr(network, "add_embedding"):
        return []  # their time embeddings differ already
    first = network.down_blocks[0]
    blocks = (first.resnets[0], *getattr(first, "attentions", [])[:1])
    return [block for block in blocks if isinstance(block, Resnet | Transformer)]


def products(module: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in module.named_modules() if isinstance(m, Product)}


def _with_attention(block: Any, kernels: Portable, decoding: bool) -> nn.Module | None:
    if isinstance(block, Transformer2DModel) and _is_plain_transformer(block):
        return Transformer(kernels, block)
    if isinstance(block, Attention) and not isinstance(block.processor, AttnProcessor2_0):
        return None
    if isinstance(block, Attention) and decoding and _is_plain_attention(block):
        return PixelAttention(kernels, block)
    if isinstance(block, Attention) and not (block.group_norm or block.norm_cross or block.norm_q):
        return LoneAttention(kernels, block)
    if isinstance(block, nn.Conv2d) and block.groups == 1 and block.dilation == (1, 1):
        return Convolution(kernels, block)
    return kernels.product(block) if isinstance(block, nn.Linear) else None


def _is_plain_resnet(block: Any) -> bool:
    return (
        isinstance(block, ResnetBlock2D)
        and isinstance(block.nonlinearity, nn.SiLU)
        and (block.time_embedding_norm, block.output_scale_factor) == ("default", 1)
        and not (block.up or block.down or block.skip_time_act)
    )


def _is_plain_upsample(block: Any) -> bool:
    return (
        isinstance(block, Upsample2D)
        and block.use_conv
        and block.interpolate
        and block.norm is None
    )


def _is_plain_transformer(block: Any) -> bool:
    return block.is_input_continuous and all(
        layer.norm_type == "layer_norm"
        and isinstance(layer.ff.net[0], GEGLU)
        and layer.attn2 is not None
        and not (layer.only_cross_attention or hasattr(layer, "fuser"))
        for layer in block.transformer_blocks
    )


def _is_plain_attention(block: Any) -> bool:
    return block.group_norm and block.residual_connection and block.rescale_output_factor == 1


def _linear(layer: Any) -> Any:
    """Drops the casts around attention that overflows: every kernel keeps its scores in fp32."""
    return next(module for module in layer.modules() if isinstance(module, nn.Linear))
