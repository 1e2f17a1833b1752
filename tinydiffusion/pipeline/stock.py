"""The stock diffusers pipeline, and our clock hooked onto a pipeline that owns its loop."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import diffusers
import torch

from tinydiffusion.errors import Unsupported
from tinydiffusion.models.architectures import tokenizer_of
from tinydiffusion.models.model import Model
from tinydiffusion.models.stage import StageCall
from tinydiffusion.models.weights import library
from tinydiffusion.models.weights.networks import DTYPES
from tinydiffusion.pipeline import loop
from tinydiffusion.pipeline.conditioning import Text, encode
from tinydiffusion.pipeline.denoising import Generators, OnStep
from tinydiffusion.pipeline.loop import Generation, Pipeline, Sources, Timer
from tinydiffusion.pipeline.parts import calls_alone

_INDEX_OPTIONS = ("force_zeros_for_empty_prompt", "requires_aesthetics_score")


class Stock(NamedTuple):
    base: Any
    refiner: Any = None
    checker: Any = None  # it runs after the pipeline, since only SD's own has a place for it
    scheduler: Any = None  # as it was loaded, whichever a later request puts in its place
    refiner_scheduler: Any = None
    warnings: tuple[str, ...] = ()  # the libraries', about the weights

    def network(self, model: Model, stage: str) -> Any:
        if stage == "safety":
            return self.checker
        owner = self.refiner if stage.startswith("refiner") else self.base
        return getattr(owner, model.outlines[stage].network)

    @property
    def networks(self) -> list[torch.nn.Module]:
        parts = [self.checker, *self.base.components.values()]
        if self.refiner:
            parts += self.refiner.components.values()
        return list(dict.fromkeys(part for part in parts if isinstance(part, torch.nn.Module)))


def load_stock(model: Model, device: str) -> Stock:
    with library.loading() as warnings:
        base, refiner, checker = stock_pipeline(model, device), None, None
        if model.refiner:
            shared = {n: getattr(base, n) for n in ("text_encoder_2", "tokenizer_2", "vae")}
            refiner = stock_pipeline(model.refiner, device, shared)
        if model.cell.safety_checker:
            checker = _network(model, "safety_checker").to(device)
    heard = tuple(dict.fromkeys(warnings))
    return Stock(base, refiner, checker, base.scheduler, refiner and refiner.scheduler, heard)


def stock_pipeline(model: Model, device: str, shared: Mapping[str, Any] | None = None) -> Any:
    """As `from_pretrained` gives it, all in the cell's precision and with no casts of ours."""
    checkpoint, task = model.checkpoint, ""
    if "controlnet" in checkpoint.networks:
        task += "ControlNet"
    if model.from_picture:
        task += "Img2Img"
    cls = getattr(diffusers, f"{model.family.pipeline}{task}Pipeline")
    with library.LOADING:
        parts = dict(shared or {})
        for name in checkpoint.networks:
            if name not in parts and name != "safety_checker":
                parts[name] = _network(model, name)
        if checkpoint.folder:
            return library.load_pipeline(cls, checkpoint.folder, parts).to(device)
        return _assembled(cls, model, parts).to(device)


def _network(model: Model, name: str) -> Any:
    checkpoint = model.checkpoint
    if checkpoint.is_onnx:
        raise Unsupported(
            "These weights are ONNX, and this engine needs torch's. Use engine=ort, or a "
            "diffusers folder."
        )
    return library.load_network(
        checkpoint.component(name), checkpoint.networks[name], model.precision
    )


def _assembled(cls: Any, model: Model, networks: Mapping[str, Any]) -> Any:
    """Random weights have no pipeline folder for diffusers to read."""
    accepted = list(inspect.signature(cls.__init__).parameters.values())[1:]
    parts: dict[str, Any] = {p.name: None for p in accepted if p.default is p.empty}
    parts |= {tokenizer_of(e.network): e.tokens.tokenizer for e in model.encoders.values()}
    parts["scheduler"] = model.at(accelerated=False).scheduler()
    options = {key: value for key, value in model.checkpoint.index.items() if key in _INDEX_OPTIONS}
    options |= {"requires_safety_checker": False, "add_watermarker": False}
    parts |= {p.name: options[p.name] for p in accepted if p.name in options}
    return cls(**parts | dict(networks))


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
    cell, dtype = model.cell, DTYPES[model.precision]
    stages = {name: _stage_call(stock, model, name) for name in model.stages}
    if model.is_plain:  # Optimum's UNet takes its timestep only as a pipeline gives it: a scalar
        denoiser = stages["unet"]
        stages["unet"] = lambda sample, timestep, text: denoiser(sample, timestep[0], text)
    if cell.part != "pipeline":
        return calls_alone(model, stages, device)
    scheduler = _scheduler(model, stock.scheduler)
    stock.base.set_progress_bar_config(disable=True)
    if model.refiner:
        vars(stock.refiner)["scheduler"] = _scheduler(model.refiner, stock.refiner_scheduler)
        stock.refiner.set_progress_bar_config(disable=True)
    prepare_check = loop.safety_input(model) if stock.checker else None
    usual = loop.cell_sources(model)

    @torch.no_grad()
    def generate(prompt: str, timer: Timer, sources: Sources = usual) -> Generation:
        decoded: list[torch.Tensor] = []
        # Past `register_to_config`, since our accelerated scheduler is no diffusers class.
        vars(stock.base)["scheduler"] = sources.scheduler or scheduler
        watch = {"callback_on_step_end": _callback(sources.on_step)} if sources.on_step else {}
        with _hooks(stock, model, timer, decoded):
            generator = sources.generator or loop.seeded(model)
            options = _start(model, sources, generator, device)
            timer.mark("prep")
            options |= _request(model, stages, prompt, device, sources.text) | watch
            if model.refiner:
                latents = stock.base(**options, generator=generator, output_type="latent").images
                timer.mark("unet")
                own = {name: stages[f"refiner_{name}"] for name in model.refiner.stages}
                options = _request(model.refiner, own, prompt, device, sources.refiner_text)
                options |= {"image": latents} | watch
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


