"""The search, on an invented machine whose best setting is known."""

import itertools
from pathlib import Path

import pytest

import tinydiffusion
from tinydiffusion.cli.main import main
from tinydiffusion.result import Result
from tinydiffusion.tune.search import ROLES, Search, Space, Trial

TIMES = {"torch": (2, 100, 30), "fused": (9, 50, 25), "ort": (3, 80, 8)}


class Invented:
    def __init__(self):
        self.tried = []

    def run(self, choice, whole, final=False):
        self.tried.append(choice)
        engines = [choice.get(f"engine.{role}", choice["engine"]) for role in ROLES]
        int8, low = choice["precision"] == "int8", choice["memory"] == "low"
        if (int8 and engines[1] != "ort") or (low and choice["engine"] not in ("torch", "fused")):
            return None
        ms = {
            role: TIMES[engine][i]
            for i, (role, engine) in enumerate(zip(ROLES, engines, strict=True))
        }
        ms["unet"] *= (
            (1 + choice["guidance_until"]) / 2 / choice["deep_cache"] * (0.9 if int8 else 1)
        )
        ms = {
            role: value * (1.8 if choice["threads"] else 1) * (1 + low)
            for role, value in ms.items()
        }
        psnr_db = 60 - 8 * choice["deep_cache"] - 30 * (1 - choice["guidance_until"]) - 20 * int8
        fields = {"fidelity": {"psnr_db": psnr_db}, "peak_rss_mb": 900 if low else 5000}
        return Trial(
            choice, Result(status="ok", cell_id="", round=0, config={}, **fields), ms, whole
        )


def space():
    places = [{"engine": engine, "provider": "cpu"} for engine in TIMES]
    return Space(
        places, ["auto", "int8"], [None, 1], ["normal", "low"], [1, 2, 3, 5], [1, 0.8, 0.6]
    )


@pytest.mark.parametrize(
    ("min_psnr", "max_memory"), [(50, None), (35, None), (10, None), (35, 1000)]
)
def test_it_finds_the_best_of_an_exhaustive_sweep_in_few_trials(min_psnr, max_memory):
    bench, axes = Invented(), {k: v for k, v in vars(space()).items() if k not in ("places", "mix")}
    search = Search(space(), bench, min_psnr, max_memory)
    best, tried = search.run(), len(bench.tried)
    mixtures = [
        {"engine": "mixed", **{f"engine.{r}": e for r, e in zip(ROLES, engines, strict=True)}}
        for engines in itertools.product(TIMES, repeat=3)
    ]
    every = (
        bench.run(place | dict(zip(axes, values, strict=True)), True)
        for place in [*space().places, *mixtures]
        for values in itertools.product(*axes.values())
    )
    allowed = [trial.total_ms for trial in every if trial and search.meets_limits(trial)]
    assert best.whole and search.meets_limits(best)
    assert best.total_ms <= 1.05 * min(allowed) and tried < 25


def test_nothing_within_the_limits_is_no_winner():
    assert Search(space(), Invented(), 99, None).run() is None


def test_the_winner_goes_back_to_the_command_line_and_to_python(bench, capsys):
    words = ("engine=torch", "precision=auto", "threads=1", "deep_cache=1,2", "guidance_until=1")
    work = ("steps=6", "prompt=a red circle, on: white", "tracking.enabled=false")
    code, output = bench.command("tune", *words, *work, "min_psnr=5", "-o", "best.yaml")
    assert code == 0 and "confirming" in output, output
    assert main(["best.yaml", "--cfg", "job", "seed=4"]) == 0
    assert "a red circle, on: white" in capsys.readouterr().out
    config = tinydiffusion.load("best.yaml").config
    assert (config["steps"], "(lossy)" in Path("best.yaml").read_text()) == (
        6,
        config["deep_cache"] > 1,
    )


def test_random_weights_are_never_traded(monkeypatch, capsys):
    searches = []
    monkeypatch.setattr(Search, "run", lambda search: searches.append(search))
    assert main(["tune", "weights=random", "tracking.enabled=false"]) == 1
    (found,) = (search.space for search in searches)
    assert (found.precision, found.deep_cache, found.guidance_until) == (["auto"], [1], [1])
    assert "only lossless" in capsys.readouterr().out


@pytest.mark.parametrize("word", ["budget=soon", "max_memory=4", "engine=fuse", "precision=fp8"])
def test_a_wrong_command_starts_nothing(word):
    assert main(["tune", word]) == 2 and not Path("outputs").exists()
