"""GroupNorm with SiLU, and GEGLU, on channels-last tensors. torch would first transpose them."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

TILE = 4096  # elements that a program holds at once
MAX_RUNS = 64  # partial sums for each group


@triton.jit
def _tile(
    first: tl.tensor,
    pixels: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The offsets and mask of some pixels of this program's image and group, and its origin."""
    image, group = (tl.program_id(1) // GROUPS).to(tl.int64), tl.program_id(1) % GROUPS
    origin = image * pixels * (GROUPS * SIZE) + group * SIZE
    rows, columns = first + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets = origin + rows.to(tl.int64) * (GROUPS * SIZE) + columns
    return offsets, (rows < pixels) & (columns < SIZE), origin


@triton.jit
def sums_kernel(
    x: tl.tensor,
    partial: tl.tensor,
    pixels: tl.tensor,
    TILES: tl.constexpr,
    RUNS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    squares = tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in range(TILES):
        first = (tl.program_id(0) * TILES + tile) * ROWS
        offsets, mask, origin = _tile(first, pixels, GROUPS, SIZE, ROWS, WIDTH)
        # Measured from the group's first value, a large mean cannot swamp a small variance.
        values = tl.load(x + offsets, mask=mask).to(tl.float32) - tl.load(x + origin).to(tl.float32)
        values = tl.where(mask, values, 0.0)
        sums += values
        squares += values * values
    partial += tl.program_id(1) * 2 * RUNS + tl.program_id(0)
    tl.store(partial, tl.sum(sums))
    tl.store(partial + RUNS, tl.sum(squares))


@triton.jit
def normalise_kernel(
    x: tl.tensor,
    partial: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    y: tl.tensor,
    pixels: tl.tensor,
    eps: tl.tensor,
    SILU: tl.constexpr,
    RUNS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    offsets, mask, origin = _tile(tl.program_id(0) * ROWS, pixels, GROUPS, SIZE, ROWS, WIDTH)
    partial += tl.program_id(1) * 2 * RUNS + tl.arange(0, RUNS)
    mean = tl.sum(tl.load(partial)) / (pixels * SIZE)
    variance = tl.maximum(tl.sum(tl.load(partial + RUNS)) / (pixels * SIZE) - mean * mean, 0.0)
    columns = tl.arange(0, WIDTH)[None, :]
    channels = tl.program_id(1) % GROUPS * SIZE + columns
    values = tl.load(x + offsets, mask=mask).to(tl.float32) - tl.load(x + origin).to(tl.float32)
    scale = tl.rsqrt(variance + eps) * tl.load(gain + channels, mask=columns < SIZE).to(tl.float32)
    values = (values - mean) * scale + tl.load(offset + channels, mask=columns < SIZE).to(
        tl.float32
    )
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
    pixels, groups = x.shape[1] * x.shape[2], len(x) * norm.num_groups
    size = x.shape[3] // norm.num_groups
    width = triton.next_power_of_2(size)
    rows = max(1, TILE // width)
    tiles = triton.cdiv(pixels, rows)
    runs = min(MAX_RUNS, triton.next_power_of_2(tiles))
    shape = {"RUNS": runs, "GROUPS": norm.num_groups, "SIZE": size, "ROWS": rows, "WIDTH": width}
    partial, y = x.new_empty(groups, 2, runs, dtype=torch.float32), torch.empty_like(x)
    sums_kernel[runs, groups](x, partial, pixels, TILES=triton.cdiv(tiles, runs), **shape)
    normalise_kernel[tiles, groups](
        x, partial, norm.weight, norm.bias, y, pixels, norm.eps, SILU=silu, **shape
    )
    return y


def geglu(x: Tensor) -> Tensor:
    y = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    grid = (triton.cdiv(y.numel(), 1024),)
    geglu_kernel[grid](x.contiguous(), y, y.numel(), HALF=y.shape[-1], BLOCK=1024)
    return y
