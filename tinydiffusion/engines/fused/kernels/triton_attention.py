"""Attention in one pass: both products and an online softmax (Dao et al., 2022), in Triton."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinydiffusion.engines.fused.kernels.portable import evenly_spaced

MAX_HEAD_SIZE = 160
FEW_KEYS = 77 * 4


class Blocks(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


@triton.jit
def _load(
    base: tl.tensor,
    rows: tl.tensor,
    pitch: tl.tensor,
    row_ok: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    UPCAST: tl.constexpr,
) -> tl.tensor:
    columns = FIRST + tl.arange(0, WIDTH)
    mask = row_ok[:, None] & (columns < SIZE)[None, :]
    tile = tl.load(base + rows[:, None] * pitch + columns[None, :], mask=mask, other=0.0)
    if UPCAST:
        tile = tile.to(tl.float32)
    return tile


@triton.jit
def attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    query_pitch: tl.tensor,
    key_pitch: tl.tensor,
    value_pitch: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    UPCAST: tl.constexpr,
) -> None:
    # A head is two tiles, MAIN and REST wide: 80 is 64 + 16, where one tile would be 128.
    image, head = (tl.program_id(1) // heads).to(tl.int64), tl.program_id(1) % heads
    query += image * queries * query_pitch + head * SIZE
    key += image * KEYS * key_pitch + head * SIZE
    value += image * KEYS * value_pitch + head * SIZE
    output += (image * queries * heads + head) * SIZE
    rows = tl.program_id(0) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    row_ok = rows < queries

    q = _load(query, rows, query_pitch, row_ok, 0, MAIN, SIZE, UPCAST)
    mixed = tl.zeros((BLOCK_QUERIES, MAIN), tl.float32)
    if REST:
        q_rest = _load(query, rows, query_pitch, row_ok, MAIN, REST, SIZE, UPCAST)
        mixed_rest = tl.zeros((BLOCK_QUERIES, REST), tl.float32)
    peak = tl.full((BLOCK_QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)

    for first in range(0, KEYS, BLOCK_KEYS):
        keys = first + tl.arange(0, BLOCK_KEYS)
        key_ok = keys < KEYS
        k = _load(key, keys, key_pitch, key_ok, 0, MAIN, SIZE, UPCAST)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST:
            k_rest = _load(key, keys, key_pitch, key_ok, MAIN, REST, SIZE, UPCAST)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        if KEYS % BLOCK_KEYS:
            scores = tl.where(key_ok[None, :], scores, float("-inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2((scores - highest[:, None]) * scale)
        decay = tl.exp2((peak - highest) * scale)
        peak, total = highest, total * decay + tl.sum(weights, 1)
        v = _load(value, keys, value_pitch, key_ok, 0, MAIN, SIZE, UPCAST)
        narrow = weights.to(v.dtype)
        mixed = tl.dot(narrow, v, mixed * decay[:, None], input_precision="ieee")
        if REST:
            v_rest = _load(value, keys, value_pitch, key_ok, MAIN, REST, SIZE, UPCAST)
            mixed_rest = tl.dot(narrow, v_rest, mixed_rest * decay[:, None], input_precision="ieee")

    output += rows[:, None] * (heads * SIZE)
    columns = tl.arange(0, MAIN)[None, :]
    tl.store(output + columns, mixed / total[:, None], mask=row_ok[:, None] & (columns < SIZE))
    if REST:
        rest = MAIN + tl.arange(0, REST)[None, :]
        tl.store(output + rest, mixed_rest / total[:, None], mask=row_ok[:, None] & (rest < SIZE))


def constants(head_size: int, keys: int, blocks: Blocks) -> dict[str, int]:
    main = max(16, 2 ** int(math.log2(head_size)))
    rest = max(16, triton.next_power_of_2(head_size - main)) if head_size > main else 0
    return {
        "KEYS": keys,
        "SIZE": head_size,
        "MAIN": main,
        "REST": rest,
        "BLOCK_QUERIES": blocks.queries,
        "BLOCK_KEYS": blocks.keys,
    }


def candidates(head_size: int, keys: int, element_bytes: int = 2) -> list[Blocks]:
    """Shapes of work that fit the registers. The first is the one to use without timing them."""
    if element_bytes > 2:
        return [Blocks(32, 16, 4, 2)]
    if keys <= FEW_KEYS:  # 77 keys fill five blocks of 16, but little over half of two of 64
        widths = sorted((16, 32), key=lambda width: (-keys % width, -width))
        return [Blocks(64, width, 4, 3) for width in widths] + [Blocks(128, widths[0], 8, 3)]
    if head_size > 96:
        return [Blocks(64, 32, 4, 2), Blocks(128, 32, 8, 2)]
    return [Blocks(128, 64, 8, 3), Blocks(64, 64, 4, 3)]


def attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int, blocks: Blocks | None = None
) -> Tensor:
    """Each is [batch, tokens, channels], and may be a slice of a wider tensor's channels."""
    batch, queries, channels = query.shape
    size, keys = channels // heads, key.shape[1]
    blocks = blocks or candidates(size, keys, query.element_size())[0]
    inputs = [evenly_spaced(tensor) for tensor in (query, key, value)]
    output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    attention_kernel[triton.cdiv(queries, blocks.queries), batch * heads](
        *inputs,
        output,
        *(tensor.stride(1) for tensor in inputs),
        heads,
        queries,
        math.log2(math.e) / math.sqrt(size),
        **constants(size, keys, blocks),
        # Triton's interpreter multiplies bf16 as if it were integers.
        UPCAST=query.is_cpu and query.dtype == torch.bfloat16,
        num_warps=blocks.warps,
        num_stages=blocks.stages,
    )
    return output


class TritonProcessor:
    """The kernel as a diffusers attention processor, for layers that `serves` accepts."""

    @staticmethod
    def serves(layer: Any) -> bool:
        plain = not (layer.group_norm or layer.spatial_norm or layer.norm_cross or layer.norm_q)
        return plain and layer.inner_dim // layer.heads <= MAX_HEAD_SIZE

    def __call__(
        self, layer: Any, x: Tensor, encoder_hidden_states: Any = None, attention_mask: Any = None
    ) -> Tensor:
        if attention_mask is not None:
            raise ValueError("The Triton attention kernel takes no mask.")
        source = x if encoder_hidden_states is None else encoder_hidden_states
        mixed = attention(layer.to_q(x), layer.to_k(source), layer.to_v(source), layer.heads)
        return layer.to_out[0](mixed)
