import json

import psutil
import pytest

from tinydiffusion.cli import export

from helpers import wait_for


def test_the_next_export_removes_what_a_killed_one_left(bench, tmp_path):
    driver = bench.start("export", "-m", "seed=1,2", "-o", "out")
    wait_for(lambda: list(tmp_path.glob("out/.export-*/log.txt")))
    export._remove_abandoned(tmp_path / "out")
    (work,) = tmp_path.glob("out/.export-*")  # a running export's folder stays
    processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
    for process in processes:
        process.kill()
    driver.communicate()
    assert work.exists()
    assert export.main(["engine=mixed", "engine.unet=ort", "precision=int8", "-o", "out"]) == 1
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_an_export_of_plans_records_their_scratch_memory(bench, tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    assert bench.command("export", "engine=trt_rtx", "-o", "plans")[0] == 0
    scratch_mb = json.loads((tmp_path / "plans/export.json").read_text())["scratch_mb"]
    assert set(scratch_mb) == {"clip", "unet", "vae"} and min(scratch_mb.values()) > 0
