"""A transformer's tokens are square patches of the latents, row by row."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def to_tokens(latents: Tensor, patch: int) -> Tensor:
    batch, channels, height, width = latents.shape
    patches = latents.reshape(batch, channels, height // patch, patch, width // patch, patch)
    return patches.permute(0, 2, 4, 1, 3, 5).reshape(batch, -1, int(channels) * patch**2)


def to_latents(tokens: Tensor, height: int, width: int, patch: int) -> Tensor:
    batch, channels = tokens.shape[0], int(tokens.shape[2]) // patch**2
    patches = tokens.reshape(batch, height // patch, width // patch, channels, patch, patch)
    return patches.permute(0, 3, 1, 4, 2, 5).reshape(batch, channels, height, width)
