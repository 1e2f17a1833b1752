"""How much arithmetic each stage is, and how close it ran to the machine's best rate."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from tinydiffusion.engines.base import Engine
from tinydiffusion.host.cache import Cache, versions
from tinydiffusion.measure.clock import Clock
from tinydiffusion.measure.timing import Measurement
from tinydiffusion.models.model import Model
from tinydiffusion.models.weights.networks import DTYPES
from tinydiffusion.result import Compute, Result, StageCompute

LONG_ENOUGH_MS = 15
SIZES = (256, 512, 1024, 2048, 4096, 8192)
TRIES = 5
MAX_WINDOW_MS = 4000


def describe_compute(
    model: Model, engine: Engine, measured: Measurement, result: Result
) -> Compute:
    """Matmuls and convolutions as the stock model has them, so a share can be above 1."""
    cell, device = model.cell, engine.device
    medians_ms = {name: stats["median"] for name, stats in result.stats_ms.items()}
    spans = {"unet": "network", "controlnet": "controlnet_call", "refiner": "refiner_call"}
    calls = {stage: len(measured.clocks[-1].spans_ms(span)) for stage, span in spans.items()}
    # Some runtimes take their tensors on the host and compute where torch cannot follow.
    visible = device != "cpu" or cell.provider == "cpu"
    window_ms = min(MAX_WINDOW_MS, medians_ms["total"] / 10)
    best = matmul_gflop_per_s(device, DTYPES[model.precision], window_ms) if visible else None
    stages: dict[str, StageCompute] = {}
    gflops: dict[str, float] = defaultdict(float)
    for name, stage in model.stages.items():
        if stage.timed_as in medians_ms and not stage.shares:
            chunks = model.chunk_counts[0] if name.startswith("clip") else 1
            gflops[stage.timed_as] += _gflop(model, name) * calls.get(stage.timed_as, chunks)
    for name, gflop in gflops.items():
        rate = 1000 * gflop / medians_ms[name]
        stages[name] = {"gflop": gflop, "gflop_per_s": rate, "matmul_share": best and rate / best}
    return {"matmul_gflop_per_s": best, "matmul_precision": model.precision, "stages": stages}


def matmul_gflop_per_s(device: str, dtype: torch.dtype, window_ms: float) -> float:
    """The best of some square products, at the first size that is long enough to time.

    They go on for `window_ms`, since a shared machine can be slow for a whole second.
    """

    def product_ms(matrix: torch.Tensor) -> float:
        clock = Clock.on(device)
        matrix @ matrix
        clock.mark("product")
        return clock.total_ms

    for size in SIZES:
        matrix = torch.randn(size, size, device=device).to(dtype)
        best_ms = min(product_ms(matrix) for _ in range(TRIES))
        if best_ms > LONG_ENOUGH_MS:
            break
    for _ in range(int(window_ms / best_ms)):
        best_ms = min(best_ms, product_ms(matrix))
    return 2 * size**3 / best_ms / 1e6


def _gflop(model: Model, name: str) -> float:
    """Counting holds no weights and comes after the last reading, so the worker does it itself."""
    stage = model.stages[name]
    key = {"network": model.component(name), "shapes": [port.shape for port in stage.inputs]}
    key |= versions("diffusers", "transformers")
    cache = Cache(model.cache.root, may_build=True)
    try:
        return float(cache.get("shapes", name, key, partial(_count, model, name)).info["gflop"])
    except OSError:  # a full or read-only cache must not cost a finished measurement
        return _count(model, name, cache.root)["gflop"]


def _count(model: Model, name: str, folder: Path) -> dict[str, float]:
    module = model.skeleton(name)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        module(*(port.zeros("meta") for port in model.stages[name].inputs))
    return {"gflop": counter.get_total_flops() / 1e9}
