"""The type of every config key, and the checks that turn one composed config into a `Cell`."""

from __future__ import annotations

import math
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import platformdirs
from omegaconf import MISSING

from tinydiffusion.cell import Cell
from tinydiffusion.config import sources
from tinydiffusion.config.prompts import BUILT_IN, read_prompts
from tinydiffusion.engines.base import engine_class
from tinydiffusion.errors import UsageError, unknown

CHOICES = {
    "precision": ("auto", "fp32", "fp16", "bf16", "int8"),
    "memory": ("normal", "low"),
    "part": ("pipeline", "unet", "attention"),
}
SIZE_MULTIPLE = 8
LIMITS = {
    "height": (8, 4096),
    "width": (8, 4096),
    "steps": (1, 999),
    "batch_size": (1, 256),
    "seed": (0, 2**63 - 1),
    "warmup": (0, 10_000),
    "runs": (1, 10_000),
    "rounds": (1, 1_000),
    "threads": (1, 4_096),
    "deep_cache": (1, 999),
    "strength": (0.001, 1),
    "refiner_strength": (0.001, 1),
    "guidance_until": (0.001, 1),
    "control_scale": (0.001, 10),
    "lora_scale": (-10, 10),
}
_PLAIN_ADD_ONS = (
    *("lpw", "t5", "strength", "control_scale", "lora_scale", "safety_checker"),
    *("refiner_strength", "deep_cache", "guidance_until"),
)
MAX_LCM_STEPS = 50  # the length of the schedule that it was distilled on


@dataclass
class Model:
    name: str = MISSING
    hub_id: str | None = None
    resolution: int = MISSING
    steps: int = MISSING
    guidance: float = MISSING
    prompts: list[str] | None = None


@dataclass
class Named:
    name: str = MISSING


@dataclass
class Scheduler(Named):
    accelerated: bool = False


@dataclass
class Resolution:
    size: int | None = None


@dataclass
class Tracking:
    enabled: bool = MISSING
    uri: str | None = None
    experiment: str = MISSING


@dataclass
class Settings:
    """The defaults, and what each key means, are in conf/config.yaml."""

    model: Model = field(default_factory=Model)
    engine: dict[str, Any] = field(default_factory=lambda: {"python": None})
    provider: Named = field(default_factory=Named)
    resolution: Resolution = field(default_factory=Resolution)
    scheduler: Scheduler = field(default_factory=Scheduler)
    weights: str = MISSING
    precision: str = MISSING
    height: int | None = None
    width: int | None = None
    steps: int | None = None
    guidance: float | None = None
    batch_size: int = MISSING
    seed: int = MISSING
    prompt: str | None = None
    negative_prompt: str = MISSING
    prompts_file: str | None = None
    lpw: bool = MISSING
    memory: str = MISSING
    init_image: str | None = None
    strength: float | None = None
    controlnet: str | None = None
    control_image: str | None = None
    control_scale: float = MISSING
    lora: str | None = None
    lora_scale: float = MISSING
    vae: str | None = None
    safety_checker: bool = MISSING
    refiner: str | None = None
    refiner_strength: float = MISSING
    t5: bool = MISSING
    deep_cache: int = MISSING
    guidance_until: float = MISSING
    part: str = MISSING
    profile: bool = MISSING
    warmup: int = MISSING
    runs: int = MISSING
    rounds: int = MISSING
    threads: int | None = None
    verify: bool = MISSING
    timeout: float | None = None
    label: str | None = None
    cache_dir: str | None = None
    tracking: Tracking = field(default_factory=Tracking)


def cache_folder(chosen: str | None) -> Path:
    default = platformdirs.user_cache_path("tinydiffusion", appauthor=False)
    return Path(chosen).expanduser().absolute() if chosen else default


