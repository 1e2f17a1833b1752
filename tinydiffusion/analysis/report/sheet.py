"""The contact sheet: each cell's images beside the reference's, the worst first."""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageChops, ImageOps

from tinydiffusion.analysis.groups import Group, Stored
from tinydiffusion.analysis.report import words
from tinydiffusion.analysis.report.rendering import File
from tinydiffusion.analysis.report.tables import Value, image_value
from tinydiffusion.result import DIFFERENT, IDENTICAL, PromptFigures, Quality, Result

MAX_STRIPS = 400  # on one page, which must fit in a mail
SIDE = 160
FULL_SCALE = 32  # the difference, of 255, that the map shows at its darkest
MAP_NOTE = f"The map is pale where they agree, and darkest from {FULL_SCALE} levels of 255 apart."


class Strip(NamedTuple):
    """An image, its reference and their difference, side by side; or the image alone."""

    file: File
    compared: bool
    prompt: str
    verdict: Value


class Contact(NamedTuple):
    label: str
    engine: str
    verdict: Value
    strips: list[Strip]
    left_out: int  # prompts that there was no room for
    open: bool


def contact_sheet(
    names: Mapping[Group, str], winner: Group | None, per_cell: int, prefix: str
) -> list[Contact]:
    """The winner's and the worst cell's are open."""
    sheet: list[Contact] = []
    for cell in sorted(names, key=lambda one: _badness(one.quality), reverse=True):
        member = max(cell.members, key=_rank_of_round)
        if member.folder is None:
            continue
        compared = worst_first(member.result)
        strips: list[Strip | None] = []
        for figures in compared[:per_cell]:
            files = (member.folder / figures["image"], member.folder / figures["reference_image"])
            verdict = _verdict(Quality.of(figures), member.result.random_weights)
            name = f"{prefix}-{len(sheet):03d}-{len(strips):02d}"
            strips.append(strip(name, files, figures["prompt"], verdict))
        if not compared:
            name, prompt = f"{prefix}-{len(sheet):03d}-00", next(iter(cell.config["prompts"]), "")
            strips.append(strip(name, [member.folder / "images/000.png"], prompt, Value("")))
        if shown := [one for one in strips if one]:
            left_out, is_open = max(0, len(compared) - per_cell), not sheet or cell is winner
            engine = cell.config["engine"]
            sheet.append(Contact(names[cell], engine, image_value(cell), shown, left_out, is_open))
    return sheet


def worst_first(result: Result) -> list[PromptFigures]:
    """Against the fixed reference, if the cell has one."""
    compared = result.compared_images(fixed=bool(result.quality and result.quality.fixed))
    return sorted(compared, key=lambda one: _badness(Quality.of(one)), reverse=True)


def strip(name: str, files: Sequence[Path], prompt: str, verdict: Value) -> Strip | None:
    """None if the first file is missing or damaged, which must not cost the whole page."""
    first, *rest = map(_read, files)
    if first is None:
        return None
    images = [first]
    if rest and rest[0] and rest[0].size == first.size:
        images += [rest[0], _difference_map(first, rest[0])]
    reduced = max(first.size) > SIDE
    for image in images:
        image.thumbnail((SIDE, SIDE))
    width, height = first.size
    gap = max(1, width // 40)
    joined = Image.new("RGB", (len(images) * (width + gap) - gap, height), "white")
    for place, image in enumerate(images):
        joined.paste(image, (place * (width + gap), 0))
    data = io.BytesIO()
    if reduced:
        joined.save(data, "JPEG", quality=85)
        file = File(f"{name}.jpg", data.getvalue(), "image/jpeg")
    else:
        joined.save(data, "PNG", compress_level=3)
        file = File(f"{name}.png", data.getvalue())
    return Strip(file, len(images) > 1, words.shortened(prompt, 120), verdict)


def _read(file: Path) -> Image.Image | None:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


def _difference_map(image: Image.Image, reference: Image.Image) -> Image.Image:
    """The largest difference of each pixel's three channels."""
    apart = functools.reduce(ImageChops.lighter, ImageChops.difference(image, reference).split())
    return ImageOps.colorize(
        apart, "#f7f7f7", "#5c0a2e", "#f08a3c", whitepoint=FULL_SCALE, midpoint=FULL_SCALE // 3
    )


def _badness(quality: Quality | None) -> tuple[bool, bool, float, float]:
    """What was never verified comes after all the rest."""
    if quality is None:
        return False, False, 0, 0
    return True, quality.words == DIFFERENT, quality.perceptual or 0, -(quality.psnr_db or 0)


def _rank_of_round(member: Stored) -> tuple[bool, tuple[bool, bool, float, float]]:
    return member.result.status == "ok", _badness(member.result.quality)


def _verdict(quality: Quality | None, random_weights: bool) -> Value:
    if quality is None:
        return Value("")
    if random_weights:
        return Value("random weights", words.quality_figures(quality), "doubt")
    figures = "" if quality.words == IDENTICAL else words.quality_figures(quality)
    return Value(quality.words, figures, "bad" if quality.words == DIFFERENT else "good")
