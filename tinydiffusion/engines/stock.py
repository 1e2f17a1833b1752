"""`engine=diffusers`: the stock pipeline, which every other engine is held against."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from tinydiffusion.cell import Cell
from tinydiffusion.engines.attention import CHOICES, use_attention
from tinydiffusion.engines.base import Engine
from tinydiffusion.engines.eager import Eager

if TYPE_CHECKING:
    from tinydiffusion.models.loop import Pipeline
    from tinydiffusion.models.sd import StableDiffusion


class Stock(Engine):
    providers = Eager.providers
    options: ClassVar = {"attention": CHOICES}

    @classmethod
    def probe(cls, cell: Cell) -> None:
        Eager.probe(cell)

    def prepare(self, model: StableDiffusion) -> None:
        """There is nothing to build."""

    def pipeline(self, model: StableDiffusion) -> Pipeline:
        from tinydiffusion.models.stock import clocked, stock_pipeline

        pipeline = stock_pipeline(model, self.device)
        for module in (pipeline.unet, pipeline.vae):
            use_attention(module, self.cell.options["attention"])
        return clocked(pipeline, model, self.device)
