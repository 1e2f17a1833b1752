import shutil
from pathlib import Path

import pytest

from tinydiffusion.config import tuned_on
from tinydiffusion.config.config_file import to_settings, to_words, write_config
from tinydiffusion.errors import InputWarning, UsageError

from helpers import cells

ALIASES = "a0: &a0 [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"a{n}: &a{n} [{','.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)


def saved(text, name="my.yaml", encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding)
    return name


def as_preset(text):
    saved(f"# @package _global_\n{text}", "conf/experiment/mine.yaml")
    return "--config-dir=conf", "+experiment=mine"


@pytest.mark.parametrize("form", [lambda text: [saved(text, "MY.YAML", "utf-16")], as_preset])
def test_text_stays_as_typed(form):
    (cell,) = cells(*form("label: 1.10\nprompt: 12:30\nnegative_prompt: no\nseed: 010\nlpw: yes"))
    found = cell.label, cell.prompts, cell.negative_prompt, cell.seed, cell.lpw
    assert found == ("1.10", ("12:30",), "no", 10, True)


@pytest.mark.parametrize(
    "form",
    [
        lambda: [saved("prompt: null\nnegative_prompt:\nlabel: ~\n")],
        lambda: as_preset("prompt: null\nnegative_prompt:\n"),
        lambda: [saved("prompt: a\nlabel: b"), *to_words({"prompt": None, "label": None})],
        lambda: [*as_preset("negative_prompt: a"), *to_words({"negative_prompt": None})],
    ],
)
def test_null_is_unset(form):
    assert cells(*form()) == cells()


def test_a_pasted_prompt_is_the_typed_one():
    assert cells(saved("prompt: un\xa0cafe\u0301")) == cells("prompt=un café")


def test_a_list_of_texts_sweeps():
    texts = ["a cat, (red:1.3)", 'l\'été "猫" ${x}\\', "null", "???", "", "two\nlines"]
    grid = cells(*to_words({"prompt": texts}))
    assert [cell.prompts for cell in grid] == [(text,) for text in texts]
    grid = cells(saved("negative_prompt: [null, 'blur, noise']"))
    assert [cell.negative_prompt for cell in grid] == ["", "blur, noise"]


def test_words_and_settings_are_each_other_s_reverse():
    words = ["steps=4,8", "~prompt", "--config-name=mine", "~engine.attention"]
    assert to_words(to_settings(words)) == words


def test_typed_keys_beat_a_file_that_says_it_another_way():
    file = saved("height: 128\nwidth: 72\nprompt: a\nengine: ort\nengine.fusions: false")
    (cell,) = cells(file, "resolution=768", f"prompts_file={saved('b', 'p.txt')}", "engine=ort")
    assert (cell.height, cell.width, cell.prompts) == (768, 768, ("b",))
    assert cell.options["fusions"] is False
    assert "fusions" not in cells(file, "engine=torch")[0].options


def test_a_written_config_moves_with_its_files(monkeypatch):
    lora = [str(Path(saved("", f"old/{name}.safetensors")).absolute()) for name in "ab"]
    settings = {"lora": "+".join(lora), "weights": "random", "tuned_on": tuned_on.describe()}
    write_config(Path("old/best.yaml"), settings, "a comment")
    moved = Path(shutil.move("old", "new")).absolute()
    saved("", "elsewhere/a.safetensors")
    monkeypatch.chdir("elsewhere")
    (cell,) = cells(str(moved / "best.yaml"))
    assert cell.lora == (str(moved / "a.safetensors"), str(moved / "b.safetensors"))


def test_other_hardware_gives_a_warning():
    with pytest.warns(InputWarning, match="an abacus"):
        assert cells(saved("tuned_on: an abacus\nsteps: 3"))[0].steps == 3


@pytest.mark.parametrize("form", [lambda text: [saved(text)], as_preset])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ALIASES, "aliases"),
        ("steps: &a [*a]", "refers to itself"),
        ("steps: ${steps}", "refers to itself"),
        ("steps: ${runs}\nruns: ${steps}", "refers to itself"),
        ("steps: " + "[" * 5000 + "]" * 5000, "nested"),
        ("steps: 1\nsteps: 2", "duplicate key steps"),
        ("steps: 1\nprompt: a cat: asleep", r"line \d"),
        ("stepz: 1", "Did you mean steps"),
        ("steps: many", "Bad value for steps"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_used_names_its_cause(form, text, cause):
    with pytest.raises(UsageError, match=cause):
        cells(*form(text))
