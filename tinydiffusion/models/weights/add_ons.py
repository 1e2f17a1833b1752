"""What a cell adds to its checkpoint: another VAE, a ControlNet, a safety checker, a refiner."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from tinydiffusion.cell import Cell
from tinydiffusion.errors import CellFailed, Unsupported
from tinydiffusion.host.cache import Cache
from tinydiffusion.models.architectures import ADD_ONS, NETWORKS
from tinydiffusion.models.families import family_of
from tinydiffusion.models.weights import hub
from tinydiffusion.models.weights.checkpoint import Checkpoint, locate, random_network, weight_files

# What a ControlNet copies from its UNet. The first three must match for any pair to work.
_SHARED_KEYS = (
    "cross_attention_dim",
    "block_out_channels",
    "layers_per_block",
    "addition_embed_type",
    "addition_time_embed_dim",
    "attention_head_dim",
    "down_block_types",
    "norm_num_groups",
    "projection_class_embeddings_input_dim",
    "transformer_layers_per_block",
    "upcast_attention",
    "use_linear_projection",
)


def assemble(cell: Cell, cache: Cache) -> Checkpoint:
    """Everything but LoRA files, which are merged into what this finds."""
    unwanted = {"vae"} if cell.vae else set()
    unwanted |= set() if cell.t5 else {"text_encoder_3"}
    base = locate(cell, cache, [name for name in NETWORKS if name not in unwanted])
    extra = {}
    if base.is_onnx and cell.add_ons:
        raise Unsupported(f"ONNX weights are finished graphs, and cannot take {cell.add_ons}.")
    if cell.vae:
        extra["vae"] = _vae(cell, base, cache)
    if cell.controlnet and "unet" in base.networks:
        extra["controlnet"] = _controlnet(cell, base, cache)
    if cell.safety_checker:
        extra["safety_checker"] = _safety_checker(base, cache)
    whole = replace(base, networks=base.networks | extra)
    _check_fit(whole)
    return whole


def refiner_cell(cell: Cell) -> Cell:
    """The request that the refiner sees. `refiner=true` follows `weights=random`."""
    usual = "random" if cell.weights == "random" else "pretrained"
    return replace(
        cell.without_add_ons(),
        model="sdxl_refiner",
        hub_id=ADD_ONS["sdxl_refiner"]["hub_id"],
        weights=usual if cell.refiner == "true" else str(cell.refiner),
        native_size=False,
        strength=cell.refiner_strength,
        lpw=cell.lpw,
    )


def refiner_checkpoint(cell: Cell, base: Checkpoint, cache: Cache) -> Checkpoint:
    """Only its UNet is its own: the two models have the same second text encoder and VAE."""
    own = locate(cell, cache, ["unet"])
    if not own.index.get("requires_aesthetics_score"):
        raise Unsupported(f"refiner={cell.weights} is not an SDXL refiner. Use refiner=true.")
    shared = {name: base.networks[name] for name in ("text_encoder_2", "vae")}
    return replace(
        own,
        networks=own.networks | shared,
        tokenizers={"text_encoder_2": base.tokenizers["text_encoder_2"]},
        tokenizer_options=base.tokenizer_options,
    )


def _vae(cell: Cell, base: Checkpoint, cache: Cache) -> Path:
    if cell.vae != "taesd":
        return _own(str(cell.vae), cache)
    known = ADD_ONS["taesd"]
    variant = known["variants"][family_of(base.index).pipeline]
    if cell.weights == "random":
        return random_network("vae", known | {"config": variant["config"]}, cache)
    return hub.network(variant["hub_id"], cache)


def _controlnet(cell: Cell, base: Checkpoint, cache: Cache) -> Path:
    known = ADD_ONS["controlnet_scribble"]
    if cell.controlnet != "scribble":
        return _own(str(cell.controlnet), cache)
    if cell.weights != "random":
        return hub.network(known["hub_id"], cache)
    config = controlnet_config(base.config("unet"))
    return random_network("controlnet", known | {"config": config}, cache)


def controlnet_config(unet: dict[str, Any]) -> dict[str, Any]:
    return {key: unet[key] for key in _SHARED_KEYS if key in unet}


def _safety_checker(base: Checkpoint, cache: Cache) -> Path:
    """The checkpoint's own if it has one, and otherwise the one that came with SD 1.5."""
    own = base.networks[family_of(base.index).denoiser].with_name("safety_checker")
    if own.is_dir():
        return own
    wanted = ["safety_checker"]
    return hub.pipeline(ADD_ONS["safety_checker"]["hub_id"], cache, wanted) / "safety_checker"


def _own(source: str, cache: Cache) -> Path:
    folder = Path(source) if Path(source).is_absolute() else hub.network(source, cache)
    weight_files(folder)
    return folder


def _check_fit(checkpoint: Checkpoint) -> None:
    for name, classes in (
        ("vae", ("AutoencoderKL", "AutoencoderTiny")),
        ("controlnet", ("ControlNetModel",)),
    ):
        if name in checkpoint.networks:
            try:
                found = checkpoint.component(name)["class"]
            except (ValueError, TypeError) as error:
                raise CellFailed(f"The config.json of {name} is damaged. Save it again.") from error
            if found not in classes:
                raise Unsupported(f"The {name} is a {found}. Give a {' or '.join(classes)}.")
    if "controlnet" in checkpoint.networks:
        theirs, ours = checkpoint.config("controlnet"), checkpoint.config("unet")
        for key in _SHARED_KEYS[:3]:
            if theirs.get(key) != ours.get(key):
                raise Unsupported(
                    f"This ControlNet is for another model: its {key} is {theirs.get(key)}, and "
                    f"the UNet's is {ours.get(key)}. Give one that was trained for this model."
                )
        if theirs.get("global_pool_conditions") or theirs.get("conditioning_channels", 3) != 3:
            raise Unsupported("This ControlNet pools its output or takes no RGB picture.")
