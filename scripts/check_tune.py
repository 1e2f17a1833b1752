"""Holds `tinydiffusion tune` against an exhaustive sweep of the same choices, on `tiny`."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

import torch

import tinydiffusion
from tinydiffusion.cli.main import main
from tinydiffusion.config.config_file import to_words

MIN_PSNR_DB = 30
CHOICES = {
    "engine": ["fused", "torch", "openvino", "ort"],
    "precision": ["auto"],
    "threads": [2, 1],
    "deep_cache": [1, 2, 3],
    "guidance_until": [1.0, 0.6],
}

if __name__ == "__main__":
    best = Path(tempfile.mkdtemp(), "best.yaml")
    common = ["tracking.enabled=false", "runs=10", *to_words(CHOICES)]
    # Neither side should pay for the builds.
    tinydiffusion.benchmark(*common, threads=2, deep_cache=2, guidance_until=0.6, quiet=True)
    started = time.monotonic()
    main(["tune", *common, f"min_psnr={MIN_PSNR_DB}", "--out", str(best)])
    tune_s = time.monotonic() - started
    results = tinydiffusion.benchmark(*common, quiet=True)
    sweep_s = time.monotonic() - started - tune_s
    good = [r for r in results if r.status == "ok" and r.fidelity["psnr_db"] >= MIN_PSNR_DB]
    winner = min(good, key=lambda result: result.median_ms("total"))
    print("The sweep's best:", *to_words({key: winner.config[key] for key in CHOICES}))
    print(f"tune took {tune_s:.0f} s, and the sweep of {len(results)} cells {sweep_s:.0f} s")

    # The sweep's best figure is partly luck, so the two winners run again, call by call.
    pipelines = [
        tinydiffusion.load(best),
        tinydiffusion.load(**{k: winner.config[k] for k in CHOICES}),
    ]
    times: list[list[float]] = [[], []]
    for _ in range(40):
        for pipeline, samples in zip(pipelines, times, strict=True):
            torch.set_num_threads(pipeline.config["threads"])
            began = time.perf_counter()
            pipeline(winner.config["prompts"][0])
            samples.append(time.perf_counter() - began)
    tuned, swept = (1000 * statistics.median(samples) for samples in times)
    print(f"tune's pick takes {tuned:.1f} ms, and the sweep's {swept:.1f} ms")
