"""The pictures that `tiny` learns from, and a judge that reads one back into its caption."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SIZE = 64
SHAPES = ("circle", "square", "triangle")
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (40, 80, 220),
    "yellow": (245, 215, 50),
    "white": (240, 240, 240),
    "black": (20, 20, 20),
}
MAX_COLOUR_DISTANCE = 60  # in 8-bit RGB; the two closest colours are 165 apart
MIN_OVERLAP = 0.85  # intersection over union with the ideal shape


class Scene(NamedTuple):
    colour: str
    shape: str
    background: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} on a {self.background} background"


SCENES = [Scene(a, shape, b) for a, b in itertools.permutations(COLOURS, 2) for shape in SHAPES]


def coverage(shape: str, x: float, y: float, radius: float) -> NDArray[np.float64]:
    """How much of each pixel the shape covers; `radius` is half the side of its bounding box."""
    rows, columns = np.mgrid[:SIZE, :SIZE] + 0.5
    dx, dy = np.abs(columns - x), rows - y
    distance = {
        "circle": np.hypot(dx, dy) - radius,
        "square": np.maximum(dx, np.abs(dy)) - radius,
        "triangle": np.maximum(dy - radius, (2 * dx - dy - radius) / 5**0.5),
    }[shape]
    return np.clip(0.5 - distance, 0, 1)


def draw(scene: Scene, rng: np.random.Generator) -> NDArray[np.uint8]:
    x, y = SIZE / 2 + rng.uniform(-7, 7, 2)
    alpha = coverage(scene.shape, x, y, rng.uniform(14, 21))[..., None]
    mixed = alpha * COLOURS[scene.colour] + (1 - alpha) * COLOURS[scene.background]
    return mixed.round().astype(np.uint8)


def judge(picture: NDArray[np.uint8]) -> Scene | None:
    """The scene in a 64x64 RGB picture, or None unless it is one clean shape on a plain ground."""
    distances = np.linalg.norm(picture[:, :, None] - np.array(list(COLOURS.values())), axis=-1)
    nearest = distances.argmin(-1)
    if np.mean(distances.min(-1) < MAX_COLOUR_DISTANCE) < 0.9:
        return None
    border = np.concatenate([nearest[0], nearest[-1], nearest[:, 0], nearest[:, -1]])
    background = np.bincount(border).argmax()
    others = nearest[nearest != background]
    if others.size < 100:
        return None
    colour = np.bincount(others).argmax()
    mask = distances[..., colour] < distances[..., background]
    overlap, shape = max((_overlap(mask, shape), shape) for shape in SHAPES)
    names = list(COLOURS)
    return Scene(names[colour], shape, names[background]) if overlap >= MIN_OVERLAP else None


def _overlap(mask: NDArray[np.bool_], shape: str) -> float:
    """Intersection over union with the ideal shape of the same area and centroid."""
    rows, columns = np.nonzero(mask)
    radius = (rows.size / {"circle": np.pi, "square": 4, "triangle": 2}[shape]) ** 0.5
    y = rows.mean() + 0.5 - (radius / 3 if shape == "triangle" else 0)
    ideal = coverage(shape, columns.mean() + 0.5, y, radius) > 0.5
    return float((mask & ideal).sum() / (mask | ideal).sum())
