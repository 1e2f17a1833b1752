"""One point of a sweep's grid: everything that a worker needs to measure it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from tinydiffusion.files import anonymous, digest, read_json, write_json

# Where and when a cell runs. These neither identify it nor appear in its result's config.
_CIRCUMSTANCES = ("cache_dir", "label", "timeout", "round", "engine_class", "native_size")
# Each is off at its default. The lossy ones trade fidelity for speed.
LOSSY = ("deep_cache", "guidance_until")
ADD_ONS = ("lpw", "init_image", "controlnet", "lora", "vae", "safety_checker", "refiner", *LOSSY)
_PATHS = ("weights", "python", "init_image", "control_image", "controlnet", "vae", "refiner")


@dataclass(frozen=True)
class Cell:
    model: str
    hub_id: str | None
    weights: str
    engine: str
    engine_class: str
    options: dict[str, Any]  # the engine's own keys
    python: str | None  # the worker's interpreter; None is the driver's
    provider: str
    precision: str
    scheduler: str
    height: int
    width: int
    native_size: bool  # no size was asked for, so the checkpoint's own size wins
    steps: int
    guidance: float
    batch_size: int
    seed: int
    prompts: tuple[str, ...]
    negative_prompt: str
    warmup: int
    runs: int
    threads: int | None
    verify: bool
    timeout: float | None
    cache_dir: str
    accelerated: bool = False  # the scheduler
    memory: str = "normal"
    part: str = "pipeline"  # what is timed
    profile: bool = False
    lpw: bool = False
    t5: bool = True
    init_image: str | None = None
    strength: float | None = None
    controlnet: str | None = None
    control_image: str | None = None
    control_scale: float = 1.0
    lora: tuple[str, ...] = ()
    lora_scale: float = 1.0
    vae: str | None = None
    safety_checker: bool = False
    refiner: str | None = None
    refiner_strength: float = 0.3
    deep_cache: int = 1
    guidance_until: float = 1.0
    label: str | None = None
    round: int = 0

    @property
    def add_ons(self) -> str:
        """The keys of those that are on."""
        return ", ".join(name for name in ADD_ONS if getattr(self, name) != DEFAULTS[name])

    @property
    def lossy(self) -> str:
        return lossy_options(vars(self))

    def without_add_ons(self) -> Cell:
        return replace(self, **{name: DEFAULTS[name] for name in (*ADD_ONS, "strength")})

    def guided_steps(self, steps: int) -> int:
        """How many of the steps that run keep their guidance."""
        return max(1, math.ceil(round(steps * self.guidance_until, 6)))

    @property
    def config(self) -> dict[str, Any]:
        config = {k: v for k, v in asdict(self).items() if k not in _CIRCUMSTANCES}
        paths = {key: config[key] and anonymous(config[key]) for key in _PATHS}
        return (
            config | paths | {"prompts": list(self.prompts), "lora": [*map(anonymous, self.lora)]}
        )

    @property
    def id(self) -> str:
        """The same for the same request, in every round, sweep and machine."""
        return digest(self.config)

    def prompt(self, run: int) -> str:
        return self.prompts[run % len(self.prompts)]

    def save(self, folder: Path) -> None:
        write_json(folder / "cell.json", asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Cell:
        stored = read_json(folder / "cell.json")
        return cls(**stored | {key: tuple(stored.get(key, ())) for key in ("prompts", "lora")})


DEFAULTS: dict[str, Any] = {f.name: f.default for f in fields(Cell) if f.default is not MISSING}


def lossy_options(config: Mapping[str, Any]) -> str:
    """Those that are on, as overrides."""
    on = (name for name in LOSSY if config.get(name, DEFAULTS[name]) != DEFAULTS[name])
    return " ".join(f"{name}={config[name]:g}" for name in on)