def _stage_call(stock: Stock, model: Model, stage: str) -> StageCall:
    """One network alone, for checking it against the reference."""
    network = stock.network(model, stage)
    if model.outlines[stage].network != "vae" or model.precision_of("vae") == model.precision:
        return model.adapt(stage, network)

    def upcast(*inputs: torch.Tensor) -> Any:
        """As SDXL's pipelines do around each use of the VAE."""
        try:
            return model.adapt(stage, network.to(dtype=torch.float32))(*inputs)
        finally:
            network.to(dtype=DTYPES[model.precision])

    return upcast


def _scheduler(model: Model, loaded: Any) -> Any:
    """The checkpoint's, unless the request changes it."""
    cell = model.cell
    changed = cell.scheduler != "default" or cell.prediction_type or cell.zero_snr is not None
    if changed or cell.accelerated or loaded is None or not model.checkpoint.folder:
        return model.scheduler()
    return copy.deepcopy(loaded)


def _callback(on_step: OnStep) -> Callable[..., dict[str, Any]]:
    def callback(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        steps = getattr(pipe, "num_timesteps", len(pipe.scheduler.timesteps))
        latents, pipe._interrupt = on_step(step, steps, timestep, tensors["latents"])
        return {"latents": latents}

    return callback


def _start(model: Model, sources: Sources, generator: Generators, device: str) -> dict[str, Any]:
    cell = model.cell
    options: dict[str, Any] = {}
    if sources.control:
        options["control_image" if sources.init else "image"] = sources.control
        options["controlnet_conditioning_scale"] = float(cell.control_scale)
    if not sources.init or sources.control or model.family.sized_img2img:
        options |= {"height": cell.height, "width": cell.width}
    if sources.init:
        return options | {"image": sources.init}
    noise = loop.first_noise(model, sources, generator).to(device, DTYPES[model.precision])
    return options | {"latents": model.family.pack(noise)}


def _request(
    model: Model, stages: Mapping[str, StageCall], prompt: str, device: str, text: Text | None
) -> dict[str, Any]:
    cell = model.cell
    options: dict[str, Any] = {"num_inference_steps": cell.steps, "guidance_scale": cell.guidance}
    if model.from_picture:
        options["strength"] = cell.strength
    options |= model.stock_options
    if not cell.lpw and text is None:
        options |= {"prompt": prompt, "num_images_per_prompt": cell.batch_size}
        return options | ({"negative_prompt": cell.negative_prompt or None} if model.guided else {})
    text = text or encode(model, stages, prompt, device)  # diffusers has no weighted prompts
    for name, rows in (("prompt_embeds", text.sequence), ("pooled_prompt_embeds", text.pooled)):
        if rows is not None:
            *negative, options[name] = rows.to(DTYPES[model.precision]).split(cell.batch_size)
            options |= {f"negative_{name}": half for half in negative}
    return options


@contextmanager
def _hooks(stock: Stock, model: Model, timer: Timer, decoded: list[torch.Tensor]) -> Iterator[None]:
    dtype, base = DTYPES[model.precision], stock.base
    last = stock.refiner or base
    loop_ended: list[bool] = []

    def then_mark(stage: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        timer.mark(stage)
        return output

    def spanning(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        with timer.span(name):
            return original(*args, **kwargs)

    def steer(original: Any, *args: Any, **kwargs: Any) -> Any:
        timer.mark("unet")
        return then_mark("controlnet", spanning, "controlnet_call", original, *args, **kwargs)

    def with_text_model(original: Any, *args: Any, **kwargs: Any) -> Any:
        """For clip_skip, SD's pipelines read an attribute that transformers has dropped."""
        norm = base.text_encoder.final_layer_norm
        base.text_encoder.text_model = SimpleNamespace(final_layer_norm=norm)
        try:
            return original(*args, **kwargs)
        finally:
            del base.text_encoder.text_model

    def after_the_loop(original: Any, *args: Any, **kwargs: Any) -> Any:
        """SDXL's cast of its VAE to fp32 is part of decoding."""
        if not loop_ended:
            timer.mark("refiner" if stock.refiner else "unet")
            loop_ended.append(True)
        return original(*args, **kwargs)

    def decode(original: Any, *args: Any, **kwargs: Any) -> Any:
        output = then_mark("vae", after_the_loop, original, *args, **kwargs)
        decoded.append(output[0])
        return output

    def fp32_noise(original: Any, *args: Any, **kwargs: Any) -> Any:
        """Noise that is drawn in fp16 or bf16 is other noise."""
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
    if hasattr(last, "upcast_vae"):
        hooks.append((last, "upcast_vae", after_the_loop))
    if model.cell.clip_skip and hasattr(base.text_encoder, "final_layer_norm"):
        hooks.append((base, "encode_prompt", with_text_model))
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
