"""What a winner must keep to, and the words that say so."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tinydiffusion.errors import UsageError
from tinydiffusion.result import Result

MIN_PSNR_DB = 35.0
BUDGET = "10m"
# An example of each key, and its units.
_FORMS: dict[str, tuple[str, dict[str, int]]] = {
    "min_psnr": ("35", {"": 1, "db": 1}),
    "max_perceptual": ("0.1", {"": 1}),
    "max_memory": ("4GB", {"mb": 1, "mib": 1, "m": 1, "gb": 1024, "gib": 1024, "g": 1024}),
    "budget": (BUDGET, {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}),
}


@dataclass(frozen=True)
class Limits:
    min_psnr_db: float | None = None
    max_perceptual: float | None = None
    max_memory_mb: float | None = None

    @property
    def judge_images(self) -> bool:
        return self.min_psnr_db is not None or self.max_perceptual is not None

    def memory_fault(self, result: Result) -> str | None:
        if self.max_memory_mb is None or peak_mb(result) <= self.max_memory_mb:
            return None
        return f"{peak_mb(result):,.0f} MB is over max_memory={self.max_memory_mb:g}MB"

    def quality_fault(self, result: Result) -> str | None:
        """Of the worst prompt. What was not measured never passes."""
        quality = result.quality
        psnr_db, perceptual = (quality.psnr_db, quality.perceptual) if quality else (None, None)
        if self.min_psnr_db is not None:
            if psnr_db is None:
                return "its PSNR could not be measured"
            if psnr_db < self.min_psnr_db:
                return f"{psnr_db:.1f} dB is under min_psnr={self.min_psnr_db:g}"
        if self.max_perceptual is not None:
            if perceptual is None:
                return "its perceptual distance could not be measured"
            if perceptual > self.max_perceptual:
                return f"{perceptual:.3f} is over max_perceptual={self.max_perceptual:g}"
        return None

    def __str__(self) -> str:
        forms = {
            "min_psnr={:g}": self.min_psnr_db,
            "max_perceptual={:g}": self.max_perceptual,
            "max_memory={:g}MB": self.max_memory_mb,
        }
        return " ".join(form.format(value) for form, value in forms.items() if value is not None)


def peak_mb(result: Result) -> float:
    return result.peak_gpu_mb or result.peak_rss_mb or 0


def read_limit(key: str, text: str | None) -> float | None:
    """In dB, MB or seconds."""
    if not text:
        return None
    example, units = _FORMS[key]
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?|\.[0-9]+) ?([a-z]*)", text.lower())
    may_be_zero = key in ("min_psnr", "max_perceptual")
    if not match or match[2] not in units or not (may_be_zero or float(match[1])):
        raise UsageError(f"Cannot read {key}={text}. Write it as in {key}={example}.")
    if key == "max_perceptual" and float(match[1]) > 1:
        raise UsageError(
            f"max_perceptual={text} is outside 0 to 1. Write it as in {key}={example}."
        )
    return float(match[1]) * units[match[2]]
