import pytest
import torch
from diffusers import UNet2DConditionModel
from torch.utils.flop_counter import FlopCounterMode

from tinydiffusion.engines.fused import blocks
from tinydiffusion.engines.fused import engine as fused
from tinydiffusion.engines.fused.kernels.portable import Portable
from tinydiffusion.engines.offload import take_turns
from tinydiffusion.pipeline.parts import seeded_inputs

from helpers import edit_json


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-c++", "not found"), ("false", "could not")]
)
def test_without_a_compiler_it_runs_and_says_what_it_left_out(bench, monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    result = bench.ok("engine=fused", "warmup=1")
    (warning,) = result.warnings
    assert "left out Winograd" in warning and cause in warning
    assert result.runtime["kernels"] == "portable" and result.fidelity["psnr_db"] >= 60


def test_bf16_runs_only_on_a_cpu_that_has_it(bench, monkeypatch):
    monkeypatch.setattr(fused, "has_bf16", lambda: False)
    assert "no bf16" in bench.run("engine=fused", "precision=bf16").error
    monkeypatch.setattr(fused, "has_bf16", lambda: True)
    assert bench.ok("engine=fused", "precision=bf16").fidelity["relative_error"]["unet"] > 1e-4


@pytest.mark.parametrize(
    "design",
    [
        {
            "use_linear_projection": True,
            "upcast_attention": True,
            "transformer_layers_per_block": 2,
        },
        {"resnet_time_scale_shift": "scale_shift", "only_cross_attention": True, "act_fn": "mish"},
        {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "mid_block_type": None},
    ],
    ids=["sd2", "unknown blocks", "no early attention"],
)
def test_other_designs_at_an_odd_size(bench, tiny_copy, design):
    edit_json(tiny_copy / "unet/config.json", **design)
    config = UNet2DConditionModel.load_config(tiny_copy / "unet")
    config.pop("_use_default_values", None)
    UNet2DConditionModel.from_config(config).save_pretrained(tiny_copy / "unet")
    result = bench.ok(
        "engine=fused", f"weights={tiny_copy}", "height=72", "width=40", "batch_size=2"
    )
    assert max(result.fidelity["relative_error"].values()) < 1e-4


@torch.no_grad()
def test_what_does_not_change_is_computed_once(bench):
    def flop(call, inputs):
        with FlopCounterMode(display=False) as counter:
            call(*inputs)
        return counter.get_total_flops()

    from tinydiffusion.engines.fused.call import FusedCall

    stage = bench.model().stages["unet"]
    inputs, module = seeded_inputs(stage, 0), stage.load()
    stock = flop(module, inputs)
    blocks.fuse(module, Portable())
    call = FusedCall(stage, module)
    first, later = flop(call, inputs), flop(call, inputs)
    assert later < first < stock
    assert flop(call, [tensor.clone() for tensor in inputs]) == first  # a new image starts anew


def test_on_a_gpu_low_memory_keeps_one_stage_resident(monkeypatch):
    class Module(torch.nn.Module):
        place = "cpu"

        def to(self, device):
            self.place = device
            return self

        def forward(self):
            return [name for name, module in modules.items() if module.place == "cuda"]

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    modules = {"unet": Module(), "vae": Module()}
    calls = take_turns(modules, modules, "cuda")
    order = ["unet", "unet", "vae", "unet"]
    assert [calls[name]() for name in order] == [[name] for name in order]
