"""Text to image: the one loop that every engine runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from PIL import Image

from tinydiffusion.models.schedulers import takes_generator
from tinydiffusion.models.sd import StableDiffusion
from tinydiffusion.models.stage import StageCall


class Timer(Protocol):
    def mark(self, stage: str) -> None:
        """Ends `stage`, which began at the previous mark."""

    def span(self, name: str) -> AbstractContextManager[None]:
        """Times one call inside a stage."""


class Untimed:
    def mark(self, stage: str) -> None:
        pass

    def span(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()


class Generation(NamedTuple):
    images: list[Image.Image]
    decoded: torch.Tensor  # the decoder's own output, where a NaN still shows


@dataclass(frozen=True)
class Pipeline:
    """What an engine loads and the worker measures."""

    generate: Callable[[str, Timer], Generation]
    stages: Mapping[str, StageCall]


def seeded_noise(model: StableDiffusion) -> tuple[torch.Tensor, torch.Generator]:
    """Drawn on the CPU in float32, so that it is the same on every device and in any precision."""
    generator = torch.Generator().manual_seed(model.cell.seed)
    return torch.randn(model.latent_shape, generator=generator), generator


def to_images(decoded: torch.Tensor) -> list[Image.Image]:
    pixels = ((decoded * 0.5 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)
    return [Image.fromarray(one) for one in pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()]


def text_to_image(model: StableDiffusion, stages: Mapping[str, StageCall], device: str) -> Pipeline:
    cell, tokenizer, scheduler = model.cell, model.tokenizer(), model.scheduler()
    stochastic = takes_generator(scheduler)

    def encode(prompt: str) -> torch.Tensor:
        texts = [cell.negative_prompt, prompt] if cell.guided else [prompt]
        ids = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids
        return stages["clip"](ids.to(device)).repeat_interleave(cell.batch_size, dim=0)

    def denoise(
        noise: torch.Tensor, text: torch.Tensor, generator: torch.Generator, timer: Timer
    ) -> torch.Tensor:
        scheduler.set_timesteps(cell.steps, device=device)
        latents = noise * scheduler.init_noise_sigma
        extra = {"generator": generator} if stochastic else {}
        for timestep in scheduler.timesteps:
            sample = torch.cat([latents, latents]) if cell.guided else latents
            sample = scheduler.scale_model_input(sample, timestep)
            exact_timestep = timestep.reshape(1).to(device, torch.float32, copy=True)
            with timer.span("network"):
                predicted = stages["unet"](sample, exact_timestep, text)
            if cell.guided:
                negative, positive = predicted.chunk(2)
                predicted = negative + cell.guidance * (positive - negative)
            with timer.span("scheduler"):
                latents = scheduler.step(predicted, timestep, latents, **extra)[0]
        return latents

    @torch.no_grad()
    def generate(prompt: str, timer: Timer) -> Generation:
        noise, generator = seeded_noise(model)
        noise = noise.to(device)
        timer.mark("prep")
        text = encode(prompt)
        timer.mark("clip")
        latents = denoise(noise, text, generator, timer)
        timer.mark("unet")
        decoded = stages["vae"](latents / model.scaling_factor)
        timer.mark("vae")
        images = to_images(decoded)
        timer.mark("serving")
        return Generation(images, decoded)

    return Pipeline(generate, stages)
