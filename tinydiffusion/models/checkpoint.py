"""Finds the files behind `weights=`. Every source ends as diffusers-style component folders."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tinydiffusion.cache import Cache, versions
from tinydiffusion.cell import Cell
from tinydiffusion.errors import CellFailed, Unsupported
from tinydiffusion.files import read_json
from tinydiffusion.models import hub, single_file
from tinydiffusion.models.architectures import NETWORKS, TINY, architecture, construct

RANDOM_SEED = 0
PIPELINES = ("StableDiffusionPipeline", "OnnxStableDiffusionPipeline", "ORTStableDiffusionPipeline")
ONNX_FOLDERS = {"text_encoder": "text_encoder", "unet": "unet", "vae": "vae_decoder"}
NO_PICKLES = (
    "Pickled weights (.bin, .ckpt, .pt) can run code when opened, so they are never loaded. "
    "Use the model's .safetensors files."
)


@dataclass(frozen=True)
class Checkpoint:
    networks: dict[str, Path]
    tokenizer: Path
    scheduler: dict[str, Any]  # its config, with `_class_name`
    tokenizer_options: dict[str, Any] = field(default_factory=dict)
    is_onnx: bool = False
    model: str = ""  # whose architecture an ONNX folder without configs has

    def config(self, network: str) -> dict[str, Any]:
        file = self.networks[network] / "config.json"
        return dict(
            read_json(file) if file.exists() else architecture(self.model)[network]["config"]
        )

    def files(self, network: str) -> list[Path]:
        """Everything that defines the network. An ONNX graph comes first."""
        folder = self.networks[network]
        if self.is_onnx:
            files = (file for file in folder.iterdir() if file.is_file())
            return sorted(files, key=lambda file: file.name != "model.onnx")
        return [folder / "config.json", *weight_files(folder)]


def locate(cell: Cell, cache: Cache) -> Checkpoint:
    if cell.weights == "random":
        return _random(cell.model, cache)
    if cell.weights == "pretrained":
        return from_folder(hub.fetch(cell.hub_id, cache) if cell.hub_id else TINY)
    path = Path(cell.weights)
    if not path.is_absolute():
        return from_folder(hub.fetch(cell.weights, cache))
    if path.is_file():
        source = hub.fetch(cell.hub_id, cache, weights=False) if cell.hub_id else TINY
        key = {"file": cache.fingerprint([path]), "model": cell.model, **versions("diffusers")}
        convert = partial(single_file.convert, path, cell.model, source / "tokenizer")
        path = cache.get("weights", "converted", key, convert).path
    if (path / "unet" / "model.onnx").is_file() and not any(path.glob("unet/*.safetensors")):
        return _from_onnx_folder(path, cell.model)
    return from_folder(path)


def from_folder(folder: Path) -> Checkpoint:
    scheduler = _scheduler_config(folder)
    for name in NETWORKS:
        _read(folder, f"{name}/config.json")
        weight_files(folder / name)
    return Checkpoint({name: folder / name for name in NETWORKS}, folder / "tokenizer", scheduler)


def _from_onnx_folder(folder: Path, model: str) -> Checkpoint:
    scheduler = _scheduler_config(folder)
    networks = {name: folder / subfolder for name, subfolder in ONNX_FOLDERS.items()}
    for network in networks.values():
        if not (network / "model.onnx").is_file():
            raise CellFailed(f"{network} has no model.onnx. Export the whole pipeline again.")
    return Checkpoint(networks, folder / "tokenizer", scheduler, is_onnx=True, model=model)


def _scheduler_config(folder: Path) -> dict[str, Any]:
    """Also checks the rest that every kind of pipeline folder has."""
    pipeline = _read(folder, "model_index.json").get("_class_name")
    if pipeline not in PIPELINES:
        raise Unsupported(f"{folder} holds a {pipeline}; only SD 1.x and 2.x text-to-image run.")
    _read(folder, "tokenizer/tokenizer_config.json")
    return _read(folder, "scheduler/scheduler_config.json")


def weight_files(folder: Path) -> list[Path]:
    """A network's full-precision files, or its fp16 variant if that is all there is."""
    files = sorted(folder.glob("*.safetensors"))
    plain = [file for file in files if file.name.count(".") == 1]
    if found := plain or [file for file in files if ".fp16" in file.name]:
        return found
    pickles = f" {NO_PICKLES}" if any(folder.glob("*.bin")) else ""
    raise CellFailed(f"{folder} has no .safetensors file.{pickles}")


def _read(folder: Path, name: str) -> dict[str, Any]:
    try:
        return dict(read_json(folder / name))
    except (OSError, ValueError, TypeError) as error:
        problem = "is missing" if isinstance(error, OSError) else "is not a JSON object"
        raise CellFailed(
            f"{folder} is not a whole diffusers folder: {name} {problem}. "
            "Give a folder that a pipeline's save_pretrained() wrote."
        ) from error


def _random(model: str, cache: Cache) -> Checkpoint:
    """One cache entry a network, so that models with the same text encoder share its gigabytes."""
    parts = architecture(model)
    networks = {
        name: cache.get(
            "weights",
            f"random_{name}",
            {"component": parts[name], "seed": RANDOM_SEED},
            partial(_write_random, parts[name]),
        ).path
        for name in NETWORKS
    }
    scheduler = parts["scheduler"]["config"] | {"_class_name": parts["scheduler"]["class"]}
    return Checkpoint(networks, TINY / "tokenizer", scheduler, parts["tokenizer"])


def _write_random(component: dict[str, Any], folder: Path) -> None:
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(RANDOM_SEED)
        construct(component).save_pretrained(folder)
