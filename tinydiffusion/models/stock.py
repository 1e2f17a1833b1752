"""The stock diffusers pipeline, and our clock hooked onto a pipeline that owns its loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tinydiffusion.models.architectures import NETWORKS
from tinydiffusion.models.loop import Generation, Pipeline, Timer, seeded_noise
from tinydiffusion.models.networks import ADAPTERS, DTYPES
from tinydiffusion.models.parts import calls_alone
from tinydiffusion.models.sd import NETWORK_OF, StableDiffusion
from tinydiffusion.models.stage import StageCall

_STOCHASTIC = ("EulerAncestralDiscreteScheduler", "LCMScheduler")


def stock_pipeline(model: StableDiffusion, device: str) -> Any:
    from diffusers import StableDiffusionPipeline

    pipeline = StableDiffusionPipeline(
        **{name: model.network(name, model.precision) for name in NETWORKS},
        tokenizer=model.tokenizer(),
        scheduler=model.at(accelerated=False).scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).to(device)
    if model.cell.accelerated:  # the constructor takes only diffusers' own classes
        vars(pipeline)["scheduler"] = model.scheduler()
    return pipeline


@contextmanager
def around(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, `owner.method(...)` is `wrapper(original, ...)`, with the same signature."""
    original, own = getattr(owner, method), method in vars(owner)
    setattr(owner, method, functools.wraps(original)(functools.partial(wrapper, original)))
    try:
        yield
    finally:
        if own:
            setattr(owner, method, original)
        else:
            delattr(owner, method)


def clocked(pipeline: Any, model: StableDiffusion, device: str) -> Pipeline:
    cell, dtype = model.cell, DTYPES[model.cell.precision]
    pipeline.set_progress_bar_config(disable=True)
    # A scheduler draws noise in its input's type, and half-precision noise is other noise.
    fp32_steps = dtype != torch.float32 and type(pipeline.scheduler).__name__ in _STOCHASTIC

    def generate(prompt: str, timer: Timer) -> Generation:
        decoded = []

        def encode(original: Any, *args: Any, **kwargs: Any) -> Any:
            embeddings = original(*args, **kwargs)
            timer.mark("clip")
            return embeddings

        def network(original: Any, *args: Any, **kwargs: Any) -> Any:
            with timer.span("network"):
                return original(*args, **kwargs)

        def step(original: Any, predicted: Any, timestep: Any, latents: Any, **kwargs: Any) -> Any:
            with timer.span("scheduler"):
                if not fp32_steps:
                    return original(predicted, timestep, latents, **kwargs)
                stepped = original(predicted.float(), timestep, latents.float(), **kwargs)
                return (stepped[0].to(dtype),)

        def decode(original: Any, *args: Any, **kwargs: Any) -> Any:
            timer.mark("unet")
            output = original(*args, **kwargs)
            timer.mark("vae")
            decoded.append(output[0])
            return output

        with ExitStack() as hooks:
            hooks.enter_context(around(pipeline, "encode_prompt", encode))
            hooks.enter_context(around(pipeline.unet, "forward", network))
            hooks.enter_context(around(pipeline.scheduler, "step", step))
            hooks.enter_context(around(pipeline.vae, "decode", decode))
            noise, generator = seeded_noise(model)
            noise = noise.to(device, dtype)
            timer.mark("prep")
            images = pipeline(
                prompt,
                negative_prompt=cell.negative_prompt,
                height=cell.height,
                width=cell.width,
                num_inference_steps=cell.steps,
                guidance_scale=cell.guidance,
                num_images_per_prompt=cell.batch_size,
                generator=generator,
                latents=noise,
            ).images
            timer.mark("serving")
        return Generation(images, decoded[0])

    stages: dict[str, StageCall] = {
        name: ADAPTERS[name](getattr(pipeline, NETWORK_OF[name])) for name in model.stages
    }
    denoiser = stages["unet"]  # Optimum's takes its timestep only as a pipeline gives it: a scalar
    stages["unet"] = lambda sample, timestep, text: denoiser(sample, timestep[0], text)
    return (
        Pipeline(generate, stages)
        if cell.part == "pipeline"
        else calls_alone(model, stages, device)
    )
