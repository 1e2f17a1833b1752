"""`engine=torch`: each stage's own module, run eagerly."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from tinydiffusion.cell import Cell
from tinydiffusion.engines.attention import CHOICES, probe_attention, use_attention
from tinydiffusion.engines.base import StageEngine, Stages
from tinydiffusion.engines.devices import TORCH_PROVIDERS, require_device
from tinydiffusion.models.stage import Stage, StageCall

if TYPE_CHECKING:
    import torch


class Eager(StageEngine):
    providers = TORCH_PROVIDERS
    options: ClassVar = {"attention": CHOICES, "keep_freed_memory": bool}

    @classmethod
    def probe(cls, cell: Cell) -> None:
        require_device(cell.provider)
        probe_attention(cell)

    def load(self, stages: Stages) -> dict[str, StageCall]:
        return {name: self.module(stage) for name, stage in stages.items()}

    def module(self, stage: Stage) -> torch.nn.Module:
        module = stage.load().to(self.device)
        use_attention(module, self.cell.options["attention"])
        return module
