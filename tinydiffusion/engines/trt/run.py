"""Runs TensorRT plans on torch's tensors, by address."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from tinydiffusion.engines.trt.build import checked, logger
from tinydiffusion.models.stage import Stage, StageCall


class Runner:
    """One stage. Its buffers never move, so a captured CUDA graph stays valid."""

    def __init__(self, stage: Stage, context: Any, owners: Any, stream: Any, device: str) -> None:
        self.name, self.context, self.stream = stage.name, context, stream
        self.owners = [owners]  # the context only points at its runtime, engine and memory
        self.inputs = [port.zeros(device) for port in stage.inputs]
        self.output = stage.output.zeros(device)
        self.graph: Any = None
        for port, tensor in zip(stage.inputs, self.inputs, strict=True):
            checked(context.set_input_shape(port.name, port.shape), f"shape {port.name}")
            checked(context.set_tensor_address(port.name, tensor.data_ptr()), f"bind {port.name}")
        name = stage.output.name
        fits = tuple(context.get_tensor_shape(name)) == stage.output.shape
        checked(fits and context.set_tensor_address(name, self.output.data_ptr()), f"bind {name}")

    def use_memory(self, block: torch.Tensor) -> None:
        self.owners.append(block)
        self.context.set_device_memory(block.data_ptr(), block.numel())

    def capture(self) -> None:
        self(*self.inputs)  # the first run does set-up work that a graph cannot hold
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            self._enqueue()
        self.graph = graph

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        with torch.cuda.nvtx.range(self.name):
            for buffer, tensor in zip(self.inputs, tensors, strict=True):
                buffer.copy_(tensor)
            if self.graph is not None:
                self.graph.replay()  # on the caller's stream
            else:
                caller = torch.cuda.current_stream()
                self.stream.wait_stream(caller)
                self._enqueue()
                caller.wait_stream(self.stream)
            return self.output.clone()

    def _enqueue(self) -> None:
        checked(self.context.execute_async_v3(self.stream.cuda_stream), f"run {self.name}")


def load_plans(
    trt: Any,
    stages: Mapping[str, Stage],
    plans: Mapping[str, Path],
    make_context: Callable[[Any], Any],
    device: str,
    cuda_graphs: bool,
) -> dict[str, StageCall]:
    runtime = trt.Runtime(logger(trt))
    stream = torch.cuda.Stream()  # on the default stream TensorRT adds synchronisations
    runners = {}
    for name, stage in stages.items():
        engine = checked(runtime.deserialize_cuda_engine(plans[name].read_bytes()), f"load {name}")
        context = checked(make_context(engine), f"make a context for {name}")
        runners[name] = Runner(stage, context, (engine, runtime), stream, device)
    # Stages never run at once, so one block of working memory serves them all.
    size = max(r.context.update_device_memory_size_for_shapes() for r in runners.values())
    block = torch.empty(max(size, 1), dtype=torch.uint8, device=device)
    for runner in runners.values():
        runner.use_memory(block)
        if cuda_graphs:
            runner.capture()
    return dict(runners)