def to_cell(settings: Settings) -> Cell:
    model = settings.model
    asked = [
        n for n in (settings.height, settings.width, settings.resolution.size) if n is not None
    ]
    side = asked[0] if asked else model.resolution
    options = dict(settings.engine)
    cell = Cell(
        model=model.name,
        hub_id=model.hub_id,
        weights=sources.weights(settings.weights),
        engine=options.pop("name"),
        engine_class=options.pop("_target_"),
        python=_interpreter(options.pop("python")),
        options=options,
        provider=settings.provider.name,
        precision=settings.precision,
        scheduler=settings.scheduler.name,
        height=side,
        width=side if settings.width is None else settings.width,
        native_size=not asked and settings.weights != "random" and settings.weights != "pretrained",
        steps=model.steps if settings.steps is None else settings.steps,
        guidance=model.guidance if settings.guidance is None else settings.guidance,
        batch_size=settings.batch_size,
        seed=settings.seed,
        prompts=_prompts(settings),
        negative_prompt=settings.negative_prompt,
        warmup=settings.warmup,
        runs=settings.runs,
        threads=settings.threads,
        verify=settings.verify,
        timeout=settings.timeout,
        cache_dir=str(cache_folder(settings.cache_dir)),
        accelerated=settings.scheduler.accelerated,
        memory=settings.memory,
        part=settings.part,
        profile=settings.profile,
        label=settings.label,
        init_image=sources.picture("init_image", settings.init_image),
        control_image=sources.picture("control_image", settings.control_image),
        controlnet=sources.add_on("controlnet", settings.controlnet, "scribble"),
        vae=sources.add_on("vae", settings.vae, "taesd"),
        refiner=sources.add_on("refiner", settings.refiner, "true", "model_index.json"),
        lora=sources.lora_files(settings.lora),
        **{name: getattr(settings, name) for name in _PLAIN_ADD_ONS},
    )
    if settings.height is None and settings.width is not None:  # an error should name the width
        check_numbers(replace(cell, height=SIZE_MULTIPLE), settings.rounds)
    check_numbers(cell, settings.rounds)
    for name, choices in CHOICES.items():
        if getattr(cell, name) not in choices:
            raise unknown(name, getattr(cell, name), choices)
    if (cell.part, cell.precision) == ("attention", "int8"):
        raise UsageError("part=attention has no precision=int8: attention is never quantised.")
    _check_options(cell)
    return cell


def check_numbers(cell: Cell, rounds: int = 1) -> None:
    for name, (low, high) in LIMITS.items():
        value = rounds if name == "rounds" else getattr(cell, name)
        if value is not None and not low <= value <= high:
            nearest = min(max(value, low), high)
            raise UsageError(
                f"{name}={value} is outside {low} to {high}. The nearest valid value is {nearest}."
            )
        if name in ("height", "width") and value % SIZE_MULTIPLE:
            below = value - value % SIZE_MULTIPLE
            raise UsageError(
                f"{name}={value} is not a multiple of {SIZE_MULTIPLE}. "
                f"The nearest valid values are {below} and {below + SIZE_MULTIPLE}."
            )
    if not 0 <= cell.guidance < math.inf:
        raise UsageError(f"guidance={cell.guidance} must be a number of 0 or more.")
    if cell.timeout is not None and not 0 < cell.timeout < math.inf:
        raise UsageError(f"timeout={cell.timeout} must be a positive number of seconds, or null.")
    if cell.scheduler == "lcm" and cell.steps > MAX_LCM_STEPS:
        raise UsageError(f"scheduler=lcm takes at most steps={MAX_LCM_STEPS}, not {cell.steps}.")


def _check_options(cell: Cell) -> None:
    try:
        accepted = engine_class(cell.engine_class).options
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"engine={cell.engine} names {cell.engine_class}: {error}.") from error
    for name, value in cell.options.items():
        if name not in accepted:
            raise unknown(f"option of engine={cell.engine}", name, [*accepted, "python"])
        kind = accepted[name]
        if isinstance(kind, tuple):
            if value not in kind:
                raise unknown(f"engine.{name}", value, kind)
        elif type(value) is not kind or (type(value) is int and value < 1):
            wanted = {bool: "true or false", int: "a whole number from 1"}.get(kind, kind.__name__)
            raise UsageError(f"engine.{name}={value} must be {wanted}.")


def _interpreter(value: object) -> str | None:
    if value is None:
        return None
    if found := shutil.which(Path(str(value)).expanduser()) or shutil.which(str(value)):
        return str(Path(found).absolute())  # resolving the link would leave its environment
    raise UsageError(f"engine.python={value} is not a program. Give an environment's python.")


def _prompts(settings: Settings) -> tuple[str, ...]:
    if settings.prompt is not None and settings.prompts_file is not None:
        raise UsageError("Give prompt or prompts_file, not both.")
    if settings.prompt is not None:
        return (settings.prompt,)
    if settings.prompts_file is not None:
        return read_prompts(Path(settings.prompts_file).expanduser())
    return tuple(settings.model.prompts or BUILT_IN)
