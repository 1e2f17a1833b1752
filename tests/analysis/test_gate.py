"""The checks of `compare` beside time, and what one round may claim."""

import json

import pytest

from tinydiffusion.analysis.rows import csv_row
from tinydiffusion.cli.main import main

import made_up
from helpers import cells


@pytest.fixture(scope="module")
def grid():
    return cells("height=64,128,256", "rounds=4")


def sweep(grid, **fields):
    return made_up.sweep(grid, lambda cell: 100, noise=0.002, **fields)


def failed(capsys, *flags):
    code = main(["compare", "previous", "latest", "--json", *flags])
    checks = {one["check"] for one in json.loads(capsys.readouterr().out)["failures"]}
    assert code == bool(checks)
    return checks


def test_a_fall_in_fidelity(capsys, grid):
    sweep(grid, fidelity={"psnr_db": 89.0, "perceptual": 0.0})
    sweep(grid, fidelity={"psnr_db": 13.0, "perceptual": 0.5})
    assert not failed(capsys, "--fail-above", "5%", "--min-psnr", "13", "--max-perceptual", "0.5")
    assert failed(capsys, "--min-psnr", "35") == {"psnr"}
    assert failed(capsys, "--max-perceptual", "0.2") == {"perceptual"}
    assert main(["compare", "previous", "latest"]) == 0
    assert "image B   visibly different (13.0 dB" in capsys.readouterr().out


def test_the_fixed_reference_counts_if_there_is_one(capsys, grid):
    fidelity = {"psnr_db": 86.0, "fixed": {"psnr_db": 12.0, "settings": "steps=20"}}
    sweep(grid)
    row = csv_row("", "", sweep(grid, fidelity=fidelity).results()[0].result)
    assert failed(capsys, "--min-psnr", "35") == {"psnr"}
    assert (row["psnr_db"], row["fixed_psnr_db"], row["image"]) == (86, 12, "visibly different")


def test_a_figure_that_is_absent_never_passes(capsys, grid):
    sweep(grid)
    sweep(grid, fidelity=None)
    assert failed(capsys, "--min-psnr", "0") == {"fidelity"}
    sweep(grid)
    assert failed(capsys, "--max-perceptual", "1") == {"perceptual"}


def test_a_rise_in_memory(capsys, grid):
    sweep(grid, peak_rss_mb=1000)
    sweep(grid, peak_rss_mb=1150)
    assert failed(capsys, "--fail-memory-above", "10%") == {"memory"}
    assert not failed(capsys, "--fail-memory-above", "20%")


def test_strict_refuses_missing_cells(capsys, grid):
    sweep(grid)
    sweep(grid)
    assert not failed(capsys, "--fail-above", "5%", "--strict")
    sweep([cell for cell in grid if cell.height == 64])
    assert not failed(capsys, "--fail-above", "5%")
    assert failed(capsys, "--strict") == {"missing"}


def test_strict_refuses_what_is_unresolved(capsys, grid):
    for _ in range(2):
        made_up.sweep(grid, lambda cell: 100, noise=0.3)
    assert failed(capsys, "--strict") == {"unresolved"}


def test_one_round_warns_and_gives_no_verdict(capsys, grid):
    for _ in range(2):
        sweep(grid[:3])
    assert main(["compare", "previous", "latest", "--fail-above", "5%"]) == 0
    printed = capsys.readouterr()
    assert "only one round" in printed.err and "tie" not in printed.out
    assert failed(capsys, "--strict") == {"unresolved"}


@pytest.mark.parametrize("flag", ["--min-psnr=nan", "--max-perceptual=-1", "--fail-memory-above=1"])
def test_a_wrong_limit_is_refused(capsys, flag):
    assert main(["compare", "a", "b", flag]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err
