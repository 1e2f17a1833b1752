"""Chooses each convolution's algorithm by timing the candidates on this machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from tinydiffusion.engines.fused.kernels.native import NativeProduct

# A trial is cut to about this much direct work. Its rate is the whole layer's.
TRIAL_FLOP = 4e9
MIN_TRIAL_ROWS = 16
MAX_STREAMED_BYTES = 2**27
# For each layer that ran: for each algorithm, its `run_s`, `pack_s` and `bytes`.
Timings = dict[str, dict[str, dict[str, float]]]


def time_layers(module: torch.nn.Module, run: Callable[[], object]) -> Timings:
    """Calls `run`, which must call the module, to learn what each layer is given."""
    from tinydiffusion.engines.fused.blocks import products

    timings: Timings = {}
    by_shape: dict[Any, dict[str, dict[str, float]]] = {}

    def observe(name: str, layer: NativeProduct, args: Any, kwargs: Any) -> None:
        x, size = args[0], kwargs.get("size")
        timings[name] = {}
        if len(algorithms := layer.algorithms(x, size)) > 1:
            shape = (x.shape, size, layer.filters)
            if shape not in by_shape:
                by_shape[shape] = {a: _trial(layer, a, x, size) for a in algorithms}
            timings[name] = by_shape[shape]
            layer.algorithm = min(algorithms, key=lambda a: _streamed_s(timings[name][a]))

    for name, layer in products(module).items():
        layer.register_forward_pre_hook(partial(observe, name), with_kwargs=True)
    run()
    return timings


def choose(stages: Mapping[str, Timings], budget_bytes: int) -> dict[str, dict[str, str]]:
    """Winograd's weights are larger. The budget goes first where a byte saves the most time."""
    chosen = {stage: dict.fromkeys(layers, "direct") for stage, layers in stages.items()}
    offers = []
    for stage, layers in stages.items():
        for name, trials in layers.items():
            for algorithm in trials.keys() - {"direct"}:
                saved_s = trials["direct"]["run_s"] - trials[algorithm]["run_s"]
                extra = trials[algorithm]["bytes"] - trials["direct"]["bytes"]
                offers.append((saved_s / extra, int(extra), stage, name, algorithm))
    for gain, extra, stage, name, algorithm in sorted(offers, reverse=True):
        if gain > 0 and extra <= budget_bytes:
            budget_bytes -= extra
            chosen[stage][name] = algorithm
    return chosen


def choose_streamed(layers: Timings) -> dict[str, str]:
    """For weights that are packed anew at every call."""
    chosen = {}
    for name, trials in layers.items():
        small = {a: _streamed_s(t) for a, t in trials.items() if t["bytes"] <= MAX_STREAMED_BYTES}
        chosen[name] = min(small, key=small.__getitem__, default="direct")
    return chosen


def _streamed_s(trial: dict[str, float]) -> float:
    return trial["run_s"] + trial["pack_s"]


def _trial(layer: NativeProduct, algorithm: str, x: torch.Tensor, size: Any) -> dict[str, float]:
    height, width = size or x.shape[1:3]
    flop = 18 * len(x) * height * width * layer.channels * layer.filters
    rows = min(x.shape[1], max(MIN_TRIAL_ROWS, int(x.shape[1] * TRIAL_FLOP / flop) // 4 * 4))
    part, part_size = x[:, :rows].contiguous(), size and (height * rows // x.shape[1], width)
    if algorithm not in layer.algorithms(part, part_size):
        part, part_size = x, size
    layer.algorithm = algorithm
    pack_s = _seconds(layer.keep_weights)
    run_s = min(_seconds(partial(layer.forward, part, size=part_size)) for _ in range(2))
    layer.kept = None
    whole_s = run_s * x.shape[1] / part.shape[1]
    return {"run_s": whole_s, "pack_s": pack_s, "bytes": layer.packed_bytes(algorithm)}


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
