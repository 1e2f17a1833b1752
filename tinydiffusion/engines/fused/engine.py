"""`engine=fused`: our own kernels, inside diffusers' own arrangement of blocks."""

from __future__ import annotations

from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tinydiffusion.cell import Cell
from tinydiffusion.engines.base import StageEngine, Stages
from tinydiffusion.engines.fused import tuning
from tinydiffusion.engines.fused.kernels import toolchain
from tinydiffusion.errors import Unsupported
from tinydiffusion.files import read_json, write_json
from tinydiffusion.host.allocator import configure_allocator
from tinydiffusion.host.devices import TORCH_PROVIDERS, require_device
from tinydiffusion.host.machine import hardware, has_bf16
from tinydiffusion.models.stage import Stage, StageCall

if TYPE_CHECKING:
    from tinydiffusion.engines.fused.kernels.portable import Portable

TIMINGS = "timings.json"
REVISION = 2  # raise it whenever the blocks change which layers there are


class Fused(StageEngine):
    providers = TORCH_PROVIDERS
    memory_modes = ("normal", "low")
    options: ClassVar = {"winograd_mb": int, "cuda_graphs": bool, "keep_freed_memory": bool}

    @classmethod
    def probe(cls, cell: Cell) -> None:
        require_device(cell.provider)
        if cell.provider == "cpu" and cell.precision == "fp16":
            raise Unsupported("engine=fused has no fp16 on a CPU. Use precision=fp32.")
        if cell.provider == "cpu" and cell.precision == "bf16" and not has_bf16():
            raise Unsupported("This CPU has no bf16 instructions. Use precision=fp32.")

    def build(self, stages: Stages) -> None:
        self.library: Path | None = None
        self.timings: dict[str, tuning.Timings] = {}
        if (self.device, self.cell.precision) != ("cpu", "fp32"):
            return
        try:
            self.library = self._library()
        except toolchain.NoKernels as reason:
            self.warnings.append(
                "engine=fused left out Winograd convolution, its packed products, its attention "
                f"and its fused normalisation: {reason}."
            )
            return
        for name, stage in stages.items():
            if stage.shares:
                continue
            key = {
                "kernels": self.library.parent.name,
                "weights": stage.fingerprint,
                "inputs": [(port.shape, port.twins) for port in stage.inputs],
                "threads": self.cell.threads,
                "revision": REVISION,
            }
            entry = self.cache.get("engines", f"fused_{name}", key, partial(self._tune, stage))
            self.timings[name] = read_json(entry.path / TIMINGS)

    def load(self, stages: Stages) -> dict[str, StageCall]:
        from tinydiffusion.engines.fused.call import FusedCall
        from tinydiffusion.engines.offload import take_turns

        configure_allocator(self.cell)  # also for a caller that is not our worker
        kernels, low = self._kernels(), self.cell.memory == "low"
        own = {name: self._module(s, kernels) for name, s in stages.items() if not s.shares}
        self._lay_out_weights(own)
        modules = {name: own[stage.shares or name] for name, stage in stages.items()}
        calls = {name: FusedCall(stages[name], module) for name, module in modules.items()}
        graphs = self.device == "cuda" and self.cell.options["cuda_graphs"] and not low
        self.runtime |= {"kernels": kernels.name, "cuda_graphs": graphs}
        if hasattr(kernels, "choices"):
            self.runtime["attention"] = kernels.choices
        if self.device == "cpu":
            return dict(calls)
        if low:
            return take_turns(modules, calls, self.device)
        for name, call in calls.items():
            modules[name].to(self.device)
            # A graph keeps its working memory, which only a stage that repeats is worth.
            repeats = any(port.per_image for port in stages[name].inputs)
            call.warm_up(self.device, graphs and repeats)
        return dict(calls)

    def _library(self) -> Path:
        compiler = toolchain.find_compiler()
        key = {
            "sources": self.cache.fingerprint(toolchain.SOURCES),
            "compiler": [*compiler, Path(compiler[0]).stat().st_mtime_ns],
            "hardware": hardware("cpu"),
        }

        def build(folder: Path) -> dict[str, Any]:
            try:
                toolchain.compile_kernels(compiler, folder)
            except toolchain.NoKernels as reason:
                return {"failure": str(reason)}
            return {}

        entry = self.cache.get("engines", "kernels", key, build)
        if "failure" in entry.info:
            raise toolchain.NoKernels(f"{entry.info['failure']}; to retry, delete {entry.path}")
        return entry.path / toolchain.LIBRARY

    def _kernels(self) -> Portable:
        import torch

        from tinydiffusion.engines.fused.kernels.native import Native
        from tinydiffusion.engines.fused.kernels.portable import Portable

        if self.library:
            return Native(self.library)
        if self.device == "cuda":
            torch.backends.cudnn.benchmark = self.cell.memory != "low"  # its trials take memory
            if find_spec("triton"):
                from tinydiffusion.engines.fused.kernels.gpu import Gpu

                return Gpu()
            self.warnings.append("engine=fused left out its GPU kernels: pip install triton.")
        return Portable(banded=self.cell.memory == "low" and self.device == "cpu")

    def _module(self, stage: Stage, kernels: Portable) -> Any:
        from tinydiffusion.engines.fused import blocks

        module = stage.load(mapped=self.device == "cpu")
        blocks.fuse(module, kernels)
        return module

    def _tune(self, stage: Stage, folder: Path) -> None:
        from tinydiffusion.engines.fused.call import FusedCall

        module = self._module(stage, self._kernels())
        run = partial(FusedCall(stage, module), *(port.zeros() for port in stage.inputs))
        write_json(folder / TIMINGS, tuning.time_layers(module, run))

    def _lay_out_weights(self, modules: dict[str, Any]) -> None:
        from tinydiffusion.engines.fused.blocks import products

        streamed = self.cell.memory == "low" and self.device == "cpu"
        if streamed:
            chosen = {name: tuning.choose_streamed(t) for name, t in self.timings.items()}
        else:
            chosen = tuning.choose(self.timings, self.cell.options["winograd_mb"] * 2**20)
        for stage, module in modules.items():
            for name, layer in products(module).items():
                if stage in chosen:
                    layer.algorithm = chosen[stage].get(name, "direct")
                if not streamed:
                    layer.keep_weights()
        self.runtime["convolutions"] = {
            stage: dict(Counter(chosen[stage][name] for name, trials in layers.items() if trials))
            for stage, layers in self.timings.items()
        }
