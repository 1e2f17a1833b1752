"""GroupNorm with SiLU, and GEGLU, on channels-last tensors. torch would first transpose them."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

# A program takes whole runs of channels, whatever the groups are, so its reads are contiguous.
ROWS, COLUMNS = 64, 64  # pixels and channels that it holds at once
MAX_PARTIALS = 4096  # partial sums for each group


@triton.jit
def _tile(
    first: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The offsets and mask of some pixels of this program's image and channels."""
    rows = first + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offsets = (tl.program_id(2).to(tl.int64) * pixels + rows) * CHANNELS + channels
    return offsets, (rows < pixels) & (channels < CHANNELS)


@triton.jit
def sums_kernel(
    x: tl.tensor,
    partial: tl.tensor,
    pixels: tl.tensor,
    TILES: tl.constexpr,
    RUNS: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each channel's sum and sum of squares over a run of pixels."""
    image = tl.program_id(2).to(tl.int64)
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = channels < CHANNELS
    # Measured from the group's first value, a large mean cannot swamp a small variance.
    origin = tl.load(x + image * pixels * CHANNELS + channels // SIZE * SIZE, mask=inside)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        first = (tl.program_id(0) * TILES + tile) * ROWS
        offsets, mask = _tile(first, pixels, CHANNELS, ROWS, COLUMNS)
        values = tl.load(x + offsets, mask=mask).to(tl.float32) - origin.to(tl.float32)[None, :]
        values = tl.where(mask, values, 0.0)
        sums += values
        squares += values * values
    partial += (image * RUNS + tl.program_id(0)) * 2 * CHANNELS + channels
    tl.store(partial, tl.sum(sums, 0), mask=inside)
    tl.store(partial + CHANNELS, tl.sum(squares, 0), mask=inside)


@triton.jit
def moments_kernel(
    x: tl.tensor,
    partial: tl.tensor,
    gain: tl.tensor,
    moments: tl.tensor,
    pixels: tl.tensor,
    eps: tl.tensor,
    RUNS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One group's mean, and the scale of each of its channels."""
    image, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * SIZE
    channels, inside = first + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < SIZE
    partial += (image * RUNS + tl.arange(0, RUNS)[:, None]) * 2 * CHANNELS + channels[None, :]
    mean = tl.sum(tl.load(partial, mask=inside[None, :], other=0.0)) / (pixels * SIZE)
    square = tl.sum(tl.load(partial + CHANNELS, mask=inside[None, :], other=0.0)) / (pixels * SIZE)
    inverse = tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + eps)
    mean += tl.load(x + image * pixels * CHANNELS + first).to(tl.float32)
    moments += image * 2 * CHANNELS + channels
    tl.store(moments, mean + tl.zeros((WIDTH,), tl.float32), mask=inside)
    scale = inverse * tl.load(gain + channels, mask=inside).to(tl.float32)
    tl.store(moments + CHANNELS, scale, mask=inside)


@triton.jit
def normalise_kernel(
    x: tl.tensor,
    moments: tl.tensor,
    offset: tl.tensor,
    y: tl.tensor,
    pixels: tl.tensor,
    SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    offsets, mask = _tile(tl.program_id(0) * ROWS, pixels, CHANNELS, ROWS, COLUMNS)
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = channels < CHANNELS
    moments += tl.program_id(2) * 2 * CHANNELS + channels
    values = tl.load(x + offsets, mask=mask).to(tl.float32) - tl.load(moments, mask=inside)
    values *= tl.load(moments + CHANNELS, mask=inside)
    values += tl.load(offset + channels, mask=inside).to(tl.float32)
    if SILU:
        values *= tl.sigmoid(values)
    tl.store(y + offsets, values, mask=mask)


@triton.jit
def geglu_kernel(
    x: tl.tensor, y: tl.tensor, count: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x += places + places // HALF * HALF
    values = tl.load(x, mask=places < count).to(tl.float32)
    gates = tl.load(x + HALF, mask=places < count).to(tl.float32)
    gelu = 0.5 * gates * (1 + tl.erf(gates * 0.7071067811865476))
    tl.store(y + places, values * gelu, mask=places < count)


def group_norm(x: Tensor, norm: nn.GroupNorm, silu: bool) -> Tensor:
    x = x.contiguous()
    batch, height, width, channels = x.shape
    pixels, size = height * width, channels // norm.num_groups
    padded_size = triton.next_power_of_2(size)
    tiles, across = triton.cdiv(pixels, ROWS), triton.cdiv(channels, COLUMNS)
    runs = min(max(1, MAX_PARTIALS // padded_size), triton.next_power_of_2(tiles))
    partial = x.new_empty(batch, runs, 2, channels, dtype=torch.float32)
    moments, y = x.new_empty(batch, 2, channels, dtype=torch.float32), torch.empty_like(x)
    tile = {"CHANNELS": channels, "ROWS": ROWS, "COLUMNS": COLUMNS}
    sums_kernel[runs, across, batch](
        x, partial, pixels, TILES=triton.cdiv(tiles, runs), RUNS=runs, SIZE=size, **tile
    )
    moments_kernel[norm.num_groups, batch](
        x, partial, norm.weight, moments, pixels, norm.eps, runs, size, padded_size, channels
    )
    normalise_kernel[tiles, across, batch](x, moments, norm.bias, y, pixels, SILU=silu, **tile)
    return y


def geglu(x: Tensor) -> Tensor:
    y = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    grid = (triton.cdiv(y.numel(), 1024),)
    geglu_kernel[grid](x.contiguous(), y, y.numel(), HALF=y.shape[-1], BLOCK=1024)
    return y
