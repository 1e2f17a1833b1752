"""Train `tiny`, the miniature Stable Diffusion inside the package.

    python scripts/train_tiny.py tinydiffusion/models/data/tiny

First the VAE, then the UNet and the text encoder together on cached latents. Everything is seeded,
but another CPU or torch version rounds differently and so arrives at slightly different weights.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from shapes import COLOURS, SCENES, SHAPES, SIZE, draw, judge

TEXT_WIDTH = 64
STEPS, GUIDANCE = 20, 3.0  # the defaults in conf/model/tiny.yaml


def write_tokenizer(folder: Path) -> CLIPTokenizer:
    """CLIP's byte-level alphabet, so that any text encodes, and a token for each caption word."""
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(letter + "</w>" for letter in alphabet)]
    merges: list[tuple[str, str]] = []
    words = [[*w[:-1], w[-1] + "</w>"] for w in (*COLOURS, *SHAPES, "on", "background")]
    while unfinished := [word for word in words if len(word) > 1]:
        left, right = unfinished[0][:2]
        merges.append((left, right))
        tokens.append(left + right)
        for word in words:
            for i in reversed(range(len(word) - 1)):
                if word[i : i + 2] == [left, right]:
                    word[i : i + 2] = [left + right]
    tokens = [*dict.fromkeys(tokens), "<|startoftext|>", "<|endoftext|>"]
    folder.mkdir(parents=True, exist_ok=True)
    # transformers 4 needs these two files, and 5 does not write them.
    vocabulary = {token: i for i, token in enumerate(tokens)}
    (folder / "vocab.json").write_text(json.dumps(vocabulary), encoding="utf-8")
    lines = ["#version: 0.2", *(" ".join(pair) for pair in merges)]
    (folder / "merges.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return CLIPTokenizer.from_pretrained(folder, model_max_length=77)


def pictures(scenes: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
    batch = np.stack([draw(SCENES[i], rng) for i in scenes])
    return torch.from_numpy(batch).permute(0, 3, 1, 2) / 127.5 - 1


def fit(name: str, net: torch.nn.Module, loss: Callable[[], torch.Tensor], steps: int) -> None:
    optimiser = torch.optim.AdamW(net.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    started, recent = time.monotonic(), []
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        recent.append(value.item())
        if step % 100 == 0 or step == steps:
            elapsed = time.monotonic() - started
            print(f"{name} {step}/{steps} loss {np.mean(recent):.4f} {elapsed:.0f} s", flush=True)
            recent.clear()
    net.eval().requires_grad_(False)


def train_vae(steps: int, rng: np.random.Generator) -> AutoencoderKL:
    vae = AutoencoderKL(
        block_out_channels=(16, 32, 32, 64),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=4,
        sample_size=SIZE,
    )

    def loss() -> torch.Tensor:
        target = pictures(rng.integers(len(SCENES), size=8), rng).contiguous()
        posterior = vae.encode(target).latent_dist
        decoded = vae.decode(posterior.sample()).sample
        error = F.l1_loss(decoded, target) + 4 * F.mse_loss(decoded, target)
        return error + 1e-5 * posterior.kl().mean()

    fit("vae", vae, loss, steps)
    return vae


def train_pipeline(
    vae: AutoencoderKL, tokenizer: CLIPTokenizer, steps: int, rng: np.random.Generator
) -> StableDiffusionPipeline:
    scenes = np.tile(np.arange(len(SCENES)), 80)
    latents = torch.cat(
        [vae.encode(pictures(part, rng)).latent_dist.mean for part in np.split(scenes, 80)]
    )
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 5))
    latents = latents.contiguous() * vae.config.scaling_factor
    captions = [*(scene.caption for scene in SCENES), ""]
    ids = tokenizer(captions, padding="max_length", return_tensors="pt").input_ids

    text_encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=TEXT_WIDTH,
            intermediate_size=2 * TEXT_WIDTH,
            projection_dim=TEXT_WIDTH,
            num_hidden_layers=2,
            num_attention_heads=2,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    unet = UNet2DConditionModel(
        sample_size=SIZE // 8,
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,  # diffusers reads this as the number of heads
        cross_attention_dim=TEXT_WIDTH,
    )
    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )

    def loss() -> torch.Tensor:
        picks = rng.integers(len(scenes), size=32)
        text = np.where(rng.random(32) < 0.1, len(SCENES), scenes[picks])  # 10% empty prompts
        clean, timesteps = latents[picks], torch.randint(1000, (32,))
        noise = torch.randn_like(clean)
        noisy = scheduler.add_noise(clean, noise, timesteps)
        predicted = unet(noisy, timesteps, text_encoder(ids[text])[0]).sample
        return F.mse_loss(predicted, scheduler.get_velocity(clean, noise, timesteps))

    fit("unet", torch.nn.ModuleList([unet, text_encoder]), loss, steps)
    return StableDiffusionPipeline(
        vae, text_encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the miniature Stable Diffusion.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vae-steps", type=int, default=3000)
    parser.add_argument("--unet-steps", type=int, default=4000)
    args = parser.parse_args()
    torch.manual_seed(0)
    rng = np.random.default_rng(0)

    tokenizer = write_tokenizer(args.folder / "tokenizer")
    pipeline = train_pipeline(train_vae(args.vae_steps, rng), tokenizer, args.unet_steps, rng)
    pipeline.tokenizer.init_kwargs.pop("name_or_path", None)
    pipeline.save_pretrained(args.folder)

    images = pipeline(
        [scene.caption for scene in SCENES],
        num_inference_steps=STEPS,
        guidance_scale=GUIDANCE,
        generator=torch.Generator().manual_seed(0),
    ).images
    right = sum(judge(np.asarray(i)) == scene for i, scene in zip(images, SCENES, strict=True))
    print(f"{right} of {len(SCENES)} captions came out right")


if __name__ == "__main__":
    main()
