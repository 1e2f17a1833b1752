"""The C++ kernels in `cpu/`, as operations on float32 tensors."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tinydiffusion.engines.fused.kernels.portable import (
    Portable,
    Product,
    Size,
    evenly_spaced,
    scale_and_shift,
)

RUN = 256  # pixels whose moments are summed in float32 before they are merged
# How many packed weights each algorithm has for one of a 3x3 filter's input channels.
# `folded` is Winograd on an input that is upsampled by exactly 2.
POSITIONS = {"direct": 9, "winograd": 36, "folded": 25}


def _structure(pointers: str, integers: str) -> type[ctypes.Structure]:
    fields: list[tuple[str, Any]] = [(name, ctypes.c_void_p) for name in pointers.split()]
    fields += [(name, ctypes.c_int64) for name in integers.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


_Convolution = _structure(
    "input scale shift weights bias residual output",
    "batch input_height input_width channels height width output_height output_width filters "
    "kernel stride padding silu gated threads",
)
_Attention = _structure(
    "query key value output",
    "query_pitch key_pitch value_pitch batch heads head_size queries keys threads",
)


class Native(Portable):
    name = "native"

    def __init__(self, library: Path) -> None:
        super().__init__()
        self.library = ctypes.CDLL(str(library))
        self.panel: int = self.library.panel_width()

    def call(self, function: str, *arguments: Any, structure: Any = None) -> None:
        """Tensors go by address, and the number of threads goes last."""
        values = [_address(a) if isinstance(a, Tensor) else a for a in arguments]
        values.append(torch.get_num_threads())
        typed: Any
        if structure:
            typed = [ctypes.byref(structure(*values))]
        else:
            kinds = [
                ctypes.c_void_p if isinstance(a, Tensor) else ctypes.c_int64 for a in arguments
            ]
            typed = (kind(v) for kind, v in zip([*kinds, ctypes.c_int64], values, strict=True))
        profiled = torch.autograd._profiler_enabled()
        with torch.profiler.record_function(f"fused::{function}") if profiled else nullcontext():
            getattr(self.library, function)(*typed)

    def product(self, *layers: Any, gated: bool = False) -> NativeProduct:
        return NativeProduct(self, layers, gated)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        batch, queries, channels = query.shape
        if key.shape != value.shape or key.shape[::2] != (batch, channels) or channels % heads:
            raise ValueError(f"Keys of {key.shape} do not fit queries of {query.shape}.")
        inputs = [evenly_spaced(tensor) for tensor in (query, key, value)]
        output = torch.empty(query.shape)
        pitches = [tensor.stride(1) for tensor in inputs]
        sizes = (batch, heads, channels // heads, queries, key.shape[1])
        self.call("attention", *inputs, output, *pitches, *sizes, structure=_Attention)
        return output

    def affine(self, x: Tensor, norm: nn.GroupNorm) -> tuple[Tensor, Tensor]:
        batch, height, width, channels = x.shape
        pixels = height * width
        counts = (pixels - torch.arange(0.0, pixels, RUN, dtype=torch.float64)).clamp(max=RUN)
        means, deviations = torch.empty(2, batch, len(counts), channels)
        self.call("moments", x, batch, pixels, channels, RUN, means, deviations)
        return scale_and_shift(norm, means, deviations, counts.float())


class NativeProduct(Product):
    kernels: Native

    def __init__(self, kernels: Native, layers: Sequence[Any], gated: bool) -> None:
        super().__init__(kernels, layers, gated)
        linear = isinstance(layers[0], nn.Linear)
        self.channels: int = layers[0].in_features if linear else layers[0].in_channels
        self.filters: int = sum(one.out_features if linear else one.out_channels for one in layers)
        self.algorithm = "direct"
        bias = torch.zeros(self.filters) if self.bias is None else self.bias
        if gated:  # in the packed weights' order
            halves = F.pad(bias.view(2, -1), (0, -(self.filters // 2) % (kernels.panel // 2)))
            bias = halves.unflatten(1, (-1, kernels.panel // 2)).transpose(0, 1).flatten()
        self.padded_bias = F.pad(bias, (0, -len(bias) % kernels.panel))

    def algorithms(self, x: Tensor, size: Size | None) -> list[str]:
        if (self.kernel, self.stride, self.padding) != (3, 1, 1):
            return ["direct"]
        return ["direct", "folded" if size == (2 * x.shape[1], 2 * x.shape[2]) else "winograd"]

    def packed_bytes(self, algorithm: str) -> int:
        positions = self.kernel**2 if algorithm == "direct" else POSITIONS[algorithm]
        return 4 * len(self.padded_bias) * self.channels * positions

    def pack(self) -> Tensor:
        packed = _allocate(self.packed_bytes(self.algorithm))
        shared = (self.weight().contiguous(), self.filters, self.channels)
        if self.algorithm == "direct":
            self.kernels.call("pack_direct", *shared, self.kernel**2, self.gated, packed)
        else:
            self.kernels.call("pack_winograd", *shared, self.algorithm == "folded", packed)
        return packed

    def keep_weights(self) -> None:
        self.kept = self.pack()

    def forward(
        self,
        x: Tensor,
        norm: nn.GroupNorm | None = None,
        silu: bool = False,
        size: Size | None = None,
        add: Tensor | None = None,
        residual: Tensor | None = None,
        overwrite: bool = False,
    ) -> Tensor:
        leading = x.shape[:-1]
        x = x.contiguous() if x.ndim == 4 else x.reshape(1, 1, -1, x.shape[-1]).contiguous()
        if x.shape[3] != self.channels or self.algorithm not in self.algorithms(x, size):
            raise ValueError(f"An input of {x.shape} does not fit these {self.algorithm} weights.")
        seen = size or x.shape[1:3]
        sides = [(side + 2 * self.padding - self.kernel) // self.stride + 1 for side in seen]
        shape = (len(x), *sides) if len(leading) == 3 else leading
        shape = (*shape, self.filters // 2 if self.gated else self.filters)
        if residual is not None:
            residual = residual.expand(shape).contiguous()
        output = residual if overwrite and residual is not None else torch.empty(shape)
        bias = self.padded_bias.repeat(len(x), 1)
        if add is not None:
            bias[:, : self.filters] += add
        scale, shift = self.kernels.affine(x, norm) if norm else (None, None)
        weights = self.pack() if self.kept is None else self.kept
        self.kernels.call(
            "convolve_direct" if self.algorithm == "direct" else "convolve_winograd",
            *(x, scale, shift, weights, bias, residual, output),
            *(*x.shape, *seen, *sides, self.filters),
            *(self.kernel, self.stride, self.padding, silu, self.gated),
            structure=_Convolution,
        )
        return output


def _address(tensor: Tensor) -> int:
    if tensor.dtype != torch.float32 or not tensor.is_cpu:
        raise TypeError(f"The kernels take float32 on the CPU, not {tensor.type()}.")
    return tensor.data_ptr()


def _allocate(size: int) -> Tensor:
    """Weights stream past the TLB at every call, which huge pages spare."""
    if size < 2**21:
        return torch.empty(size // 4)
    memory = mmap.mmap(-1, math.ceil(size / 2**21) * 2**21, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32)
