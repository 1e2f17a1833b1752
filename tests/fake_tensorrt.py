"""TensorRT's execution half without a GPU. Plans are built by the real TensorRT-RTX.

A fake context runs the stage's torch module, and never the plan: it shows nothing about what a plan
computes. It reads and writes the addresses that were bound, so a wrong binding gives a wrong image,
and every call must fit a signature of the real bindings.
"""

import ast
import contextlib
import ctypes
import re
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import torch

from tinydiffusion.engines.trt.engine import TrtRtx


def signatures(method):
    """Each overload in a pybind11 docstring, as (parameter types, number required)."""
    for line in re.findall(r"^(?:\d+\. )?\w+\(self: [^,)]*(?:, )?(.*)\) -> ", method.__doc__, re.M):
        line = re.sub(r"<[^>]*>", "None", line)
        parameters = ast.parse(f"def f({re.sub('::', '.', line)}): ...").body[0].args
        types = [ast.unparse(parameter.annotation) for parameter in parameters.args]
        yield types, len(types) - len(parameters.defaults)


def fits(value, annotation):
    if "Int" in annotation or annotation == "int":
        return type(value) is int
    if "Buffer" in annotation or annotation == "buffer":
        return isinstance(value, bytes)
    kind = value.real_class.__name__ if isinstance(value, Held) else type(value).__name__
    return annotation.rpartition(".")[2] == kind or (kind == "tuple" and "Dims" in annotation)


class Held:
    """Lets through only what the real class would take."""

    def __init__(self, fake, real_class):
        vars(self).update(fake=fake, real_class=real_class)

    def __getattr__(self, name):
        real = getattr(self.real_class, name)

        def call(*args):
            assert any(
                required <= len(args) <= len(types) and all(map(fits, args, types))
                for types, required in signatures(real)
            ), f"{name}{args} fits no signature of {real.__doc__}"
            return getattr(self.fake, name)(*args)

        return call

    def __setattr__(self, name, value):
        assert getattr(self.real_class, name).fset is not None
        setattr(self.fake, name, value)


class Cuda:
    """The few parts of torch.cuda that the runner uses. Work waits in a queue for its stream."""

    def __init__(self, monkeypatch):
        self.queue, self.capturing, self.ranges, self.contexts, self.replays = [], None, [], [], 0
        default = SimpleNamespace(cuda_stream=0, wait_stream=lambda other: self.drain())
        side = SimpleNamespace(cuda_stream=7, wait_stream=lambda other: None)
        monkeypatch.setattr(torch.cuda, "Stream", lambda: side)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: default)
        monkeypatch.setattr(torch.cuda, "synchronize", self.drain)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", self.new_graph)
        monkeypatch.setattr(torch.cuda, "graph", self.capture)
        monkeypatch.setattr(torch.cuda.nvtx, "range", self.range)
        monkeypatch.setattr(RtxOnCpu, "cuda", self)

    def drain(self):
        while self.queue:
            self.queue.pop(0)()

    def range(self, name):
        self.ranges.append(name)
        return contextlib.nullcontext()

    def new_graph(self):
        def replay():
            self.replays += 1
            for work in graph.work:
                work()

        graph = SimpleNamespace(work=[], replay=replay)
        return graph

    @contextlib.contextmanager
    def capture(self, graph, stream):
        assert stream.cuda_stream != 0
        self.capturing = graph
        yield
        self.capturing = None


class Context:
    def __init__(self, stage, profile, cuda):
        self.stage, self.profile, self.cuda, self.module = stage, profile, cuda, stage.load()
        self.shapes, self.addresses, self.memory, self.has_run = {}, {}, None, False
        cuda.contexts.append(self)

    def set_input_shape(self, name, shape):
        low, _, high = self.profile.get(name, [shape] * 3)
        self.shapes[name] = shape
        return all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return name in [port.name for port in (*self.stage.inputs, self.stage.output)]

    def get_tensor_shape(self, name):
        return self.stage.output.shape

    def update_device_memory_size_for_shapes(self):
        return {"clip": 1000, "unet": 3000, "vae": 2000}.get(self.stage.name, 500)

    def set_device_memory(self, address, size):
        assert size >= self.update_device_memory_size_for_shapes()
        self.memory = (address, size)

    def execute_async_v3(self, stream):
        assert stream != 0 and self.memory
        assert self.has_run or not self.cuda.capturing, "a context must run once before a capture"
        self.has_run = True
        inputs = [self.view(port, self.shapes[port.name]) for port in self.stage.inputs]
        output = self.view(self.stage.output, self.stage.output.shape)
        work = self.cuda.capturing.work if self.cuda.capturing else self.cuda.queue
        work.append(lambda: output.copy_(self.module(*inputs)))
        return True

    def view(self, port, shape):
        size = int(np.prod(shape)) * np.dtype(port.dtype).itemsize
        memory = (ctypes.c_char * size).from_address(self.addresses[port.name])
        return torch.from_numpy(np.frombuffer(memory, port.dtype).reshape(shape))


class RtxOnCpu(TrtRtx):
    providers: ClassVar = {"cpu": "cpu"}
    cuda = None

    @classmethod
    def probe(cls, cell):
        cls.probe_export(cell)

    def load(self, stages):
        real = super().bindings()

        def deserialise(plan):
            (stage,) = [s for name, s in stages.items() if self.plans[name].read_bytes() == plan]
            config = SimpleNamespace()
            config.set_execution_context_allocation_strategy = lambda s: setattr(config, "by", s)

            def context(settings):
                by = getattr(config, "by", settings)
                assert by == real.ExecutionContextAllocationStrategy.USER_MANAGED
                return Held(Context(stage, self._profile(stage), self.cuda), real.IExecutionContext)

            engine = SimpleNamespace(
                create_runtime_config=lambda: Held(config, real.IRuntimeConfig),
                create_execution_context=context,
            )
            return Held(engine, real.ICudaEngine)

        class Bindings:
            def __getattr__(self, name):
                return getattr(real, name)

            def Runtime(self, logger):
                return Held(SimpleNamespace(deserialize_cuda_engine=deserialise), real.Runtime)

        self.bindings = Bindings
        return super().load(stages)
