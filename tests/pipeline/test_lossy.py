"""`deep_cache`, `guidance_until`, and an engine for each stage."""

import pytest
import torch

from tinydiffusion.measure.fidelity import psnr_db
from tinydiffusion.pipeline.parts import seeded_inputs

LOSSY = ("steps=8", "deep_cache=3", "guidance_until=0.5")
slow = pytest.mark.slow


@pytest.mark.parametrize("weights", ["tiny", "sdxl"])
def test_a_shallow_call_on_fresh_features_is_the_whole_call(bench, shelf, weights):
    stage = bench.model("deep_cache=2", f"weights={shelf[weights]}").stages["unet"]
    unet, inputs = stage.load(), seeded_inputs(stage, 0)
    predicted, deep = unet(*inputs).tensor_split([4], dim=1)
    torch.testing.assert_close(unet(*inputs, deep), predicted)


def test_the_calls_that_run(bench):
    from tinydiffusion.pipeline.loop import Untimed, join_stages

    model, calls = bench.model(*LOSSY), []
    stages = {
        name: lambda *inputs, stage=stage: calls.append(stage.name) or stage.output.zeros()
        for name, stage in model.stages.items()
    }
    join_stages(model, stages, "cpu").generate("", Untimed())
    assert [name.removeprefix("unet") for name in calls[1:-1]] == [
        *("", "_shallow", "_shallow", ""),
        *("_unguided_shallow", "_unguided_shallow", "_unguided", "_unguided_shallow"),
    ]


@pytest.mark.parametrize(
    "engine",
    [
        "engine=fused",
        "engine=mixed engine.clip=ort engine.unet=fused engine.vae=openvino",
        *(pytest.param(f"engine={name}", marks=slow) for name in ("ort", "openvino", "compile")),
    ],
)
def test_every_engine_makes_the_same_lossy_picture(bench, engine):
    assert bench.ok(*LOSSY).fidelity["psnr_db"] < 50  # against the lossless stock picture
    (eager,) = bench.images()
    bench.ok(*LOSSY, *engine.split())
    assert psnr_db(bench.images()[0], eager) >= 50


def test_the_baseline_is_never_lossy(bench):
    assert bench.run("engine=diffusers", "deep_cache=2").status == "unsupported"
