import pytest
import torch
from torch import nn

from tinydiffusion.engines.fused import tuning
from tinydiffusion.engines.fused.kernels import portable


@pytest.mark.parametrize("size", [None, (26, 22), (25, 21)])
@torch.no_grad()
def test_bands_give_what_the_whole_picture_gives(monkeypatch, size):
    monkeypatch.setattr(portable, "BAND_BYTES", 3000)
    layer, norm, x = nn.Conv2d(8, 6, 3, padding=1), nn.GroupNorm(2, 8), torch.randn(2, 13, 11, 8)
    arguments = (x, norm, True, size, torch.randn(2, 6), torch.randn(2, *(size or (13, 11)), 6))
    whole, banded = (portable.Portable(b).product(layer)(*arguments) for b in (False, True))
    torch.testing.assert_close(banded, whole)


def trials(direct_s, winograd_s, size):
    direct = {"run_s": direct_s, "pack_s": 1, "bytes": size}
    return {"direct": direct, "winograd": {"run_s": winograd_s, "pack_s": 4, "bytes": 4 * size}}


def test_the_budget_goes_where_it_saves_most():
    layers = {"deep": trials(4, 2, 100), "wide": trials(8, 2, 10), "slower": trials(1, 2, 1)}

    def winograd(chosen):
        return {name for name, algorithm in chosen.items() if algorithm == "winograd"}

    assert winograd(tuning.choose({"unet": layers}, 1000)["unet"]) == {"deep", "wide"}
    assert winograd(tuning.choose({"unet": layers}, 310)["unet"]) == {"wide"}
    assert winograd(tuning.choose({"unet": layers}, 1)["unet"]) == set()
    assert winograd(tuning.choose_streamed(layers)) == {"wide"}
