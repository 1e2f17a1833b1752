"""Stored sweeps with invented timings, for the code that reads results."""

import numpy as np
from PIL import Image

from tinydiffusion.result import REFERENCE, Result, summarise
from tinydiffusion.sweep.folder import Sweep

SHARES = {"prep": 0.01, "clip": 0.04, "unet": 0.7, "vae": 0.24, "serving": 0.01, "total": 1}


def result(cell, total_ms, rng, noise=0.01, machine="a", **fields):
    totals = total_ms * np.exp(rng.normal(0, noise) + rng.normal(0, noise, 5))
    samples = {name: (totals * share).tolist() for name, share in SHARES.items()}
    usual = {
        "config": cell.config | {"provider": "cpu", "precision": "fp32"},
        "stats_ms": {name: summarise(values) for name, values in samples.items()},
        "peak_rss_mb": 500 + total_ms,
        "fidelity": {"psnr_db": 30.0 if cell.lossy else 80.0},
        "setup_s": {"load": 1.0, "first_image": total_ms / 1000},
        "machine": {"id": machine * 16, "cpu": "Some CPU", "versions": {"torch": "2.13"}},
    }
    return Result(
        status="ok", cell_id=cell.id, round=cell.round, samples_ms=samples, **usual | fields
    )


def sweep(cells, total_ms, seed=0, **fields):
    """`total_ms` takes a cell. None makes it fail."""
    made, rng = Sweep.create(cells, [], {}), np.random.default_rng(seed)
    for folder in made.folders:
        cell = type(cells[0]).load(folder)
        if (ms := total_ms(cell)) is None:
            Result.without_timings(cell, "failed", "It <b>broke</b>.").save(folder)
            continue
        result(cell, ms, rng, **fields).save(folder)
        (folder / "images").mkdir()
        Image.new("RGB", (64, 64), (200, 10, 10)).save(folder / "images/000.png")
        Image.new("RGB", (64, 64), (190, 10, 10)).save(folder / REFERENCE)
    return made
