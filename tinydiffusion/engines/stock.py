"""`engine=diffusers`: the stock pipeline, which every other engine is held against."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from tinydiffusion.cell import Cell
from tinydiffusion.engines.attention import CHOICES, use_attention
from tinydiffusion.engines.base import Engine
from tinydiffusion.engines.eager import Eager

if TYPE_CHECKING:
    from tinydiffusion.models.model import Model
    from tinydiffusion.pipeline.loop import Pipeline


class Stock(Engine):
    providers = Eager.providers
    options: ClassVar = {"attention": CHOICES}
    owns_casts = True

    @classmethod
    def probe(cls, cell: Cell) -> None:
        Eager.probe(cell)

    def prepare(self, model: Model) -> None:
        """There is nothing to build."""

    def pipeline(self, model: Model) -> Pipeline:
        from tinydiffusion.pipeline.stock import clocked, load_stock

        stock = load_stock(model, self.device)
        self.warnings += stock.warnings
        # SDXL's pipeline upcasts its VAE itself. None does so for T5.
        self.note_parts("fp32", [part for part in model.fp32_parts if part != "t5"])
        for module in {stock.network(model, stage) for stage in model.stages}:
            use_attention(module, self.cell.options["attention"])
        return clocked(stock, model, self.device)
