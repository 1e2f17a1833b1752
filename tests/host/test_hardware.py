import itertools
import mmap
import os
import sys
import time
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from tinydiffusion.host import nvidia
from tinydiffusion.host.machine import core_kinds
from tinydiffusion.measure import memory, timing

MB = 2**20


@pytest.fixture
def nvml(monkeypatch):
    """Two GPUs, where CUDA's device 0 is NVML's second."""

    def missing(*args):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def offer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvmlDevice{name}", function or missing)

    gpus = {"GPU-aaa": 1, "GPU-bbb": 2}
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid="bbb"))
    offer(
        GetHandleByUUID=lambda uuid: gpus.get(uuid) or missing(),
        GetMemoryInfo=lambda gpu: SimpleNamespace(used=gpu * 1000 * MB),
        GetComputeRunningProcesses=lambda gpu: [
            SimpleNamespace(pid=os.getpid(), usedGpuMemory=gpu * 100 * MB)
        ],
        GetTotalEnergyConsumption=None,
    )
    return offer


def reading():
    found = memory.gpu_gauge("cuda", nvidia.running_gpu())
    if found is None:
        return None
    found[0].close()
    return found[0].take_peak_mb(), found[1]


def test_nvml_watches_the_card_that_runs(nvml):
    assert reading() == (200, "process")


@pytest.mark.parametrize(
    "processes",
    [
        None,
        lambda gpu: [SimpleNamespace(pid=-1, usedGpuMemory=5)],
        lambda gpu: [SimpleNamespace(pid=os.getpid(), usedGpuMemory=None)],
    ],
    ids=["unsupported", "host ids", "no sizes"],
)
def test_without_process_figures_memory_is_labelled_device_wide(nvml, processes):
    nvml(GetComputeRunningProcesses=processes)
    assert reading() == (2000, "device")


def test_without_nvml_there_is_no_figure(nvml, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert reading() is None


@pytest.mark.parametrize("has_energy", [True, False])
def test_gpu_readings_reach_the_result(bench, nvml, monkeypatch, has_energy):
    model, engine = bench.engine("runs=3", "batch_size=2")
    pipeline = engine.pipeline(model)
    millijoules = itertools.count(1000, 6000)
    nvml(GetTotalEnergyConsumption=(lambda gpu: next(millijoules)) if has_energy else None)
    monkeypatch.setattr(timing.Clock, "on", lambda device: timing.Clock())
    monkeypatch.setattr(timing, "MIN_ENERGY_WINDOW_S", 0)
    measured = timing.measure(model.cell, "cuda", lambda: pipeline, bench.root)
    fields = timing.result_fields(measured, model.cell)
    assert fields["gpu_energy_j"] == (3 if has_energy else None)
    assert fields["memory"]["gpu"]["first_mb"] == fields["memory"]["gpu"]["later_mean_mb"] == 200


@pytest.mark.parametrize("sampled", [False, True])
def test_a_peak_belongs_to_its_own_interval(sampled):
    levels = [psutil.Process().memory_info().rss]
    gauge = memory.SampledGauge(lambda: levels[-1]) if sampled else memory.host_gauge()
    gauge.take_peak_mb()
    with mmap.mmap(-1, 300 * MB) as block:
        block[:: 2**12] = bytes(300 * MB // 2**12)
        levels.append(levels[0] + 300 * MB)
        time.sleep(0.2)
        levels.pop()
    assert gauge.take_peak_mb() - gauge.take_peak_mb() > 250
    gauge.close()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS is asked through sysctl")
@pytest.mark.parametrize(
    ("files", "kinds"),
    [
        ({}, (3, 0)),
        ({"cpu_atom/cpus": "2-3"}, (1, 2)),
        (
            {f"system/cpu/cpu{i}/cpu_capacity": c for i, c in enumerate([1024, 1024, 870, 400])},
            (2, 1),
        ),
    ],
)
def test_performance_and_efficiency_cores(tmp_path, files, kinds):
    siblings = enumerate(["0-1", "0-1", "2", "3"])
    files = files | {f"system/cpu/cpu{i}/topology/thread_siblings_list": s for i, s in siblings}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert core_kinds(tmp_path) == kinds
