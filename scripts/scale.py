"""What the harness costs: for one cell, for a long sweep, and for reading many results.

Run it from an empty folder, on an idle machine.
"""

from __future__ import annotations

import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil

from tinydiffusion.result import Result
from tinydiffusion.sweep.folder import Sweep

COMMAND = [sys.executable, "-m", "tinydiffusion"]
IMPORTS = """
import gc, os
gc.set_threshold(200_000)
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextModel, CLIPTokenizer
os._exit(0)
"""


def run(*words: str) -> tuple[float, float]:
    """The command's seconds, and its own peak MB without its workers'."""
    started, peak = time.monotonic(), 0
    process = psutil.Popen(words, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    return time.monotonic() - started, peak / 2**20


def cell_overhead() -> Sweep:
    """The gap between two cells' ends holds everything that a cell costs, MLflow included."""
    run(*COMMAND, "-m", "seed=0,0,0,0,0,0,0")
    sweep = Sweep.all()[0]
    ends = [(folder / "result.json").stat().st_mtime for folder in sweep.folders]
    beside_work = []
    for folder, start, end in list(zip(sweep.folders[1:], ends, ends[1:], strict=False))[1:]:
        result = Result.load(folder)
        work_s = sum(result.setup_s.values()) + sum(result.samples_ms["total"]) / 1000
        beside_work.append(end - start - work_s)
    import_s = statistics.median(run(sys.executable, "-c", IMPORTS)[0] for _ in range(5))
    extra_s = statistics.median(beside_work) - import_s
    print(f"a warm cell: {extra_s:.1f} s beyond its work and {import_s:.1f} s of imports")
    return sweep


def long_sweeps() -> None:
    """Cells that end at their probe leave only the driver's own cost."""
    for cells in (20, 200):
        seconds, peak_mb = run(*COMMAND, "-m", "provider=npu", f"seed=range({cells})")
        print(f"{cells} cells: {seconds:.0f} s, driver {peak_mb:.0f} MB")


def many_results(sample: Path) -> None:
    result = Result.load(sample)
    for name in ("a", "b"):
        for seed in range(1000):
            folder = shutil.copytree(sample, Path(name, f"{seed:03d}"))
            replace(result.with_config(seed=seed), cell_id=str(seed)).save(folder)
    print(f"report of 1,000 cells: {run(*COMMAND, 'report', 'a')[0]:.1f} s")
    print(f"compare of 1,000 cells: {run(*COMMAND, 'compare', 'a', 'b')[0]:.1f} s")


if __name__ == "__main__":
    many_results(cell_overhead().folders[0])
    long_sweeps()
