"""Downloads from the Hugging Face hub: configs and safetensors only, never pickles or code."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from tinydiffusion.errors import CellFailed, first_line
from tinydiffusion.host.cache import Cache


def mirror(hub_id: str) -> str | None:
    """Where a withdrawn model lives now."""
    if hub_id == "runwayml/stable-diffusion-v1-5":
        return "stable-diffusion-v1-5/stable-diffusion-v1-5"
    if re.fullmatch(r"stabilityai/stable-diffusion-2(-1)?(-base|-inpainting)?", hub_id):
        return hub_id.replace("stabilityai/", "sd2-community/")
    return None


def pipeline(hub_id: str, cache: Cache, networks: Collection[str]) -> Path:
    """The repository's folder, with only those networks. The cache pins a revision."""
    key = {"hub_id": hub_id, "networks": sorted(networks)}
    download = partial(_download, hub_id, "model_index.json", [f"{n}/" for n in networks])
    return cache.get("weights", "hub", key, download).path


def network(hub_id: str, cache: Cache) -> Path:
    """A repository that holds one network, such as a ControlNet."""
    download = partial(_download, hub_id, "config.json", [""])
    return cache.get("weights", "hub", {"hub_id": hub_id}, download).path


def _download(hub_id: str, marker: str, prefixes: list[str], folder: Path) -> dict[str, Any]:
    from huggingface_hub import HfApi, errors

    other_ways = "weights=<folder> uses a local copy, and weights=random needs no download."
    try:
        hub = HfApi()
        repository = hub.model_info(hub_id, timeout=20)
        names = [file.rfilename for file in repository.siblings or []]
        for name in _wanted(names, prefixes):
            hub.hf_hub_download(hub_id, name, revision=repository.sha, local_dir=folder)
    except errors.GatedRepoError as error:
        raise CellFailed(
            f"{hub_id} is gated: accept its terms at huggingface.co/{hub_id}, then run "
            f"`hf auth login`. Or: {other_ways}"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CellFailed(
            f"The hub has no public model {hub_id}, and there is no such folder. Check the "
            f"name, or run `hf auth login` if it is private. Or: {other_ways}"
        ) from error
    except Exception as error:  # the HTTP client, and so its exceptions, vary with the version
        raise CellFailed(
            f"Could not download {hub_id} ({first_line(error)}). Check the connection, or set "
            f"HF_ENDPOINT to a mirror. Or: {other_ways}"
        ) from error
    if marker not in names:
        raise CellFailed(
            f"{hub_id} is not in diffusers' layout: it has no {marker}. If it holds one "
            ".safetensors file of a whole model, download that and give its path as weights=."
        )
    return {"revision": repository.sha}


def _wanted(names: list[str], prefixes: list[str]) -> list[str]:
    def matching(pattern: str) -> list[str]:
        return [name for name in names if re.fullmatch(pattern, name)]

    wanted = matching(r"model_index\.json|(tokenizer(_\d)?|scheduler)/\w+\.(json|txt|model)")
    for prefix in prefixes:
        stem = rf"{prefix}(diffusion_pytorch_)?model"
        wanted += matching(rf"{prefix}config\.json|{stem}\.safetensors\.index(\.fp16)?\.json")
        wanted += matching(rf"{stem}[\w-]*\.safetensors") or matching(
            rf"{stem}\.fp16[\w-]*\.safetensors"
        )
    return wanted
