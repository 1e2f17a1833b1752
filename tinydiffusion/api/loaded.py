"""A measured setting as a pipeline in the caller's own process."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from tinydiffusion.cell import Cell
from tinydiffusion.config.settings import cache_folder, check_numbers
from tinydiffusion.engines.base import engine_class
from tinydiffusion.errors import UsageError, unknown
from tinydiffusion.host.allocator import configure_allocator
from tinydiffusion.host.cache import Cache
from tinydiffusion.measure.capacity import check_capacity
from tinydiffusion.measure.fidelity import check_generation
from tinydiffusion.measure.preparation import start_torch
from tinydiffusion.models.model import Model
from tinydiffusion.pipeline import images as pictures
from tinydiffusion.pipeline import loop


@dataclass(frozen=True)
class Output:
    images: Any  # a list of PIL images, or with `output_type="np"` floats from 0 to 1
    nsfw_content_detected: list[bool] | None  # None without `safety_checker=true`


class LoadedPipeline:
    """Called like a diffusers pipeline. An argument that is left out has the config's value.

    A call with another size, batch or kind of guidance loads the engine again, and may build.
    """

    def __init__(self, cell: Cell) -> None:
        if cell.part != "pipeline" or cell.python:
            raise UsageError(
                "load() runs whole pipelines in this process: no part or engine.python."
            )
        self._engine_class = engine_class(cell.engine_class)
        cell = self._engine_class.resolve(cell)
        check_capacity(replace(cell, verify=False))
        start_torch(cell)
        self._base = Model(cell, Cache(cache_folder(cell.cache_dir), may_build=True))
        self._shapes: dict[str, Any] = {}
        self._use({})

    @property
    def config(self) -> dict[str, Any]:
        """What runs, with each `auto` resolved."""
        return self._base.cell.config

    def __call__(
        self,
        prompt: str | Sequence[str],
        *,
        negative_prompt: str | None = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        num_images_per_prompt: int | None = None,
        generator: torch.Generator | None = None,
        image: Image.Image | None = None,
        control_image: Image.Image | None = None,
        strength: float | None = None,
        output_type: Literal["pil", "np"] = "pil",
    ) -> Output:
        if output_type not in ("pil", "np"):
            raise unknown("output_type", output_type, ("pil", "np"))
        if generator is not None and generator.device.type != "cpu":
            raise UsageError(
                "Noise is drawn on the CPU. Give a torch.Generator() without a device."
            )
        asked = {"negative_prompt": negative_prompt, "height": height, "width": width}
        changes = asked | {"steps": num_inference_steps, "guidance": guidance_scale}
        changes |= {"batch_size": num_images_per_prompt, "strength": strength}
        given = {key: value for key, value in changes.items() if value is not None}
        images: list[Image.Image] = []
        flagged: list[bool] = []
        for text in [prompt] if isinstance(prompt, str) else prompt:
            self._use(given | ({"prompts": (text,)} if self._base.cell.lpw else {}))
            sources = self._sources(generator or torch.default_generator, image, control_image)
            generation = self._pipeline.generate(text, loop.Untimed(), sources)
            check_generation(generation)
            images += generation.images
            flagged += generation.flagged
        arrays = output_type == "np" and np.stack([np.asarray(one) for one in images]) / np.float32(
            255
        )
        return Output(images if arrays is False else arrays, flagged or None)

    def _use(self, changes: dict[str, Any]) -> None:
        if self._shapes and changes == self._changes:
            return
        check_numbers(replace(self._base.cell, **changes))
        model = self._base.at(**changes)
        shapes = {name: [port.shape for port in s.inputs] for name, s in model.stages.items()}
        shapes["twins"] = [(model.guided,)]
        if all(self._shapes.get(name) == shape for name, shape in shapes.items()):
            assert self._pipeline.for_model is not None
            self._pipeline: loop.Pipeline = self._pipeline.for_model(model)
        else:
            self._shapes = {}
            vars(self).pop("_pipeline", None)  # its memory comes first
            self._engine = self._engine_class(model.cell, model.cache)
            self._engine.prepare(model)
            configure_allocator(model.cell)
            self._pipeline, self._shapes = self._engine.pipeline(model), shapes
            for text in self._engine.warnings:
                warnings.warn(text, stacklevel=3)
        self._changes: dict[str, Any] = changes
        self._usual, self._cell = loop.cell_sources(model), model.cell

    def _sources(
        self, generator: torch.Generator, image: Image.Image | None, control: Image.Image | None
    ) -> loop.Sources:
        """As in diffusers, `image` is the control picture of a text-to-image ControlNet."""
        usual, cell = self._usual, self._cell
        if usual.init is None and control is None:
            image, control = None, image
        if (image and not usual.init) or (control and not usual.control):
            raise UsageError(
                "This pipeline takes no picture. Load it with init_image= or controlnet=."
            )
        size, scribble = (cell.width, cell.height), cell.controlnet == "scribble"
        return loop.Sources(
            generator,
            pictures.starting_picture(image, size) if image else usual.init,
            pictures.control_picture(control, size, scribble)[0] if control else usual.control,
        )
