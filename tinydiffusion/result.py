"""What a cell measured: `result.json`. docs/results.md describes every field."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from tinydiffusion.cell import Cell
from tinydiffusion.errors import UsageError
from tinydiffusion.files import read_json, scrub, write_json

FORMAT = 1
STAGES = ("prep", "clip", "unet", "vae", "serving")
Status = Literal["ok", "failed", "unsupported"]


@dataclass(frozen=True, kw_only=True)
class Result:
    format: int = FORMAT
    status: Status
    error: str | None = None
    cell_id: str
    round: int
    finished_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat("T", "seconds"))
    config: dict[str, Any]
    warnings: list[str] = field(default_factory=list)
    prompt_truncated: bool | None = None
    denoiser_calls: int | None = None
    samples_ms: dict[str, list[float]] = field(default_factory=dict)
    loop_samples_ms: dict[str, list[float]] = field(default_factory=dict)
    stats_ms: dict[str, dict[str, float | None]] = field(default_factory=dict)
    unet_it_per_s: float | None = None
    images_per_s: float | None = None
    compute: dict[str, Any] = field(default_factory=dict)
    setup_s: dict[str, float] = field(default_factory=dict)
    built: list[str] = field(default_factory=list)
    peak_rss_mb: float | None = None
    memory: dict[str, Any] = field(default_factory=dict)
    gpu_energy_j: float | None = None
    fidelity: dict[str, Any] | None = None
    runtime: dict[str, Any] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def without_timings(cls, cell: Cell, status: Status, error: str, **known: Any) -> Result:
        known.setdefault("config", cell.config)
        return cls(status=status, error=scrub(error), cell_id=cell.id, round=cell.round, **known)

    @property
    def random_weights(self) -> bool:
        return bool(self.config["weights"] == "random")

    def median_ms(self, name: str) -> float | None:
        return self.stats_ms.get(name, {}).get("median")

    def save(self, folder: Path) -> None:
        write_json(folder / "result.json", asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Result:
        stored = read_json(folder / "result.json")
        if stored["format"] > FORMAT:
            raise UsageError(
                f"{folder} holds a result of format {stored['format']}, and this version reads up "
                f"to {FORMAT}. Upgrade tinydiffusion."
            )
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})


def summarise(samples: Sequence[float]) -> dict[str, float | None]:
    several = len(samples) > 1
    return {
        "mean": statistics.fmean(samples),
        "std": statistics.stdev(samples) if several else None,
        "median": statistics.median(samples),
        "p90": statistics.quantiles(samples, n=10, method="inclusive")[8]
        if several
        else samples[0],
    }
