"""Stable Diffusion 1.x and 2.x as three stages. Describing them needs no torch; loading does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tinydiffusion.cache import Cache
from tinydiffusion.cell import Cell
from tinydiffusion.errors import Unsupported
from tinydiffusion.files import digest
from tinydiffusion.models.calibration import trajectories
from tinydiffusion.models.checkpoint import Checkpoint, locate
from tinydiffusion.models.onnx_pipeline import check_onnx_pipeline
from tinydiffusion.models.stage import Port, Stage

if TYPE_CHECKING:
    import torch

NETWORK_OF = {"clip": "text_encoder", "unet": "unet", "vae": "vae"}
_MAX_BATCH: dict[str, Callable[[int], int]] = {
    "clip": lambda images: 2,  # the prompt and the negative prompt
    "unet": lambda images: 2 * images,
    "vae": lambda images: images,
}


class StableDiffusion:
    def __init__(self, cell: Cell, cache: Cache, checkpoint: Checkpoint | None = None) -> None:
        self.checkpoint = checkpoint or locate(cell, cache)
        self.cache = cache
        unet, vae = self.checkpoint.config("unet"), self.checkpoint.config("vae")
        channels = vae.get("latent_channels", 4)
        if unet.get("in_channels", 4) != channels or unet.get("time_cond_proj_dim"):
            raise Unsupported(
                "This UNet takes a mask, a depth map or embedded guidance. Use a plain "
                "text-to-image checkpoint."
            )
        scale = 2 ** (len(vae["block_out_channels"]) - 1)
        if cell.native_size and (size := unet.get("sample_size")):
            height, width = size if isinstance(size, list) else (size, size)
            cell = replace(cell, height=height * scale, width=width * scale)
        self.cell = cell
        self.scaling_factor: float = vae.get("scaling_factor", 0.18215)
        self.latent_shape = (cell.batch_size, channels, cell.height // scale, cell.width // scale)
        # Only the denoiser is quantised: it is most of the time, and the others tolerate it least.
        self.precision = "fp32" if cell.precision == "int8" else cell.precision
        self.stages = self._stages()
        if self.checkpoint.is_onnx:
            check_onnx_pipeline(self)

    def at(self, **changes: Any) -> StableDiffusion:
        """The same weights under another precision or workload."""
        cell = replace(self.cell, native_size=False, **changes)
        return StableDiffusion(cell, self.cache, self.checkpoint)

    @property
    def fingerprint(self) -> str:
        """Of everything in the checkpoint that shapes a picture."""
        source = self.checkpoint
        vocabulary = self.cache.fingerprint(f for f in source.tokenizer.iterdir() if f.is_file())
        weights = [stage.fingerprint for stage in self.stages.values()]
        return digest([weights, vocabulary, source.tokenizer_options, source.scheduler])

    def tokenizer(self) -> Any:
        from transformers import CLIPTokenizer

        return CLIPTokenizer.from_pretrained(
            self.checkpoint.tokenizer,
            model_max_length=self.stages["clip"].inputs[0].shape[1],
            **self.checkpoint.tokenizer_options,
        )

    def scheduler(self) -> Any:
        from tinydiffusion.models.accelerated import Accelerated
        from tinydiffusion.models.schedulers import make_scheduler

        stock = make_scheduler(self.cell.scheduler, self.checkpoint.scheduler)
        return Accelerated(stock, self.cell.steps) if self.cell.accelerated else stock

    @property
    def fp32_parts(self) -> list[str]:
        """What stays in fp32 though the cell asks for less."""
        if self.cell.precision == "int8":
            return [name for name, stage in self.stages.items() if not stage.calibration]
        return [f"{name}.attention" for name, stage in self.stages.items() if stage.overflows]

    def network(self, name: str, precision: str, mapped: bool = False) -> Any:
        """The diffusers or transformers module, on the CPU."""
        from tinydiffusion.models import networks

        if self.checkpoint.is_onnx:
            raise Unsupported(
                "These weights are ONNX, and this engine needs torch's. Use engine=ort, or a "
                "diffusers folder."
            )
        module = networks.load(name, self.checkpoint.networks[name], precision, mapped)
        if self._overflows(name, precision):
            networks.keep_attention_in_fp32(module)
        return module

    def skeleton(self, stage: str) -> Any:
        """The stage's module on the meta device: shapes, and no weights."""
        from tinydiffusion.models.networks import ADAPTERS, empty

        network = empty(NETWORK_OF[stage], self.checkpoint.config(NETWORK_OF[stage]))
        return ADAPTERS[stage](network.to("meta")).eval().requires_grad_(False)

    def _overflows(self, network: str, precision: str) -> bool:
        upcast = self.checkpoint.config(network).get("upcast_attention")
        return precision == "fp16" and bool(upcast) and not self.checkpoint.is_onnx

    def _module(self, stage: str, precision: str, mapped: bool) -> torch.nn.Module:
        from tinydiffusion.models.networks import ADAPTERS

        return ADAPTERS[stage](self.network(NETWORK_OF[stage], precision, mapped)).eval()

    def _stages(self) -> dict[str, Stage]:
        cell, clip = self.cell, self.checkpoint.config("text_encoder")
        tokens, width = clip.get("max_position_embeddings", 77), clip["hidden_size"]
        copies = 2 if cell.guided else 1
        batch = cell.batch_size * copies
        picture = ("batch", None, "height", "width")
        pixels = ("batch", None, "image_height", "image_width")
        sample = (batch, *self.latent_shape[1:])
        ports = {
            "clip": (
                Port("input_ids", (copies, tokens), ("batch",), "int64"),
                Port("text_embeddings", (copies, tokens, width), ("batch",)),
            ),
            "unet": (
                Port("sample", sample, picture, twins=cell.guided),
                Port("timestep", (1,)),  # fractional under some schedulers, so never an integer
                Port("encoder_hidden_states", (batch, tokens, width), ("batch",), per_image=True),
                Port("out_sample", sample, picture),
            ),
            "vae": (
                Port("latent_sample", self.latent_shape, picture),
                Port("image", (cell.batch_size, 3, cell.height, cell.width), pixels),
            ),
        }
        stages = {}
        for name, (*inputs, output) in ports.items():
            network = NETWORK_OF[name]
            files = self.checkpoint.files(network)
            quantised = cell.precision == "int8" and name == "unet"
            stages[name] = Stage(
                name,
                tuple(inputs),
                output,
                self.precision,
                self.cache.fingerprint(files),
                partial(self._module, name),
                _MAX_BATCH[name],
                overflows=self._overflows(network, self.precision),
                onnx_file=files[0] if self.checkpoint.is_onnx else None,
                calibration=partial(trajectories, self) if quantised else None,
            )
        return stages
