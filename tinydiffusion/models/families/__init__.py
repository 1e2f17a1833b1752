"""How the kinds of pipeline differ, and which requests each can take. Needs no torch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinydiffusion.cell import Cell
from tinydiffusion.errors import Unsupported
from tinydiffusion.files import read_json
from tinydiffusion.models.architectures import ADD_ONS, bundled

_NOISE_SCHEDULERS = ("ddim", "pndm", "dpms", "lmsd", "euler", "euler_a", "unipc", "lcm")


@dataclass(frozen=True)
class Family:
    name: str
    pipeline: str  # how the names of its diffusers pipelines begin
    encoders: dict[str, str]  # the network of each text stage
    strength: float  # the default of its image-to-image pipeline
    denoiser: str = "unet"
    schedulers: tuple[str, ...] = _NOISE_SCHEDULERS
    size_multiple: int = 8
    half: str = "fp16"

    @property
    def flow(self) -> bool:
        """A transformer with joint attention, trained by flow matching."""
        return self.denoiser == "transformer"

    def skipped_steps(self, steps: int, strength: float) -> int:
        """Image-to-image starts this far in. The two kinds of pipeline round differently."""
        return int(steps - steps * strength) if self.flow else steps - int(steps * strength)


_CLIPS = {"clip": "text_encoder", "clip_2": "text_encoder_2"}
SD = Family("SD 1.x and 2.x", "StableDiffusion", {"clip": "text_encoder"}, 0.8)
SDXL = Family("SDXL", "StableDiffusionXL", _CLIPS, 0.3)
SD3 = Family(
    "SD3",
    "StableDiffusion3",
    _CLIPS | {"t5": "text_encoder_3"},
    0.6,
    "transformer",
    ("euler", "dpms", "unipc"),
    16,
    "bf16",
)
FLUX = Family(
    "FLUX",
    "Flux",
    {"clip": "text_encoder", "t5": "text_encoder_2"},
    0.6,
    "transformer",
    ("euler",),
    16,
    "bf16",
)
_BY_CLASS = {
    f"{family.pipeline}{task}Pipeline": family
    for family in (SD, SDXL, SD3, FLUX)
    for task in ("", "Img2Img")
} | {"OnnxStableDiffusionPipeline": SD, "ORTStableDiffusionPipeline": SD}


def family_of(index: dict[str, Any]) -> Family:
    """`index` is a pipeline's `model_index.json`."""
    name = str(index.get("_class_name"))
    if name not in _BY_CLASS:
        raise Unsupported(f"These weights are a {name}. Only SD 1.x, 2.x, XL, 3 and FLUX run.")
    return _BY_CLASS[name]


def known_index(cell: Cell) -> dict[str, Any] | None:
    """The checkpoint's `model_index.json`, if that can be had without a download."""
    path = Path(cell.weights)
    if cell.weights in ("pretrained", "random") or path.suffix == ".safetensors":
        with suppress(KeyError):
            return bundled(cell.model)["index"]
    elif path.is_absolute():
        with suppress(OSError, ValueError, TypeError):
            return dict(read_json(path / "model_index.json"))
    return None


def expected_family(cell: Cell) -> Family:
    """For a hub id, `model` stands in until the download."""
    with suppress(KeyError):
        return _BY_CLASS[(known_index(cell) or bundled(cell.model)["index"])["_class_name"]]
    return SD


def starts_from_a_picture(cell: Cell, index: dict[str, Any]) -> bool:
    return bool(cell.init_image or index.get("requires_aesthetics_score"))


def check_request(cell: Cell, index: dict[str, Any]) -> None:
    """Raises `Unsupported`, with what would do instead, unless this pipeline can take the cell."""
    family, from_picture = family_of(index), starts_from_a_picture(cell, index)
    schedulers = ("euler",) if family.flow and from_picture else family.schedulers
    if cell.scheduler not in ("default", *schedulers):
        task = " for image-to-image" * (schedulers != family.schedulers)
        raise Unsupported(
            f"{family.name} cannot take scheduler={cell.scheduler}. It takes{task}: default, "
            f"{', '.join(schedulers)}."
        )
    step = family.size_multiple
    for name, value in (("height", cell.height), ("width", cell.width)):
        if value % step:
            nearest = [str(size) for size in (value // step * step, value // step * step + step)]
            raise Unsupported(
                f"{family.name} needs a {name} that is a multiple of {step}, not {value}. The "
                f"nearest valid values are {' and '.join(n for n in nearest if n != '0')}."
            )
    if from_picture:
        _check_strength(family, cell.steps, "strength", cell.strength or family.strength)
    elif cell.strength is not None:
        raise Unsupported("strength applies to image-to-image. Add init_image=, or leave it out.")
    if cell.refiner:
        if family is not SDXL or index.get("requires_aesthetics_score"):
            raise Unsupported("refiner= follows an SDXL base model. Add model=sdxl.")
        _check_strength(family, cell.steps, "refiner_strength", cell.refiner_strength)
    for refused, reason in _refusals(cell, family):
        if refused:
            raise Unsupported(reason)


def _refusals(cell: Cell, family: Family) -> list[tuple[object, str]]:
    unets = "Use an SD 1.x, 2.x or XL model."
    scribble = cell.controlnet == "scribble" and cell.weights == "pretrained"
    base = ADD_ONS["controlnet_scribble"]["base_model"]
    return [
        (family.flow and cell.controlnet, f"controlnet= needs a UNet. {unets}"),
        (family.flow and cell.deep_cache > 1, f"deep_cache needs a UNet. {unets}"),
        (family.flow and cell.part == "attention", f"part=attention needs a UNet. {unets}"),
        (family is FLUX and not cell.t5, "FLUX reads its prompt through T5. Leave t5=false out."),
        (
            family is FLUX and cell.guidance_until < 1,
            "FLUX has no second guidance pass for guidance_until to drop. Leave it out.",
        ),
        (
            scribble and cell.model != base,
            f"controlnet=scribble was trained for model={base}. Use that, give the hub id or "
            "folder of a ControlNet for this model, or add weights=random.",
        ),
        (
            cell.controlnet and cell.deep_cache > 1,
            "deep_cache skips the layers that a ControlNet steers. Use one or the other.",
        ),
        (
            cell.safety_checker and cell.weights == "random",
            "safety_checker=true needs real weights. Leave out one of it and weights=random.",
        ),
        (
            cell.lossy and cell.part != "pipeline",
            f"{cell.lossy} changes the whole loop, so it needs part=pipeline.",
        ),
    ]


def _check_strength(family: Family, steps: int, name: str, strength: float) -> None:
    if family.skipped_steps(steps, strength) >= steps:
        raise Unsupported(
            f"steps={steps} at {name}={strength:g} leaves no step to run. Raise one of them until "
            "their product is at least 1."
        )
