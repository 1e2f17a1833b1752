"""One point of a sweep's grid: everything that a worker needs to measure it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tinydiffusion.files import digest, read_json, scrub, write_json

# Where and when a cell runs. These neither identify it nor appear in its result's config.
_CIRCUMSTANCES = ("cache_dir", "label", "timeout", "round", "engine_class", "native_size")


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
    label: str | None = None
    round: int = 0

    @property
    def guided(self) -> bool:
        """Whether the denoiser sees each latent twice. The threshold is the stock pipeline's."""
        return self.guidance > 1

    @property
    def config(self) -> dict[str, Any]:
        config = {k: v for k, v in asdict(self).items() if k not in _CIRCUMSTANCES}
        paths = {key: config[key] and scrub(config[key]) for key in ("weights", "python")}
        return config | paths | {"prompts": list(self.prompts)}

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
        fields = read_json(folder / "cell.json")
        return cls(**fields | {"prompts": tuple(fields["prompts"])})
