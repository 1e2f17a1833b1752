"""How well a threshold on FLIP, PSNR or SSIM tells right images of `tiny` from wrong ones.

Each shortcut below draws every caption that `tiny` knows, and is compared with the model's own
settings on the same noise. `shapes.judge` reads the shape and both colours back, so an image is
right or wrong without any measure having a say. Half of the captions set each threshold. The other
half, with other seeds, test it.
"""

from __future__ import annotations

import argparse
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import tinydiffusion
from tinydiffusion.measure.fidelity import Pixels, figures
from tinydiffusion.result import VISIBLE_PERCEPTUAL, VISIBLE_PSNR_DB

from shapes import SCENES, Scene, judge

SHORTCUTS: list[dict[str, Any]] = [
    *({"steps": steps} for steps in (1, 2, 3, 4, 6, 10)),
    *({"steps": steps, "scheduler": name} for name in ("unipc", "euler") for steps in (2, 4)),
    {"deep_cache": 2},
    {"deep_cache": 5},
    {"guidance_until": 0.2},
    {"guidance": 1},
]
SIGNS = {"perceptual": 1, "psnr_db": -1, "ssim": -1}  # so that more is always worse
IN_USE = {"perceptual": VISIBLE_PERCEPTUAL, "psnr_db": VISIBLE_PSNR_DB}


class Sample(NamedTuple):
    shortcut: str
    right: bool
    figures: dict[str, Any]


def draw(settings: dict[str, Any], seeds: dict[Scene, int], count: int) -> Iterator[Pixels]:
    pipeline = tinydiffusion.load(provider="cpu", threads=1, batch_size=count, **settings)
    for scene, seed in seeds.items():
        images = pipeline(scene.caption, generator=torch.Generator().manual_seed(seed)).images
        yield from map(np.asarray, images)


def samples(seeds: dict[Scene, int], count: int) -> list[Sample]:
    """Where the reference is itself wrong, there is no right image to stay close to."""
    scenes = [scene for scene in seeds for _ in range(count)]
    references = list(draw({}, seeds, count))
    sound = [judge(image) == scene for image, scene in zip(references, scenes, strict=True)]
    print(f"{sum(sound)} of {len(sound)} references are right.", flush=True)
    found = []
    for settings in SHORTCUTS:
        name = " ".join(f"{key}={value}" for key, value in settings.items())
        for index, image in enumerate(draw(settings, seeds, count)):
            if sound[index]:
                measured = dict(figures(image, references[index]))
                found.append(Sample(name, judge(image) == scenes[index], measured))
    return found


def passes(sample: Sample, measure: str, threshold: float) -> bool:
    return bool(SIGNS[measure] * sample.figures[measure] <= SIGNS[measure] * threshold)


def agreement(some: Sequence[Sample], measure: str, threshold: float) -> float:
    return statistics.fmean(passes(one, measure, threshold) == one.right for one in some)


def best_threshold(some: Sequence[Sample], measure: str) -> float:
    candidates = sorted({float(f"{one.figures[measure]:.2g}") for one in some})
    return max(candidates, key=lambda threshold: agreement(some, measure, threshold))


def report(setting: Sequence[Sample], held_out: Sequence[Sample]) -> None:
    right, wrong = ([one for one in held_out if one.right == side] for side in (True, False))
    print(f"Set on {len(setting)} images. Held out: {len(right)} right and {len(wrong)} wrong.")
    print("| measure | threshold | agrees | right ones passed | wrong ones caught |")
    best = [(measure, best_threshold(setting, measure), "set here") for measure in SIGNS]
    for measure, threshold, source in [*best, *((*pair, "in use") for pair in IN_USE.items())]:
        shares = (f"{agreement(some, measure, threshold):.1%}" for some in (held_out, right, wrong))
        print(f"| {measure} | {threshold:g}, {source} | {' | '.join(shares)} |")
    print("\n| held-out shortcut | right | passed by FLIP | median FLIP | median dB |")
    for name in dict.fromkeys(one.shortcut for one in held_out):
        some = [one for one in held_out if one.shortcut == name]
        good = statistics.fmean(one.right for one in some)
        passed = statistics.fmean(passes(one, "perceptual", VISIBLE_PERCEPTUAL) for one in some)
        flip, db = (statistics.median(one.figures[key] for one in some) for key in IN_USE)
        print(f"| {name} | {good:.0%} | {passed:.0%} | {flip:.3f} | {db:.1f} |")


def halves() -> list[dict[Scene, int]]:
    """The captions that set a threshold and those that test it, each with a seed of its own."""
    seeded = list(
        zip(random.Random(0).sample(SCENES, len(SCENES)), range(len(SCENES)), strict=True)
    )
    return [dict(seeded[::2]), dict(seeded[1::2])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2, help="of each caption and shortcut")
    count = parser.parse_args().images
    report(*(samples(seeds, count) for seeds in halves()))
