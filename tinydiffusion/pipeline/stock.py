"""The stock diffusers pipeline, and our clock hooked onto a pipeline that owns its loop."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import diffusers
import torch

from tinydiffusion.models.adapters import pack
from tinydiffusion.models.architectures import tokenizer_of
from tinydiffusion.models.families import FLUX
from tinydiffusion.models.model import Model
from tinydiffusion.models.stage import StageCall
from tinydiffusion.models.weights.networks import DTYPES
from tinydiffusion.pipeline import loop
from tinydiffusion.pipeline.conditioning import encode
from tinydiffusion.pipeline.loop import Generation, Pipeline, Sources, Timer
from tinydiffusion.pipeline.parts import calls_alone

_INDEX_OPTIONS = ("force_zeros_for_empty_prompt", "requires_aesthetics_score")


class Stock(NamedTuple):
    base: Any
    refiner: Any = None
    checker: Any = None  # it runs after the pipeline, since only SD's own has a place for it

    def network(self, model: Model, stage: str) -> Any:
        if stage == "safety":
            return self.checker
        owner = self.refiner if stage.startswith("refiner") else self.base
        return getattr(owner, model.outlines[stage].network)


def load_stock(model: Model, device: str) -> Stock:
    base, refiner, checker = stock_pipeline(model, device), None, None
    if model.refiner:
        shared = {name: getattr(base, name) for name in ("text_encoder_2", "vae")}
        refiner = stock_pipeline(model.refiner, device, shared)
    if model.cell.safety_checker:
        checker = model.network("safety_checker", model.precision).to(device)
    return Stock(base, refiner, checker)


def stock_pipeline(model: Model, device: str, shared: Mapping[str, Any] | None = None) -> Any:
    names = [name for name in model.checkpoint.networks if name != "safety_checker"]
    task = "ControlNet" * ("controlnet" in names) + "Img2Img" * model.from_picture
    cls = getattr(diffusers, f"{model.family.pipeline}{task}Pipeline")
    accepted = list(inspect.signature(cls.__init__).parameters.values())[1:]
    parts: dict[str, Any] = {p.name: None for p in accepted if p.default is p.empty}
    parts |= {n: (shared or {}).get(n) or model.network(n, model.precision_of(n)) for n in names}
    parts |= {tokenizer_of(e.network): e.tokens.tokenizer for e in model.encoders.values()}
    parts["scheduler"] = model.at(accelerated=False).scheduler()
    options = {key: value for key, value in model.checkpoint.index.items() if key in _INDEX_OPTIONS}
    options |= {"requires_safety_checker": False, "add_watermarker": False}
    parts |= {p.name: options[p.name] for p in accepted if p.name in options}
    if model.precision_of("vae") != model.precision:  # it is in fp32 for good, and stays so
        parts["vae"].register_to_config(force_upcast=False)
    return cls(**parts).to(device)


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


def clocked(stock: Stock, model: Model, device: str) -> Pipeline:
    cell, dtype = model.cell, DTYPES[model.cell.precision]
    stages: dict[str, StageCall] = {
        name: model.adapt(name, stock.network(model, name)) for name in model.stages
    }
    if model.is_plain:  # Optimum's UNet takes its timestep only as a pipeline gives it: a scalar
        denoiser = stages["unet"]
        stages["unet"] = lambda sample, timestep, text: denoiser(sample, timestep[0], text)
    if cell.part != "pipeline":
        return calls_alone(model, stages, device)
    for pipeline, part in ((stock.base, model), (stock.refiner, model.refiner)):
        if part:
            pipeline.set_progress_bar_config(disable=True)
            vars(pipeline)["scheduler"] = part.scheduler()  # ours may be no diffusers class
    prepare_check = loop.safety_input(model) if stock.checker else None
    usual = loop.cell_sources(model)

    @torch.no_grad()
    def generate(prompt: str, timer: Timer, sources: Sources = usual) -> Generation:
        decoded: list[torch.Tensor] = []
        with _hooks(stock, model, timer, decoded):
            generator = sources.generator or loop.seeded(model)
            options = _start(model, sources, generator, device)
            timer.mark("prep")
            options |= _request(model, stages, prompt, device)
            if model.refiner:
                latents = stock.base(**options, generator=generator, output_type="latent").images
                timer.mark("unet")
                own = {name: stages[f"refiner_{name}"] for name in model.refiner.stages}
                options = _request(model.refiner, own, prompt, device) | {"image": latents}
            images = (stock.refiner or stock.base)(**options, generator=generator).images
            timer.mark("serving")
        if prepare_check is None:
            return Generation(images, decoded[0])
        pixels = prepare_check(images).to(device, dtype)
        flagged = stock.checker(pixels, decoded[0].clone())[1]
        generation = loop.blanked(images, decoded[0], flagged)
        timer.mark("safety")
        return generation

    return Pipeline(generate, stages, functools.partial(clocked, stock, device=device))


def _start(
    model: Model, sources: Sources, generator: torch.Generator, device: str
) -> dict[str, Any]:
    cell = model.cell
    options: dict[str, Any] = {}
    if sources.control:
        options["control_image" if sources.init else "image"] = sources.control
        options["controlnet_conditioning_scale"] = float(cell.control_scale)
    if not sources.init or sources.control or model.family.flow:
        options |= {"height": cell.height, "width": cell.width}
    if sources.init:
        return options | {"image": sources.init}
    noise = torch.randn(model.latent_shape, generator=generator).to(device, DTYPES[cell.precision])
    return options | {"latents": pack(noise) if model.family is FLUX else noise}


def _request(
    model: Model, stages: Mapping[str, StageCall], prompt: str, device: str
) -> dict[str, Any]:
    cell = model.cell
    options: dict[str, Any] = {"num_inference_steps": cell.steps, "guidance_scale": cell.guidance}
    if model.from_picture:
        options["strength"] = cell.strength
    if model.family.flow:
        options["max_sequence_length"] = model.t5_tokens
    if not cell.lpw:
        options |= {"prompt": prompt, "num_images_per_prompt": cell.batch_size}
        return options | ({"negative_prompt": cell.negative_prompt or None} if model.guided else {})
    text = encode(model, stages, prompt, device)  # diffusers has no weighted prompts of its own
    for name, rows in (("prompt_embeds", text.sequence), ("pooled_prompt_embeds", text.pooled)):
        if rows is not None:
            *negative, options[name] = rows.to(DTYPES[cell.precision]).split(cell.batch_size)
            options |= {f"negative_{name}": half for half in negative}
    return options


@contextmanager
def _hooks(stock: Stock, model: Model, timer: Timer, decoded: list[torch.Tensor]) -> Iterator[None]:
    dtype, base = DTYPES[model.cell.precision], stock.base

    def then_mark(stage: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if stage == "clip":  # an encoder that stays in fp32 hands that type on
            output = tuple(None if tensor is None else tensor.to(dtype) for tensor in output)
        timer.mark(stage)
        return output

    def spanning(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        with timer.span(name):
            return original(*args, **kwargs)

    def steer(original: Any, *args: Any, **kwargs: Any) -> Any:
        timer.mark("unet")
        return then_mark("controlnet", spanning, "controlnet_call", original, *args, **kwargs)

    def in_vae_type(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(tensor.to(DTYPES[model.precision_of("vae")]), *args, **kwargs)

    def decode(original: Any, *args: Any, **kwargs: Any) -> Any:
        timer.mark("refiner" if stock.refiner else "unet")
        output = then_mark("vae", in_vae_type, original, *args, **kwargs)
        decoded.append(output[0])
        return output

    def fp32_noise(original: Any, *args: Any, **kwargs: Any) -> Any:
        """Noise that is drawn in a half type is other noise."""
        wanted = kwargs.pop("dtype", None)
        return original(*args, **kwargs).to(wanted or torch.float32)

    partial = functools.partial
    hooks: list[tuple[Any, str, Any]] = [
        (base, "encode_prompt", partial(then_mark, "clip")),
        (getattr(base, model.family.denoiser), "forward", partial(spanning, "network")),
        (base.scheduler, "step", partial(spanning, "scheduler")),
        (base.vae, "decode", decode),
    ]
    if model.from_picture:
        hooks.append((base, "prepare_latents", partial(then_mark, "encode")))
        hooks.append((base.vae, "encode", in_vae_type))
    if model.cell.controlnet:
        hooks.append((base.controlnet, "forward", steer))
    if stock.refiner:
        hooks.append((stock.refiner.unet, "forward", partial(spanning, "refiner_call")))
        hooks.append((stock.refiner.scheduler, "step", partial(spanning, "refiner_step")))
    if dtype != torch.float32:
        hooks.append((torch, "randn", fp32_noise))
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(around(*hook))
        yield
