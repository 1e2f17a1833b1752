"""A checkpoint and a cell's work, as stages. Describing them needs no torch; loading does."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tinydiffusion.cell import Cell
from tinydiffusion.errors import Unsupported
from tinydiffusion.files import digest
from tinydiffusion.host.cache import Cache
from tinydiffusion.models import families, ports
from tinydiffusion.models.families import FLUX, SD, SDXL
from tinydiffusion.models.stage import Stage
from tinydiffusion.models.tokens import Tokens
from tinydiffusion.models.weights import add_ons, lora
from tinydiffusion.models.weights.checkpoint import Checkpoint
from tinydiffusion.models.weights.onnx_pipeline import check_onnx_pipeline
from tinydiffusion.pipeline.calibration import trajectories

if TYPE_CHECKING:
    import torch

AESTHETIC_SCORES = {False: 6.0, True: 2.5}  # the refiner's, for the prompt and the negative prompt


class Encoder(NamedTuple):
    network: str
    tokens: Tokens
    width: int
    pooled_width: int  # 0 if the denoiser does not read its summary of the prompt


class Model:
    def __init__(
        self,
        cell: Cell,
        cache: Cache,
        checkpoint: Checkpoint | None = None,
        follows_a_base: bool = False,
    ) -> None:
        self.cache, self.follows_a_base = cache, follows_a_base
        self.checkpoint = checkpoint or _find(cell, cache)
        self.family = families.family_of(self.checkpoint.index)
        denoiser, vae = (self.checkpoint.config(n) for n in (self.family.denoiser, "vae"))
        self.scale: int = 2 ** (len(vae.get("block_out_channels", [0] * 4)) - 1)
        if cell.native_size and (size := denoiser.get("sample_size")):
            height, width = size if isinstance(size, list) else (size, size)
            cell = replace(cell, height=height * self.scale, width=width * self.scale)
        families.check_request(cell, self.checkpoint.index)
        self.from_picture = families.starts_from_a_picture(cell, self.checkpoint.index)
        if self.from_picture:
            cell = replace(cell, strength=cell.strength or self.family.strength)
        self.cell = cell
        self.skipped_steps = self.family.skipped_steps(cell.steps, cell.strength or 1)
        self.calls = cell.steps - self.skipped_steps  # but for PNDM's extra one
        self.scaling_factor: float = vae.get("scaling_factor", 0.18215)
        self.shift_factor: float = (self.family.flow and vae.get("shift_factor")) or 0.0
        channels = vae.get("latent_channels", 4)
        self.latent_shape = (
            cell.batch_size,
            channels,
            cell.height // self.scale,
            cell.width // self.scale,
        )
        self._check_networks(denoiser, vae)
        self.embeds_guidance = bool(denoiser.get("guidance_embeds"))
        self.guided = cell.guidance > 1 and self.family is not FLUX
        zeros = self.family is SDXL and self.checkpoint.index.get("force_zeros_for_empty_prompt", 1)
        self.zero_negative = bool(self.guided and zeros and not cell.negative_prompt)
        self.t5_tokens = 512 if self.embeds_guidance else 256
        self.encoders = self._encoders()
        clips = sum(encoder.width for encoder in self.encoders.values())
        self.text_width: int = denoiser.get("joint_attention_dim", clips)
        # Only the denoiser is quantised: it is most of the time, and the others tolerate it least.
        self.precision = "fp32" if cell.precision == "int8" else cell.precision
        self.outlines = ports.outlines(self)
        self.stages = {name: self._stage(name) for name in self.outlines}
        self.refiner = self._add_refiner() if cell.refiner else None
        if cell.precision == "int8" and any(stage.shares for stage in self.stages.values()):
            raise Unsupported(
                "precision=int8 is calibrated on one shape of call. Leave out deep_cache, "
                "guidance_until and refiner, and give lpw prompts of one length."
            )
        if self.checkpoint.is_onnx:
            check_onnx_pipeline(self)

    def at(self, **changes: Any) -> Model:
        """The same weights under another precision or workload."""
        cell = replace(self.cell, native_size=False, **changes)
        return Model(cell, self.cache, self.checkpoint, self.follows_a_base)

    @property
    def fingerprint(self) -> str:
        """Of everything in the checkpoint that shapes a picture."""
        source, content = self.checkpoint, self.cache.fingerprint
        vocabularies = [
            content(file for file in folder.iterdir() if file.is_file())
            for folder in source.tokenizers.values()
            if folder
        ]
        weights = {name: content(source.files(name)) for name in source.networks}
        settings = [source.tokenizer_options, source.scheduler, source.index]
        return digest([weights, vocabularies, settings, self.refiner and self.refiner.fingerprint])

    @property
    def is_plain(self) -> bool:
        """SD 1.x or 2.x, text to image, with nothing added."""
        return self.family is SD and not self.cell.add_ons

    def texts(self, prompt: str) -> list[str]:
        """What the text encoders are given."""
        both = self.guided and not self.zero_negative
        return [self.cell.negative_prompt, prompt] if both else [prompt]

    @cached_property
    def chunk_counts(self) -> list[int]:
        """The lengths, in CLIP's chunks, that the cell's prompts have. The first prompt's leads."""
        prompts = self.cell.prompts[: self.cell.runs]
        return list(dict.fromkeys(map(self._chunks_needed, prompts)))

    def chunks_for(self, prompt: str) -> int:
        needed = self._chunks_needed(prompt)
        return min((n for n in self.chunk_counts if n >= needed), default=max(self.chunk_counts))

    def text_length(self, chunks: int) -> int:
        clip = 0 if self.family is FLUX else next(iter(self.encoders.values())).tokens.length
        return chunks * clip + self.t5_tokens * self.family.flow

    def time_ids(self, negative: bool) -> list[float]:
        """SDXL's original size and crop, then its target size or the refiner's aesthetic score."""
        size = [float(self.cell.height), float(self.cell.width)]
        scored = self.checkpoint.index.get("requires_aesthetics_score")
        return [*size, 0.0, 0.0, *([AESTHETIC_SCORES[negative]] if scored else size)]

    def scheduler(self) -> Any:
        from tinydiffusion.models.accelerated import Accelerated
        from tinydiffusion.models.schedulers import make_scheduler

        cell = self.cell
        stock = make_scheduler(cell.scheduler, self.checkpoint.scheduler)
        skipped = self.skipped_steps if self.from_picture else None
        return Accelerated(stock, cell.steps, skipped) if cell.accelerated else stock

    @property
    def fp32_parts(self) -> list[str]:
        """What stays in fp32 though the cell asks for less."""
        stages = {name: stage for name, stage in self.stages.items() if not stage.shares}
        if self.cell.precision == "int8":
            return [name for name, stage in stages.items() if not stage.calibration]
        whole = [name for name, stage in stages.items() if stage.precision != self.precision]
        return whole + [f"{name}.attention" for name, stage in stages.items() if stage.overflows]

    def precision_of(self, network: str) -> str:
        """T5's activations, and those of SDXL's VAE, pass fp16's range."""
        upcast = self.family is SDXL and self.checkpoint.config("vae").get("force_upcast", True)
        overflows = network == self.family.encoders.get("t5") or (network == "vae" and upcast)
        return "fp32" if overflows and self.precision == "fp16" else self.precision

    def network(self, name: str, precision: str, mapped: bool = False) -> Any:
        """The diffusers or transformers module, on the CPU."""
        from tinydiffusion.models.weights import networks

        if self.checkpoint.is_onnx:
            raise Unsupported(
                "These weights are ONNX, and this engine needs torch's. Use engine=ort, or a "
                "diffusers folder."
            )
        folder = self.checkpoint.networks[name]
        module = networks.load(self.checkpoint.component(name), folder, precision, mapped)
        if self._overflows(name, precision):
            networks.keep_attention_in_fp32(module)
        return module

    def adapt(self, stage: str, network: Any) -> torch.nn.Module:
        """`network` in the stage's tensors-in, tensor-out form."""
        from tinydiffusion.models import adapters

        outline = self.outlines[stage]
        return getattr(adapters, outline.adapter)(network, **outline.settings)

    def component(self, stage: str) -> dict[str, Any]:
        owner = self.refiner if self.refiner and stage.startswith("refiner") else self
        return owner.checkpoint.component(self.outlines[stage].network)

    def skeleton(self, stage: str) -> Any:
        """The stage's module on the meta device: shapes, and no weights."""
        import torch

        from tinydiffusion.models.architectures import construct

        with torch.device("meta"):
            network = construct(self.component(stage))
        return self.adapt(stage, network.to("meta")).eval().requires_grad_(False)

    def _module(self, stage: str, precision: str, mapped: bool) -> torch.nn.Module:
        network = self.network(self.outlines[stage].network, precision, mapped)
        if unused := {"vae": "encoder", "encode": "decoder"}.get(stage):
            delattr(network, unused)
        return self.adapt(stage, network).eval()

    def _overflows(self, network: str, precision: str) -> bool:
        upcast = self.checkpoint.config(network).get("upcast_attention")
        return precision == "fp16" and bool(upcast) and not self.checkpoint.is_onnx

    def _chunks_needed(self, prompt: str) -> int:
        if self.family is FLUX:  # it reads only CLIP's summary of the first chunk
            return 1
        return max(e.tokens.chunks(t) for e in self.encoders.values() for t in self.texts(prompt))

    def _encoders(self) -> dict[str, Encoder]:
        encoders = {}
        for name, network in self.family.encoders.items():
            if network not in self.checkpoint.networks:
                continue
            config, t5 = self.checkpoint.config(network), name == "t5"
            length = self.t5_tokens if t5 else config.get("max_position_embeddings", 77)
            width = config["d_model" if t5 else "hidden_size"]
            projects = self.checkpoint.component(network)["class"].endswith("WithProjection")
            pooled = config["projection_dim"] if projects else width * (self.family is FLUX)
            if t5 or self.family is SD:
                pooled = 0
            tokens = Tokens(self.checkpoint, network, length, t5, self.cell.lpw)
            encoders[name] = Encoder(network, tokens, width, pooled)
        return encoders

    def _stage(self, name: str) -> Stage:
        outline = self.outlines[name]
        files, precision = (
            self.checkpoint.files(outline.network),
            self.precision_of(outline.network),
        )
        form = [outline.adapter, outline.settings, [port.name for port in outline.inputs]]
        quantised = self.cell.precision == "int8" and name == "unet"
        # Odd sizes make a UNet upsample to the size of its skip connection, which is right at
        # every size; even ones would fix the factor at 2.
        unit = self.scale * (2 if self.family.flow else 1)
        return Stage(
            name,
            outline.inputs,
            outline.output,
            precision,
            digest([self.cache.fingerprint(files), form]),
            partial(self._module, name),
            outline.max_batch,
            partial(ports.axes_at, self),
            (9 * unit, 11 * unit),
            outline.timed_as,
            outline.shares,
            overflows=self._overflows(outline.network, precision),
            onnx_file=files[0] if self.checkpoint.is_onnx else None,
            calibration=partial(trajectories, self) if quantised else None,
        )

    def _add_refiner(self) -> Model:
        cell = add_ons.refiner_cell(self.cell)
        checkpoint = add_ons.refiner_checkpoint(cell, self.checkpoint, self.cache)
        refiner = Model(cell, self.cache, checkpoint, follows_a_base=True)
        for name, stage in refiner.stages.items():
            shares = "clip_2" if name == "clip_2" else stage.shares and f"refiner_{stage.shares}"
            ours = f"refiner_{name}"
            self.outlines[ours] = refiner.outlines[name]
            self.stages[ours] = replace(stage, name=ours, shares=shares, timed_as="refiner")
        return refiner

    def _check_networks(self, denoiser: dict[str, Any], vae: dict[str, Any]) -> None:
        channels = self.latent_shape[1] * (4 if self.family is FLUX else 1)
        if denoiser.get("in_channels", 4) != channels or denoiser.get("time_cond_proj_dim"):
            raise Unsupported(
                "This denoiser takes a mask, a depth map or another VAE's latents, or is a UNet "
                "with embedded guidance. Use a plain text-to-image checkpoint and its kind of VAE."
            )
        if vae.get("latents_mean") is not None:
            raise Unsupported("This VAE normalises its latents by channel. Use another with vae=.")
        if patches := denoiser.get("pos_embed_max_size"):
            largest = patches * denoiser.get("patch_size", 2) * self.scale
            if max(self.cell.height, self.cell.width) > largest:
                raise Unsupported(f"This model takes a height and width of at most {largest}.")


def _find(cell: Cell, cache: Cache) -> Checkpoint:
    if index := families.known_index(cell):  # before any download
        families.check_request(cell, index)
    checkpoint = add_ons.assemble(cell, cache)
    if not cell.lora:
        return checkpoint
    own = {
        n: f for n, f in checkpoint.networks.items() if n not in ("controlnet", "safety_checker")
    }
    plain_cell = replace(cell.without_add_ons(), precision="fp32", accelerated=False)
    plain = Model(plain_cell, cache, replace(checkpoint, networks=own))
    merged = lora.merged(plain, [Path(file) for file in cell.lora], cell.lora_scale)
    return replace(merged, networks=checkpoint.networks | merged.networks)
