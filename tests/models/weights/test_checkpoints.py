"""Every way of giving weights must end in the same picture as the bundled folder."""

import pickle
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tinydiffusion.models.architectures import TINY

UNET = "unet/diffusion_pytorch_model.safetensors"
CLIP = "text_encoder/model.safetensors"


def picture(bench, weights):
    bench.ok(f"weights={weights}", "verify=false")
    return bench.images()[0].tobytes()


def renamed(tensors, prefix, rules):
    out = {}
    for key, tensor in tensors.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        out[prefix + key] = tensor
    return out


def clip_weights():
    return renamed(load_file(TINY / CLIP), "", [(r"^text_model\.", "")])


def open_clip_layout():
    weights = clip_weights()
    for key in [key for key in weights if "q_proj" in key]:
        parts = [weights.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    rules = [
        (r"embeddings\.position_embedding\.weight", "positional_embedding"),
        (r"embeddings\.token", "token"),
        ("final_layer_norm", "ln_final"),
        (r"encoder\.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
    ]
    return renamed(weights, "cond_stage_model.model.", rules)


def original_layout(open_clip=False):
    """`tiny` under the key names of the original Stable Diffusion code."""

    def slot(side, first):
        return lambda m: (
            f"{side}_blocks.{first + 2 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}"
        )

    inner = {"norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1"}
    inner |= {"norm2": "out_layers.0", "conv2": "out_layers.3", "conv_shortcut": "skip_connection"}
    unet_rules = [
        (r"(resnets\.\d\.)(\w+)", lambda m: m[1] + inner[m[2]]),
        (r"down_blocks\.(\d)\.(resnets|attentions)\.(\d)", slot("input", 1)),
        (r"up_blocks\.(\d)\.(resnets|attentions)\.(\d)", slot("output", 0)),
        (r"down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
        (r"up_blocks\.0\.upsamplers\.0", "output_blocks.1.1"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle_block.1"),
        (r"time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        ("conv_in", "input_blocks.0.0"),
        ("conv_norm_out", "out.0"),
        ("conv_out", "out.2"),
    ]
    vae_rules = [
        (r"down_blocks", "down"),
        (r"up_blocks\.(\d)", lambda m: f"up.{3 - int(m[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("resnets", "block"),
        (r"samplers\.0", "sample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        ("to_", ""),
    ]
    vae = load_file(TINY / "vae/diffusion_pytorch_model.safetensors")
    vae = {key: t[..., None, None] if t.ndim == 2 else t for key, t in vae.items()}
    clip = renamed(clip_weights(), "cond_stage_model.transformer.text_model.", [])
    return (
        renamed(load_file(TINY / UNET), "model.diffusion_model.", unet_rules)
        | renamed(vae, "first_stage_model.", vae_rules)
        | (open_clip_layout() if open_clip else clip)
    )


@pytest.mark.parametrize("open_clip", [False, True], ids=["sd1", "sd2"])
def test_a_single_file(bench, open_clip):
    save_file(original_layout(open_clip), "one.safetensors")
    assert picture(bench, "one.safetensors") == picture(bench, "pretrained")


def test_bad_single_files(bench, tmp_path):
    def error(tensors):
        save_file(tensors, "bad.safetensors")
        return bench.run("weights=bad.safetensors").error

    whole = original_layout()
    assert "no Stable Diffusion UNet" in error({"lora": torch.ones(1)})
    assert "model=sd15" in error({"model.diffusion_model.x.attn2.to_k.weight": torch.ones(1, 768)})
    assert re.search("lacks|not a whole", error({k: t for k, t in whole.items() if "fc1" not in k}))
    (tmp_path / "bad.safetensors").write_bytes(b"<html>")
    assert "damaged" in bench.run("weights=bad.safetensors").error


@pytest.mark.parametrize("prefix", ["", "text_model."])
def test_a_folder_with_either_kind_of_clip_keys(bench, tiny_copy, prefix):
    save_file(renamed(clip_weights(), prefix, []), tiny_copy / CLIP)
    assert picture(bench, tiny_copy) == picture(bench, "pretrained")


def test_a_folder_with_only_fp16_variants(bench, tiny_copy):
    for file in list(tiny_copy.rglob("*.safetensors")):
        file.rename(file.with_suffix(".fp16.safetensors"))
    assert picture(bench, tiny_copy) == picture(bench, "pretrained")


def test_a_folders_own_configs_win(bench, tiny_copy):
    result = bench.ok("model=sd21", f"weights={tiny_copy}", "verify=false")
    assert (result.config["height"], bench.images()[0].shape) == (64, (64, 64, 3))


@pytest.mark.parametrize("file", [UNET, CLIP])
def test_missing_weights_are_not_filled_with_noise(bench, tiny_copy, file):
    tensors = {key: t.clone() for key, t in load_file(tiny_copy / file).items()}
    tensors.popitem()
    save_file(tensors, tiny_copy / file)
    assert "lacks 1 weights" in bench.run(f"weights={tiny_copy}").error


def test_a_pickle_is_never_opened(bench, tiny_copy, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    (tiny_copy / UNET).unlink()
    (tiny_copy / UNET).with_suffix(".bin").write_bytes(pickle.dumps(Trap()))
    assert "never loaded" in bench.run(f"weights={tiny_copy}").error
    assert not (tmp_path / "unpickled").exists()
