"""The type of every config key, and the checks that turn one composed config into a `Cell`."""

from __future__ import annotations

import math
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs
from omegaconf import MISSING

from tinydiffusion.cell import Cell
from tinydiffusion.cli.prompts import BUILT_IN, read_prompts
from tinydiffusion.engines.base import engine_class
from tinydiffusion.errors import UsageError, unknown
from tinydiffusion.models.checkpoint import NO_PICKLES
from tinydiffusion.models.hub import mirror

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
}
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
    memory: str = MISSING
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
        weights=_weights(settings.weights),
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
    )
    _check_numbers(cell, settings)
    for name, choices in CHOICES.items():
        if getattr(cell, name) not in choices:
            raise unknown(name, getattr(cell, name), choices)
    if (cell.part, cell.precision) == ("attention", "int8"):
        raise UsageError("part=attention has no precision=int8: attention is never quantised.")
    _check_options(cell)
    return cell


def _check_numbers(cell: Cell, settings: Settings) -> None:
    for name, (low, high) in LIMITS.items():
        value = settings.rounds if name == "rounds" else getattr(cell, name)
        if name == "height" and settings.height is None and settings.width is not None:
            continue  # it is the width's value, so the error should name the width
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


def _weights(value: str) -> str:
    """A local path comes out absolute, which is how the worker tells it from a hub id."""
    if value in ("pretrained", "random"):
        return value
    path = Path(value).expanduser().absolute()
    if path.suffix.lower() in (".ckpt", ".bin", ".pt", ".pth", ".pkl"):
        raise UsageError(f"weights={value}: {NO_PICKLES}")
    if value and path.is_dir():
        if not (path / "model_index.json").is_file():
            raise UsageError(
                f"weights={value} has no model_index.json. Give the top folder of a diffusers "
                "pipeline, or a .safetensors file."
            )
        return str(path)
    if path.suffix == ".safetensors":
        if not path.is_file():
            raise UsageError(f"weights={value}: there is no such file.")
        return str(path)
    if replacement := mirror(value):
        raise UsageError(
            f"{value} was withdrawn from the hub. Use its mirror, weights={replacement}, or "
            "weights=random."
        )
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", value, re.ASCII) or path.exists():
        raise UsageError(
            f"weights={value} is none of: pretrained, random, a hub id (owner/name), an existing "
            "diffusers folder, a .safetensors file."
        )
    return value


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
