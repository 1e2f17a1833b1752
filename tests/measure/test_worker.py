import getpass
import json
import socket
import subprocess
import sys
from dataclasses import asdict

import pytest

from tinydiffusion.result import STAGES, Result


@pytest.mark.parametrize("engine", ["torch", "diffusers"])
def test_samples(bench, engine):
    result = bench.ok(f"engine={engine}", "steps=4", "warmup=1", "runs=5")
    samples, loop = result.samples_ms, result.loop_samples_ms
    assert {name: len(values) for name, values in samples.items()} == dict.fromkeys(
        (*STAGES, "totalcom", "total"), 5
    )
    assert len(loop["unet_call"]) == 20
    for run, total in enumerate(samples["total"]):
        assert sum(samples[stage][run] for stage in STAGES) == pytest.approx(total, rel=0.01)
        assert samples["totalcom"][run] == pytest.approx(total - samples["prep"][run])
        assert loop["unet_network"][run] + loop["unet_scheduler"][run] <= samples["unet"][run]
    assert set(result.setup_s) == {"load", "first_image"}
    assert result.memory["rss"]["later_std_mb"] is not None
    assert "gpu" not in result.memory and result.gpu_energy_j is None


def test_pndm_rates_divide_by_its_extra_call(bench):
    result = bench.ok("scheduler=pndm", "steps=20", "verify=false")
    assert result.denoiser_calls == 21
    assert result.unet_it_per_s == pytest.approx(21_000 / result.median_ms("unet"))


def test_slow_warm_ups_are_not_samples(bench):
    words = ("engine=faulty", "engine.fault=slow_start", "warmup=3", "runs=3", "batch_size=4")
    result = bench.ok(*words, "verify=false")
    assert len(result.samples_ms["total"]) == 3 and len(bench.images()) == 12
    assert max(result.samples_ms["vae"]) < 1500 < result.setup_s["first_image"] * 1000
    assert result.images_per_s == pytest.approx(4000 / result.median_ms("total"))


def test_warm_ups_change_no_picture_and_prompts_cycle(bench, tmp_path):
    (tmp_path / "two.txt").write_text("a red circle\na blue square")
    pictures = []
    for warmup in (0, 3):
        bench.ok("prompts_file=two.txt", "runs=3", f"warmup={warmup}", "scheduler=euler_a")
        pictures.append([image.tobytes() for image in bench.images()])
    assert pictures[0] == pictures[1]
    assert pictures[0][0] == pictures[0][2] != pictures[0][1]


@pytest.mark.parametrize(
    ("fault", "verify", "cause"),
    [("one_nan", False, "NaN"), ("black", False, "black"), ("wrong", True, "unet stage is 0.02")],
)
def test_a_bad_picture_fails_the_cell(bench, fault, verify, cause):
    result = bench.run("engine=faulty", f"engine.fault={fault}", f"verify={verify}")
    assert result.status == "failed" and cause in result.error
    assert not result.samples_ms


@pytest.mark.parametrize(
    ("prompt", "cut"), [("word " * 200, True), ("", False)], ids=["long", "empty"]
)
def test_prompt_length(bench, prompt, cut):
    result = bench.ok(f"prompt={prompt}", "warmup=1", "runs=2")
    assert result.prompt_truncated == cut and sum("was cut" in w for w in result.warnings) == cut


def test_a_result_describes_the_machine_without_naming_it(bench):
    result = bench.ok("label=bench 3", "threads=1", "provider=auto", "verify=false")
    machine = result.machine
    assert (machine["label"], machine["threads"]) == ("bench 3", 1)
    assert machine["cpu"] and machine["ram_mb"] > 0 and "torch" in machine["versions"]
    assert "auto" not in (result.config["provider"], result.config["precision"])
    words = set(json.dumps(asdict(result)).replace("/", '"').split('"'))
    assert not {socket.gethostname(), getpass.getuser()} & words


def test_a_cell_replays_alone_and_its_result_then_stays(bench):
    command = [sys.executable, "-m", "tinydiffusion.measure", bench.plan("verify=false")]
    subprocess.run(command, check=True, capture_output=True)
    first = Result.load(bench.folder)
    assert subprocess.run(command, capture_output=True).returncode == 2
    assert first.status == "ok" and Result.load(bench.folder) == first
