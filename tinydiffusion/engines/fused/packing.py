"""Packed weights as files in the cache, which a load maps instead of packing them again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tinydiffusion.engines.fused.kernels.native import NativeLayer
from tinydiffusion.host.cache import Entry
from tinydiffusion.models.weights.mapped import map_tensor

FILE = "weights.bin"
ALIGNMENT = 64  # a cache line


class Place(NamedTuple):
    """Where one layer's weights are, in floats."""

    file: Path
    start: int
    length: int


def write(
    layers: Mapping[str, NativeLayer], algorithms: Mapping[str, str], folder: Path
) -> dict[str, Any]:
    """Returns the entry's info: each layer's start and length."""
    places = {}
    with (folder / FILE).open("wb") as file:
        for name, algorithm in algorithms.items():
            packed = layers[name].pack(algorithm)
            places[name] = (file.tell() // 4, len(packed))
            file.write(packed.numpy().data)
            file.write(bytes(-file.tell() % ALIGNMENT))
    return places


def place_of(entry: Entry, layer: str) -> Place:
    return Place(entry.path / FILE, *entry.info[layer])


class Mapper:
    """With `stream`, weights are mapped for each call, and are in memory only while it lasts."""

    def __init__(self, stream: bool) -> None:
        self.stream = stream
        self.files: dict[Path, torch.Tensor] = {}

    def source(self, places: Mapping[str, Place]) -> Callable[[str], torch.Tensor]:
        """For `NativeLayer.packed`. `places` holds one for each algorithm."""
        if self.stream:
            return lambda algorithm: _map(*places[algorithm])
        views = {}
        for algorithm, (file, start, length) in places.items():
            if file not in self.files:
                self.files[file] = _map(file, 0, file.stat().st_size // 4)
            views[algorithm] = self.files[file][start : start + length]
        return views.__getitem__


def _map(file: Path, start: int, count: int) -> torch.Tensor:
    return map_tensor(file, 4 * start, (count,), torch.float32)
