"""The denoising loop that every engine runs, for every family."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tinydiffusion.models.families import FLUX, SDXL
from tinydiffusion.models.model import Model
from tinydiffusion.models.ports import variant
from tinydiffusion.models.schedulers import resolution_shift, takes_generator
from tinydiffusion.models.stage import StageCall
from tinydiffusion.pipeline.conditioning import Text

if TYPE_CHECKING:
    from tinydiffusion.pipeline.loop import Timer


class Denoising:
    def __init__(self, model: Model, stages: Mapping[str, StageCall], device: str) -> None:
        self.model, self.cell, self.stages, self.device = model, model.cell, stages, device
        self.scheduler = model.scheduler()
        self.stochastic = takes_generator(self.scheduler)
        refines = model.follows_a_base
        self.spans = ("refiner_call", "refiner_step") if refines else ("network", "scheduler")

    def __call__(
        self,
        start: Tensor,
        text: Text,
        control: Tensor | None,
        generator: torch.Generator,
        timer: Timer,
    ) -> Tensor:
        """`start` is noise, or for image-to-image the picture's latents."""
        cell, scheduler, guided = self.cell, self.scheduler, self.model.guided
        timesteps = self._timesteps()
        latents = self._first_latents(start, timesteps, generator)
        given = self._given(text)
        guided_calls = len(timesteps) - self.model.calls + cell.guided_steps(self.model.calls)
        options = {"generator": generator} if self.stochastic else {}
        deep: Tensor | None = None
        for call, timestep in enumerate(timesteps):
            if guided and call == guided_calls:
                guided, rest = False, slice(cell.batch_size, None)
                given = [tensor[rest] for tensor in given]
                control, deep = (None if t is None else t[rest] for t in (control, deep))
            sample = torch.cat([latents, latents]) if guided else latents
            if not self.model.family.flow:
                sample = scheduler.scale_model_input(sample, timestep)
            inputs = [sample, timestep.reshape(1).to(self.device, torch.float32, copy=True), *given]
            if control is not None:
                steer = self.stages[variant(self.model, "controlnet", text.chunks, guided)]
                timer.mark("unet")
                with timer.span("controlnet_call"):
                    inputs.append(steer(*inputs, control).mul_(cell.control_scale))
                timer.mark("controlnet")
            shallow = call % cell.deep_cache > 0
            network = self.stages[variant(self.model, "unet", text.chunks, guided, shallow)]
            with timer.span(self.spans[0]):
                predicted = network(*inputs, deep) if shallow else network(*inputs)
            if cell.deep_cache > 1 and not shallow:
                predicted, deep = predicted.tensor_split([sample.shape[1]], dim=1)
            if guided:
                negative, positive = predicted.chunk(2)
                predicted = negative + cell.guidance * (positive - negative)
            with timer.span(self.spans[1]):
                latents = scheduler.step(predicted, timestep, latents, **options)[0]
        return latents

    def _timesteps(self) -> Tensor:
        model, scheduler, steps = self.model, self.scheduler, self.cell.steps
        options: dict[str, Any] = {}
        if model.family is FLUX:
            options["sigmas"] = np.linspace(1, 1 / steps, steps)
        if model.family.flow and scheduler.config.get("use_dynamic_shifting"):
            patches = model.latent_shape[2] * model.latent_shape[3] // 4
            options["mu"] = resolution_shift(scheduler.config, patches)
        scheduler.set_timesteps(steps, device=self.device, **options)
        if (model.from_picture or model.family is FLUX) and hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(model.skipped_steps * scheduler.order)
        return scheduler.timesteps[model.skipped_steps * scheduler.order :]

    def _first_latents(
        self, start: Tensor, timesteps: Tensor, generator: torch.Generator
    ) -> Tensor:
        model, scheduler = self.model, self.scheduler
        if not model.from_picture:
            return start if model.family.flow else start * scheduler.init_noise_sigma
        noise = torch.randn(model.latent_shape, generator=generator).to(self.device)
        start, first = start.expand_as(noise), timesteps[:1].repeat(len(noise))
        if model.family.flow:
            return scheduler.scale_noise(start, first, noise)
        return scheduler.add_noise(start, noise, first)

    def _given(self, text: Text) -> list[Tensor]:
        """The inputs that stay the same from step to step."""
        model = self.model
        given = [text.sequence, *([] if text.pooled is None else [text.pooled])]
        if model.family is SDXL:
            rows = [model.time_ids(negative) for negative in [True] * model.guided + [False]]
            given.append(text.sequence.new_tensor(rows).repeat_interleave(self.cell.batch_size, 0))
        if model.embeds_guidance:
            given.append(text.sequence.new_tensor([self.cell.guidance]))
        return given
