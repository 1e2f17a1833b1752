import pytest

from helpers import edit_json


@pytest.fixture
def overflowing(tiny_copy):
    """`tiny` as SD 2.1 is: its attention scores pass fp16's range, and its config says so."""
    from safetensors.torch import load_file, save_file

    file = tiny_copy / "unet/diffusion_pytorch_model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    for name in ("to_q", "to_k"):
        weights[f"mid_block.attentions.0.transformer_blocks.0.attn1.{name}.weight"] *= 1000
    save_file(weights, file)
    edit_json(tiny_copy / "unet/config.json", upcast_attention=True)
    return tiny_copy
