"""Figures and names as the pages write them."""

from __future__ import annotations

from collections.abc import Sequence

from tinydiffusion.analysis.groups import Group
from tinydiffusion.analysis.intervals import Ratio
from tinydiffusion.analysis.labels import machine_name
from tinydiffusion.analysis.table import number
from tinydiffusion.result import DIFFERENT, Quality

TIMES = "\N{MULTIPLICATION SIGN}"
STAGE_NAMES = {
    "clip": "CLIP",
    "unet": "UNet",
    "vae": "VAE",
    "controlnet": "ControlNet",
}


def stage_name(stage: str) -> str:
    return STAGE_NAMES.get(stage, stage.replace("_", " "))


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}" if amount == 1 else f"{amount:,} {noun}s"


def listed(names: Sequence[str], most: int = 3) -> str:
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def duration(ms: float) -> str:
    return f"{number(ms / 1000)} s" if ms >= 1000 else f"{number(ms)} ms"


def times(ratio: float) -> str:
    return f"{ratio:.2f}{TIMES}" if ratio < 100 else f"{ratio:,.0f}{TIMES}"


def span(ratio: Ratio) -> str:
    """Empty if there is no interval."""
    if ratio.low is None or ratio.high is None:
        return ""
    return f"{times(ratio.low)} to {times(ratio.high)}"


def quality_words(group: Group) -> tuple[str, str]:
    """With their tone. Noise looks like noise, so random weights get no verdict on looks."""
    quality = group.quality
    if quality is None:
        return "not verified", "doubt"
    if group.first.result.random_weights:
        return "noise: random weights", "doubt"
    return quality.words, "bad" if quality.words == DIFFERENT else "good"


def quality_figures(quality: Quality) -> str:
    perceptual = "" if quality.perceptual is None else f", perceptual {quality.perceptual:.3f}"
    return f"PSNR {quality.psnr_db:.1f} dB{perceptual}"


def describe_machine(group: Group) -> str:
    machine = group.machine
    if group.first.result.external:
        return f"{machine.get('label') or group.first.result.external} (external)"
    parts = filter(None, (machine.get("cpu"), (machine.get("gpu") or {}).get("name")))
    return f"{machine_name(machine)}: {', '.join(parts)}"
