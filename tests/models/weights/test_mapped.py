import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tinydiffusion.errors import CellFailed
from tinydiffusion.models.architectures import TINY, architecture
from tinydiffusion.models.weights import networks

FILE = "diffusion_pytorch_model.safetensors"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_a_weight_is_mapped_only_while_it_is_held(tiny_copy):
    def mapped():
        return any(str(tiny_copy) in one.path for one in psutil.Process().memory_maps())

    unet = networks.load(architecture("tiny")["unet"], tiny_copy / "unet", "fp32", mapped=True)
    assert not mapped()
    weight = unet.conv_in.weight
    assert mapped() and torch.equal(weight, load_file(TINY / "unet" / FILE)["conv_in.weight"])
    del weight
    assert not mapped()


def test_half_weights_under_the_names_of_old_vaes(tiny_copy):
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    weights = {key: tensor.half() for key, tensor in load_file(TINY / "vae" / FILE).items()}
    for new, name in old.items():
        weights = {key.replace(new, name): tensor for key, tensor in weights.items()}
    save_file(weights, tiny_copy / "vae" / FILE)
    latents = torch.randn(1, 4, 4, 4)
    whole, mapped = (
        networks.load(architecture("tiny")["vae"], tiny_copy / "vae", "fp32", m)
        for m in (False, True)
    )
    torch.testing.assert_close(mapped.decode(latents).sample, whole.decode(latents).sample)


@pytest.mark.parametrize(("keep", "cause"), [(100_000, "cut short"), (4, "not a safetensors")])
def test_a_damaged_file_is_named(tiny_copy, keep, cause):
    file = tiny_copy / "unet" / FILE
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(CellFailed, match=cause):
        networks.load(architecture("tiny")["unet"], file.parent, "fp32", mapped=True)
