import pytest
import torch
from torch import nn

from tinydiffusion.engines.fused.kernels import portable


@pytest.mark.parametrize("size", [None, (26, 22), (25, 21)])
@torch.no_grad()
def test_bands_give_what_the_whole_image_gives(monkeypatch, size):
    monkeypatch.setattr(portable, "BAND_BYTES", 3000)
    layer, norm, x = nn.Conv2d(8, 6, 3, padding=1), nn.GroupNorm(2, 8), torch.randn(2, 13, 11, 8)
    arguments = (x, norm, True, size, torch.randn(2, 6), torch.randn(2, *(size or (13, 11)), 6))
    whole, banded = (portable.Portable(b).layer(layer)(*arguments) for b in (False, True))
    torch.testing.assert_close(banded, whole)
