"""Networks whose weights stay on disk. Reading `layer.weight` maps it; dropping it releases it."""

from __future__ import annotations

import functools
import json
import math
import mmap
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Names in checkpoints that older libraries wrote.
_RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def attach(network: nn.Module, files: Sequence[Path], dtype: torch.dtype) -> list[str]:
    """Fills a network that has empty weights. Returns the names that the files lack."""
    readers = {name: read for file in files for name, read in _index(file).items()}
    missing = []
    for name, empty in list(network.named_parameters(remove_duplicate=False)):
        if (found := readers.get(plain_name(name))) is None:
            missing.append(name)
            continue
        shape, read = found
        if shape != empty.shape:
            raise ValueError(f"{name} is {list(shape)}, and its config gives {list(empty.shape)}.")
        owner, _, attribute = name.rpartition(".")
        layer: Any = network.get_submodule(owner)
        large = isinstance(layer, nn.Linear | nn.Conv2d) and attribute == "weight"
        cls: Any = type(layer)
        if large:
            del layer.weight
            layer.__class__ = _lazy(cls)
            vars(layer)["read"] = functools.partial(read, dtype)
        else:  # of an embedding table, only the rows in use become resident
            tensor = read(dtype) if isinstance(layer, nn.Embedding) else read(dtype).clone()
            setattr(layer, attribute, nn.Parameter(tensor, requires_grad=False))
    for name in dict(network.named_buffers()):
        if found := readers.get(plain_name(name)):  # such as SD3's table of positions
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, found[1](dtype))
    return missing


def plain_name(key: str) -> str:
    """Without the prefixes that vary between versions. T5's two tables are one."""
    key = re.sub(r"^((text|vision)_model\.)+", "", key)
    return "shared.weight" if key == "encoder.embed_tokens.weight" else key


@functools.cache
def _lazy(cls: type) -> type:
    return type(cls.__name__, (cls,), {"weight": property(lambda layer: layer.read())})


def _index(file: Path) -> dict[str, tuple[torch.Size, functools.partial[torch.Tensor]]]:
    """The safetensors library maps a file whole, which a board with less memory refuses."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        if start > min(size, 2**27):
            raise ValueError(f"{file.name} is not a safetensors file.")
        header = json.loads(stream.read(start - 8))
    index = {}
    for key, entry in header.items():
        if entry.get("dtype") not in _TYPES:
            continue
        if start + entry["data_offsets"][1] > size:
            raise ValueError(f"{file.name} is cut short.")
        name = re.sub(
            r"(?<=attentions\.0\.)\w+(?=\.\w+$)",
            lambda match: _RENAMED.get(match[0], match[0]),
            plain_name(key),
        )
        shape, offset = torch.Size(entry["shape"]), start + entry["data_offsets"][0]
        index[name] = shape, functools.partial(_map, file, offset, shape, _TYPES[entry["dtype"]])
    return index


def _map(
    file: Path, offset: int, shape: torch.Size, stored: torch.dtype, wanted: torch.dtype
) -> torch.Tensor:
    lead, count = offset % mmap.ALLOCATIONGRANULARITY, math.prod(shape)
    with file.open("rb") as stream:
        length = lead + count * stored.itemsize
        memory = mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_COPY, offset=offset - lead)
    return torch.frombuffer(memory, dtype=stored, count=count, offset=lead).view(shape).to(wanted)
