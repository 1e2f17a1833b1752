import json
import os
import subprocess
import sys
import time

import pytest

from tinydiffusion.cli.main import main
from tinydiffusion.host.cache import Cache
from tinydiffusion.host.cache_usage import usage_file

from helpers import TESTS

DAY_S = 86_400
READER = """
import sys
from pathlib import Path
from tinydiffusion.host.cache import Cache

def build(folder):
    print("building", flush=True)
    sys.stdin.read()

cache = Cache(Path("cache"), may_build=True)
cache.get("onnx", "old", {}, build)
cache.get("onnx", "next", {}, build)
"""


@pytest.fixture
def command(tmp_path, capsys):
    """On a cache of three entries of 1 MB, last used 30, 5 and 0 days ago."""
    for name, model, days in (("old", "sd15", 30), ("middle", "sdxl", 5), ("new", "tiny", 0)):
        cache = Cache(tmp_path / "cache", may_build=True)
        cache.use_for(model, "ort")
        entry = cache.get("onnx", name, {}, lambda to: (to / "w").write_bytes(bytes(2**20)) and {})
        os.utime(usage_file(entry.path), (time.time() - days * DAY_S - 60,) * 2)

    def run(*words, status=0):
        assert main(["cache", *words, "cache_dir=cache"]) == status
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


def left(tmp_path):
    return {path.name.partition("-")[0] for path in tmp_path.glob("cache/onnx/*") if path.is_dir()}


def test_the_list(command):
    rows = [line.split() for line in command().splitlines()[1:4]]
    assert [row[:3] for row in rows] == [[name, "ort", "1.0"] for name in ("tiny", "sdxl", "sd15")]
    oldest = json.loads(command("--json"))[-1]
    assert time.time() - oldest["last_used"] == pytest.approx(30 * DAY_S, rel=0.01)


def test_a_cell_s_entries_are_listed_under_its_model_and_engine(cold_bench, capsys):
    cold_bench.model("weights=random", "engine=ort")
    assert main(["cache", f"cache_dir={cold_bench.cache}"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["tiny", "ort"]


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        ("--older-than 1w", {"middle", "new"}),
        ("--max-size 1.5MB", {"new"}),
        ("--max-size 0", set()),
        ("--max-size 0 --dry-run", {"old", "middle", "new"}),
    ],
)
def test_pruning(command, tmp_path, words, kept):
    (tmp_path / "cache/photos/holiday-0123456789abcdef").mkdir(parents=True)
    command("prune", *words.split())
    assert left(tmp_path) == kept
    assert (tmp_path / "cache/photos/holiday-0123456789abcdef").exists()


def test_pruning_spares_what_a_running_command_uses_until_it_is_killed(command, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": str(TESTS.parent)}
    with subprocess.Popen([sys.executable, "-c", READER], env=environment, **pipes) as reader:
        reader.stdout.readline()
        assert "Kept 2 entries" in command("prune", "--max-size", "0")
        assert left(tmp_path) == {"old", "next"}
        reader.kill()
    command("prune", "--older-than", "1w")
    assert left(tmp_path) == {"old"}
    command("prune", "--max-size", "0")
    assert not left(tmp_path)


def test_verify_removes_what_is_damaged(command, tmp_path):
    next(tmp_path.glob("cache/onnx/old-*/w")).write_bytes(b"x" * 2**20)
    assert "w had changed" in command("verify", status=1)
    assert left(tmp_path) == {"middle", "new"}
    assert "none damaged" in command("verify")


@pytest.mark.parametrize("words", ["prune", "--max-size 1GB", "prune --max-size 20", "clean"])
def test_a_wrong_command_removes_nothing(command, tmp_path, words):
    assert command(*words.split(), status=2).startswith("error:")
    assert len(left(tmp_path)) == 3
