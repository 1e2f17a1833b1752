"""Converts a one-file checkpoint, in the original Stable Diffusion layout, to a folder."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from tinydiffusion.errors import CellFailed, first_line
from tinydiffusion.files import write_json
from tinydiffusion.models.architectures import NETWORKS, architecture, construct, tokenizer_of

_MODELS_BY_TEXT_WIDTH = {
    768: "model=sd15 or model=bk_sdm_tiny",
    1024: "model=sd21 (v-prediction, 768), model=sd21_base (512) or model=sd_turbo",
    1280: "model=sdxl_refiner",
    2048: "model=sdxl",
}


def convert(file: Path, model: str, source: Path, folder: Path) -> None:
    """Such a file has no config, vocabulary or prediction type, so `model` supplies them.

    `source` is a folder with that model's tokenizers.
    """
    import diffusers

    parts = architecture(model)
    if "unet" not in parts:
        raise CellFailed(
            f"model={model} loads from a hub id or a diffusers folder: its one-file checkpoints "
            "rarely hold the text encoders."
        )
    _check_text_width(file, model)
    with tempfile.TemporaryDirectory() as configs:
        _write_configs(model, source, Path(configs))
        try:
            pipeline = getattr(diffusers, parts["index"]["_class_name"]).from_single_file(
                str(file), config=configs, local_files_only=True
            )
        except Exception as error:  # the converter raises whatever its dictionary look-ups do
            raise CellFailed(
                f"{file} is not a whole checkpoint of model={model} ({first_line(error)}). Name "
                "the model that it was made from."
            ) from error
    for name in filter(parts.__contains__, NETWORKS):
        missing = [key for key, p in getattr(pipeline, name).named_parameters() if p.is_meta]
        if missing:
            raise CellFailed(f"{file} lacks {len(missing)} {name} weights, such as {missing[0]}.")
    pipeline.save_pretrained(folder)
    for tokenizer in source.glob("tokenizer*"):
        shutil.copytree(tokenizer, folder / tokenizer.name, dirs_exist_ok=True)


def _check_text_width(file: Path, model: str) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "pt") as tensors:
            keys = [k for k in list(tensors.keys()) if k.endswith("attn2.to_k.weight")]
            keys = [k for k in keys if k.startswith("model.diffusion_model.")]
            width = tensors.get_slice(keys[0]).get_shape()[-1] if keys else None
    except SafetensorError as error:
        raise CellFailed(f"{file} is damaged ({error}). Download it again.") from error
    if width is None:
        raise CellFailed(f"{file} holds no Stable Diffusion UNet. Is it a LoRA or a VAE alone?")
    if width != architecture(model)["unet"]["config"].get("cross_attention_dim", 1280):
        fix = _MODELS_BY_TEXT_WIDTH.get(width, "a diffusers folder")
        raise CellFailed(
            f"{file} does not fit model={model}. Its text width is {width}: use {fix}."
        )


def _write_configs(model: str, source: Path, folder: Path) -> None:
    """With local configs diffusers does not ask the hub, where its SD 2 ids are withdrawn."""
    import torch

    parts = architecture(model)
    index = {name: ["diffusers", parts[name]["class"]] for name in ("unet", "vae", "scheduler")}
    with torch.device("meta"):
        for name in ("unet", "vae"):
            construct(parts[name]).save_config(folder / name)
        for name in (name for name in parts if name.startswith("text_encoder")):
            construct(parts[name]).config.save_pretrained(folder / name)
            shutil.copytree(source / tokenizer_of(name), folder / tokenizer_of(name))
            index[name] = ["transformers", parts[name]["class"]]
            index[tokenizer_of(name)] = ["transformers", "CLIPTokenizer"]
    construct(parts["scheduler"]).save_config(folder / "scheduler")
    options = parts["index"] | {"requires_safety_checker": False}
    write_json(folder / "model_index.json", options | index)
