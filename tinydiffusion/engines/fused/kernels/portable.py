"""The operations in plain torch. Every other set of kernels overrides part of this one.

Tensors are channels-last by shape: [batch, height, width, channels] or [..., channels].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BAND_BYTES = 2**23
Size = tuple[int, int]
Norm = nn.GroupNorm | nn.LayerNorm


class Affine(NamedTuple):
    """A GroupNorm of a whole image, as two [batch, channels] tensors."""

    scale: Tensor
    shift: Tensor


class Layer(nn.Module):
    """Linear or convolution layers that share an input, with their neighbours folded in."""

    def __init__(self, kernels: Portable, sources: Sequence[Any], gated: bool) -> None:
        super().__init__()
        self.kernels, self.gated = kernels, gated
        self.sources = tuple(sources)  # a tuple hides them from `to`, which would move spare copies
        first = sources[0]
        self.kernel = self.stride = 1
        self.padding = 0
        self.in_features: int
        self.out_features: int
        if isinstance(first, nn.Linear):
            self.in_features = first.in_features
            self.out_features = sum(source.out_features for source in sources)
        else:
            self.in_features, self.out_features = first.in_channels, first.out_channels
            self.kernel, self.stride = first.kernel_size[0], first.stride[0]
            self.padding = first.padding[0]
        self.pointwise = (self.kernel, self.stride, self.padding) == (1, 1, 0)
        biases = [source.bias for source in sources]
        self.bias: Tensor | None
        self.register_buffer("bias", None if biases[0] is None else torch.cat(biases))
        self.kept: Tensor | None
        self.register_buffer("kept", None)
        self.inspected = False

    @property
    def weight(self) -> Tensor:
        """For a network's own code, which often asks a layer for its type or device."""
        self.inspected = True
        return self.joined() if self.kept is None else self.kept

    def joined(self) -> Tensor:
        """With mapped layers, dropping the result releases its pages."""
        weights = [source.weight for source in self.sources]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return weight.flatten(1) if self.pointwise else weight

    def keep_weights(self) -> None:
        """Lays them out for good. Until then every call fetches them again."""
        layout = torch.contiguous_format if self.pointwise else torch.channels_last
        self.kept, self.sources = self.joined().contiguous(memory_format=layout), ()

    def forward(
        self,
        x: Tensor,
        norm: Norm | Affine | None = None,
        silu: bool = False,
        size: Size | None = None,
        add: Tensor | None = None,
        residual: Tensor | None = None,
        overwrite: bool = False,
    ) -> Tensor:
        """In order: `norm`, `silu`, upsampling to `size`, the layers, the gate, `add`, `residual`.

        `add` is [batch, filters]. With `overwrite`, the output may take the residual's place.
        """
        weight = self.joined() if self.kept is None else self.kept
        if isinstance(norm, nn.LayerNorm):
            x, norm = norm(x), None
        elif isinstance(norm, Affine):
            x, norm = _apply(norm, x, silu), None
        large = x.nbytes > BAND_BYTES and (self.kernel, self.stride, self.padding) == (3, 1, 1)
        if self.kernels.banded and large:
            y = self._in_bands(x, weight, norm, silu, size, residual, overwrite)
            return y if add is None else y.add_(add[:, None, None])
        if norm:
            x = self.kernels.group_norm(x, norm, silu)
        if size:
            x = to_pixels(F.interpolate(to_planes(x), size))
        if self.pointwise:
            y = F.linear(x, weight, self.bias)
        else:
            y = to_pixels(F.conv2d(to_planes(x), weight, self.bias, self.stride, self.padding))
        if self.gated:
            y = self.kernels.geglu(y)
        if add is not None:
            y += add[:, None, None]
        return y if residual is None else y.add_(residual)

    def _in_bands(
        self,
        x: Tensor,
        weight: Tensor,
        norm: nn.GroupNorm | None,
        silu: bool,
        size: Size | None,
        residual: Tensor | None,
        overwrite: bool,
    ) -> Tensor:
        """The statistics are of the whole image and each band has its halo, so this is exact."""
        batch, _, _, channels = x.shape
        height, width = size or x.shape[1:3]
        rows, columns = _nearest(x.shape[1], height), _nearest(x.shape[2], width)
        step = max(1, BAND_BYTES // (batch * width * channels * x.element_size()))
        affine = norm and self.kernels.affine(x, norm)
        if residual is None:
            y = x.new_zeros(batch, height, width, len(weight))
        else:
            y = residual if overwrite else residual.clone()
        for top in range(0, height, step):
            bottom = min(top + step, height)
            band = x[:, rows[max(top - 1, 0) : bottom + 1]]
            if affine:
                band = _apply(affine, band, silu)
            band = band[:, :, columns] if size else band
            band = F.pad(band, (0, 0, 1, 1, int(top == 0), int(bottom == height)))
            y[:, top:bottom] += to_pixels(F.conv2d(to_planes(band), weight, self.bias))
        return y


class Portable:
    name = "portable"
    flop = 0.0  # of the matmuls so far, where the kernels count them

    def __init__(self, banded: bool = False) -> None:
        self.banded = banded  # large convolutions work a band of rows at a time

    def layer(self, *sources: Any, gated: bool = False) -> Layer:
        return Layer(self, sources, gated)

    def affine(self, x: Tensor, norm: nn.GroupNorm) -> Affine:
        return _scale_and_shift(norm, *_moments(x, max(1, BAND_BYTES // x[:, 0].nbytes)))

    def group_norm(self, x: Tensor, norm: nn.GroupNorm, silu: bool) -> Tensor:
        y = to_pixels(norm(to_planes(x)))
        return F.silu(y, inplace=True) if silu else y

    def geglu(self, x: Tensor) -> Tensor:
        values, gates = x.chunk(2, dim=-1)
        return F.gelu(gates).mul_(values)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        """Each is [batch, tokens, channels]. Scores are float32 in every precision."""
        split = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (query, key, value))
        return F.scaled_dot_product_attention(*split).transpose(1, 2).flatten(2)


def to_pixels(planes: Tensor) -> Tensor:
    """From torch's order of axes. It copies nothing if the memory is channels-last already."""
    return planes.permute(0, 2, 3, 1).contiguous()


def to_planes(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)


def evenly_spaced(tokens: Tensor) -> Tensor:
    """With one distance between all tokens. A slice of a wider tensor's channels has that."""
    even = tokens.stride(2) == 1 and tokens.stride(0) == tokens.shape[1] * tokens.stride(1)
    return tokens if even else tokens.clone(memory_format=torch.contiguous_format)


def _apply(affine: Affine, x: Tensor, silu: bool) -> Tensor:
    y = torch.addcmul(affine.shift[:, None, None], x, affine.scale[:, None, None])
    return (F.silu(y, inplace=True) if silu else y).to(x.dtype)


def _scale_and_shift(
    norm: nn.GroupNorm, means: Tensor, deviations: Tensor, counts: Tensor
) -> Affine:
    """From the moments of runs of pixels.

    `means` and the summed squared `deviations` are [batch, runs, channels]; `counts` is [runs].
    """
    means, deviations = (t.unflatten(2, (norm.num_groups, -1)) for t in (means, deviations))
    weights = counts[:, None, None]
    total = counts.sum() * means.shape[3]
    mean = (means * weights).sum((1, 3), keepdim=True) / total
    variance = (deviations + weights * (means - mean) ** 2).sum((1, 3), keepdim=True) / total
    gain, offset = (p.view(norm.num_groups, -1) for p in (norm.weight, norm.bias))
    scale = (variance + norm.eps).rsqrt() * gain
    return Affine(scale.flatten(1), (offset - mean * scale).flatten(1))


def _moments(x: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    means, deviations, counts = [], [], []
    for band in x.split(rows, dim=1):
        pixels = band.flatten(1, 2).float()
        means.append(pixels.mean(1, keepdim=True))
        deviations.append((pixels - means[-1]).square_().sum(1, keepdim=True))
        counts.append(float(pixels.shape[1]))
    return torch.cat(means, 1), torch.cat(deviations, 1), torch.tensor(counts)


def _nearest(length: int, upsampled: int) -> Tensor:
    positions = torch.arange(length, dtype=torch.float32)[None, None]
    return F.interpolate(positions, upsampled).flatten().long()
