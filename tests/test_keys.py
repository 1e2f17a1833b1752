from dataclasses import replace

import pytest

from tinydiffusion.analysis.groups import Stored, gather
from tinydiffusion.cell import DEFAULTS, KEYS
from tinydiffusion.cli.main import main
from tinydiffusion.config.settings import TYPED_KEYS
from tinydiffusion.result import Result

from helpers import cells


def speed_up(first, second):
    def stored(cell):
        times = {"samples_ms": {"total": [1.0, 1.1]}, "stats_ms": {"total": {"median": 1.05}}}
        return Stored(
            "", None, Result(status="ok", cell_id=cell.id, round=0, config=cell.config, **times)
        )

    return gather([stored(first), stored(second)])[1].speed_up


@pytest.mark.parametrize(
    "change",
    [
        {"prompts": ("another",)},
        {"negative_prompt": "blur"},
        {"lora_scale": 0.5},
        {"control_scale": 0.5},
        {"control_image": "/pose.png"},
        {"seed": 1},
        {"clip_skip": 1},
    ],
    ids=str,
)
def test_there_is_no_speed_up_between_different_requests(change):
    (cell,) = cells()
    assert speed_up(cell, replace(cell, **change)) is None
    assert speed_up(cell, replace(cell, threads=1)).value == pytest.approx(1)


def test_a_later_key_changes_the_id_only_when_it_is_set():
    usual, same, other = (cells(*words)[0] for words in ([], ["clip_skip=null"], ["clip_skip=1"]))
    assert usual.id == same.id != other.id


def test_the_config_has_each_key_s_default():
    (cell,) = cells()
    typed = [name for name in DEFAULTS if KEYS[name].kind != "derived"]
    assert {name: getattr(cell, name) for name in typed} == {name: DEFAULTS[name] for name in typed}


def test_help_lists_every_key(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert set(TYPED_KEYS) <= listed
