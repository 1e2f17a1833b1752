"""What planning assumes of a pipeline that keeps its own loop. It has no `FAMILY`."""

from __future__ import annotations

from tinydiffusion.models.families.base import Config, Family


class UnlistedUnet(Family):
    name = "This pipeline"
    strength = 0.8


class UnlistedTransformer(UnlistedUnet):
    denoiser = "transformer"
    half = "bf16"  # recent transformers are trained in it, and many overflow fp16


def stand_in(index: Config) -> Family:
    return UnlistedTransformer() if "transformer" in index else UnlistedUnet()
