"""`engine=torch`: each stage's own module, run eagerly."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from tinydiffusion.cell import Cell
from tinydiffusion.engines.attention import CHOICES, probe_attention, use_attention
from tinydiffusion.engines.base import StageEngine, Stages
from tinydiffusion.host.devices import TORCH_PROVIDERS, require_device
from tinydiffusion.models.stage import Stage, StageCall

if TYPE_CHECKING:
    import torch


class Eager(StageEngine):
    providers = TORCH_PROVIDERS
    memory_modes: ClassVar[tuple[str, ...]] = ("normal", "low")
    options: ClassVar = {"attention": CHOICES, "keep_freed_memory": bool}

    @classmethod
    def probe(cls, cell: Cell) -> None:
        require_device(cell.provider)
        probe_attention(cell)

    def load(self, stages: Stages) -> dict[str, StageCall]:
        own = {name: self.module(stage) for name, stage in stages.items() if not stage.shares}
        modules = {name: own[stage.shares or name] for name, stage in stages.items()}
        if self.cell.memory == "low" and self.device != "cpu":
            from tinydiffusion.engines.offload import take_turns

            return take_turns(modules, modules, self.device)
        return dict(modules)

    def module(self, stage: Stage) -> torch.nn.Module:
        low = self.cell.memory == "low"
        module = stage.load(mapped=low and self.device == "cpu")
        use_attention(module, self.cell.options["attention"])
        if low and self.device == "cpu":
            from tinydiffusion.engines.fused.blocks import fuse
            from tinydiffusion.engines.fused.kernels.portable import Portable

            fuse(module, Portable(banded=True), attention=False)
        return module if low else module.to(self.device)
