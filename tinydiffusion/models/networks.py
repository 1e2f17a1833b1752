"""Loads the networks, and adapts each to the stages' plain tensors-in, tensor-out form."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import CLIPTextConfig, CLIPTextModel

from tinydiffusion.errors import CellFailed, first_line
from tinydiffusion.files import read_json
from tinydiffusion.models.checkpoint import weight_files
from tinydiffusion.models.mapped import attach

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_CLASSES = {"unet": UNet2DConditionModel, "vae": AutoencoderKL}


def load(name: str, folder: Path, precision: str, mapped: bool = False) -> Any:
    """Both libraries fill missing weights with noise and carry on. Here that is an error."""
    try:
        if mapped:
            module = empty(name, read_json(folder / "config.json"))
            missing = attach(module, weight_files(folder), DTYPES[precision])
        elif name == "text_encoder":
            module, missing = _load_clip(folder, DTYPES[precision])
        else:
            module, report = _CLASSES[name].from_pretrained(
                folder,
                torch_dtype=DTYPES[precision],
                use_safetensors=True,
                variant="fp16" if ".fp16" in weight_files(folder)[0].name else None,
                output_loading_info=True,
            )
            missing = list(report["missing_keys"])
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise CellFailed(
            f"Cannot load {folder}: {first_line(error)} Download or save it again."
        ) from error
    if missing:
        raise CellFailed(f"{folder} lacks {len(missing)} weights, such as {missing[0]}.")
    return module.eval().requires_grad_(False)


def empty(name: str, config: dict[str, Any]) -> Any:
    with init_empty_weights():
        if name == "text_encoder":
            return CLIPTextModel(CLIPTextConfig.from_dict(config))
        return _CLASSES[name].from_config(config)


def _load_clip(folder: Path, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """Keys start with `text_model.` or not, as the transformers version that wrote them had it."""
    module = empty("text_encoder", read_json(folder / "config.json"))
    weights = {
        key.removeprefix("text_model."): tensor.to(dtype)
        for file in weight_files(folder)
        for key, tensor in load_file(file).items()
    }
    report = getattr(module, "text_model", module).load_state_dict(
        weights, strict=False, assign=True
    )
    return module, report.missing_keys


class Cast(torch.nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype)


def keep_attention_in_fp32(network: torch.nn.Module) -> None:
    """Honours `upcast_attention`, which diffusers' default attention processor ignores."""
    layers: list[Any] = [module for module in network.modules() if isinstance(module, Attention)]
    for layer in layers:
        dtype = layer.to_out[0].bias.dtype
        for name in ("to_q", "to_k", "to_v"):
            setattr(layer, name, torch.nn.Sequential(getattr(layer, name), Cast(torch.float32)))
        layer.to_out[0] = torch.nn.Sequential(Cast(dtype), layer.to_out[0])


class Adapter(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.dtype = network.dtype


class TextEncoder(Adapter):
    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.network(input_ids)[0].float()


class Denoiser(Adapter):
    def forward(
        self, sample: torch.Tensor, timestep: torch.Tensor, encoder_hidden_states: torch.Tensor
    ) -> torch.Tensor:
        # The timestep stays float32: bf16 would turn 999 into 1000.
        sample, text = sample.to(self.dtype), encoder_hidden_states.to(self.dtype)
        return self.network(sample, timestep, text, return_dict=False)[0].float()


class Decoder(Adapter):
    def forward(self, latent_sample: torch.Tensor) -> torch.Tensor:
        return self.network.decode(latent_sample.to(self.dtype), return_dict=False)[0].float()


class AttentionBlock(torch.nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self.dtype = layer, next(layer.parameters()).dtype

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.layer(*(tensor.to(self.dtype) for tensor in inputs)).float()


ADAPTERS: dict[str, type[Adapter]] = {"clip": TextEncoder, "unet": Denoiser, "vae": Decoder}
