"""Opens a cell's model, and runs the stock pipeline of either kind: listed or recorded."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from tinydiffusion.cell import Cell
from tinydiffusion.host.cache import Cache
from tinydiffusion.models.families import NotReproducible
from tinydiffusion.models.model import Model
from tinydiffusion.pipeline.calibration import work_key
from tinydiffusion.pipeline.recorded.model import RecordedModel

if TYPE_CHECKING:
    import torch

    from tinydiffusion.pipeline.loop import Pipeline

AnyModel: TypeAlias = Model | RecordedModel


def open_model(cell: Cell, cache: Cache) -> AnyModel:
    """The model of a resolved cell. What our loop cannot reproduce is recorded."""
    with suppress(NotReproducible):
        return Model(cell, cache)
    return RecordedModel(cell, cache)


def for_engine(model: AnyModel) -> Model:
    """For the type checker: `engine_for` makes an engine that takes its own model's kind."""
    return cast(Model, model)


def request_key(model: AnyModel) -> dict[str, Any]:
    """What shapes an image, beside the weights, the prompt, the steps and the seed."""
    return model.request_key if isinstance(model, RecordedModel) else work_key(model)


def stock_run(model: AnyModel, device: str) -> Pipeline:
    """The stock diffusers pipeline, with our clock."""
    from tinydiffusion.pipeline.recorded import running
    from tinydiffusion.pipeline.stock import clocked, load_stock

    if isinstance(model, RecordedModel):
        return running.stock(model, device)
    return clocked(load_stock(model, device), model, device)


def stock_tensors(model: AnyModel, device: str) -> dict[str, torch.Tensor]:
    """Of the first prompt: `images`, and for each stage `<stage>.<input>` and `<stage>.output`."""
    from tinydiffusion.pipeline.recorded import running
    from tinydiffusion.pipeline.recording import record_stock

    if isinstance(model, RecordedModel):
        return running.stock_tensors(model, device)
    return record_stock(model, device)
