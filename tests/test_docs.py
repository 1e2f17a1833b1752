import re
import shlex

import pytest

from tinydiffusion.cli.main import SUBCOMMANDS
from tinydiffusion.engines.base import bundled_engines
from tinydiffusion.engines.optimum import PACKAGES

from helpers import TESTS, cells

PAGES = {
    p.name: p.read_text("utf-8")
    for p in [TESTS.parent / "README.md", *TESTS.parent.glob("docs/*.md")]
}
COMMANDS = [
    words
    for text in PAGES.values()
    for line in re.findall(r"^    (?:scripts/run |python -m )?tinydiffusion (.*)", text, re.M)
    if (words := shlex.split(line, comments=True))[0] not in (*SUBCOMMANDS, "[key=value")
    and "engine.python" not in line
]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_each_command_composes(words):
    assert cells(*(word for word in words if word != "-m"), multirun="-m" in words)


def test_the_example_engine_runs(bench, tmp_path, monkeypatch):
    python, yaml = re.findall(r"```\w+\n(.*?)```", PAGES["extending.md"], re.S)
    (tmp_path / "traced.py").write_text(python)
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/traced.yaml").write_text(yaml)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("helpers.CONF", tmp_path)
    assert bench.ok("engine=traced").fidelity["psnr_db"] >= 50


def test_the_engines_page_is_complete():
    table = "".join(re.findall(r"^\| `.*", PAGES["engines.md"].partition("## Precision")[0], re.M))
    assert all(f"`{name}`" in table for name in bundled_engines())
    assert all(package in PAGES["engines.md"] for package in PACKAGES.split())
