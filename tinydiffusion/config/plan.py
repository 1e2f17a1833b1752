"""Overrides to the whole grid. Hydra composes every point before anything runs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import reduce
from pathlib import Path
from typing import Any, cast

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException, ValidationError

from tinydiffusion.cell import Cell
from tinydiffusion.config.config_file import with_configs
from tinydiffusion.config.overrides import repair
from tinydiffusion.config.rounds import budget_seconds, planned_rounds
from tinydiffusion.config.settings import Settings, to_cell
from tinydiffusion.engines.base import install
from tinydiffusion.errors import Unsupported, UsageError, first_line, unknown
from tinydiffusion.files import CONF
from tinydiffusion.models.families import check_request, known_index

GROUPS = ("model", "engine", "provider", "resolution", "scheduler", "experiment")
MAX_CELLS = 2_000


@dataclass(frozen=True)
class Plan:
    settings: list[Settings]  # one for each point of the grid
    cells: list[Cell]  # the grid once for each round
    hydra_words: list[str]  # the overrides that choose and set a launcher
    hydra: DictConfig | None  # the sweep's own config, if it sets any of Hydra's
    loader: ConfigLoader


@contextmanager
def planned(
    words: Sequence[str], multirun: bool = False, config_dir: Path | None = None
) -> Iterator[Plan]:
    """Hydra's state is global, and a launcher needs it, so the plan lives as long as the block."""
    ConfigStore.instance().store("schema", Settings)
    OmegaConf.register_new_resolver("among", lambda item, *items: item in items, replace=True)
    overrides, verbatim = repair(with_configs(list(words)))
    if config_dir:
        if not config_dir.is_dir():
            raise UsageError(f"--config-dir {config_dir} is not a folder.")
        overrides.append(f"hydra.searchpath=['file://{config_dir.resolve().as_posix()}']")
    with _own_hydra():
        loader = GlobalHydra.instance().config_loader()
        try:
            plan = _plan(loader, overrides, verbatim, multirun)
        except (HydraException, OmegaConfBaseException) as error:
            raise _explain(error) from error
        yield plan


@contextmanager
def _own_hydra() -> Iterator[None]:
    """A caller of the Python interface may be a Hydra program itself."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(CONF), job_name="tinydiffusion", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


def _plan(
    loader: ConfigLoader, overrides: list[str], verbatim: dict[str, str], multirun: bool
) -> Plan:
    own = [word for word in overrides if word.lstrip("+~").startswith(("hydra.", "hydra/"))]
    axes = _axes(loader, [word for word in overrides if word not in own], own)
    # A preset brings its own sweep, so it has to be read before the grid is known.
    presets = axes.get("experiment", [])
    if len(presets) > 1:
        raise UsageError("Run one experiment at a time: each is a sweep of its own.")
    master = None  # composing takes a fifth of a second, so only when it can differ from the usual
    if presets or any(not word.startswith("hydra.searchpath=") for word in own):
        master = loader.load_configuration("config", [*own, *presets], RunMode.MULTIRUN)
    multirun |= master is not None and master.hydra.mode == RunMode.MULTIRUN
    params = (master and master.hydra.sweeper.get("params")) or {}
    preset_words, preset_text = repair(f"{key}={value}" for key, value in params.items())
    axes = _axes(loader, preset_words, own) | axes

    swept = [key for key, values in axes.items() if len(values) > 1]
    if swept and not multirun:
        raise UsageError(f"{swept[0]} has several values. Add -m to sweep over them.")
    whole = ("tracking.", "rounds", "budget", "alternate")
    if fixed := next((key for key in swept if key.startswith(whole)), None):
        raise UsageError(f"{fixed} applies to the whole sweep, so it takes one value.")
    _check_size(math.prod(map(len, axes.values())))

    points = [list(point) for point in itertools.product(*axes.values())]
    settings, grid = [], []
    for point in points:
        settings.append(_compose(loader, [*own, *point], preset_text | verbatim))
        grid.append(to_cell(settings[-1]))
    _refuse_if_none_can_run(grid)
    rounds = planned_rounds(settings[0].rounds)
    budget_seconds(settings[0].rounds, settings[0].budget)
    _check_size(len(grid) * rounds)
    cells = [replace(cell, round=number) for number in range(rounds) for cell in grid]
    return Plan(settings, cells, [*own, *presets], master, loader)


def _axes(loader: ConfigLoader, words: list[str], own: list[str]) -> dict[str, list[str]]:
    """For each key, its alternatives as single overrides."""
    axes = {}
    for word in words:
        try:
            override = OverridesParser.create(loader).parse_override(word)
        except HydraException as error:
            raise UsageError(f"Cannot read '{word}': {first_line(error)}.") from error
        key = override.get_key_element()
        if not override.is_sweep_override():
            values = [override.get_value_element_as_str()]
        elif override.is_discrete_sweep():
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_CELLS + 1))
        else:
            raise UsageError(f"'{word}' has no end of values. List them, or use range().")
        if not values:
            raise UsageError(f"'{word}' has no values.")
        _check_names(loader, override, values, own)
        bare_delete = override.is_delete() and "=" not in word
        axes[key] = [word] if bare_delete else [f"{key}={value}" for value in values]
    return axes


def _check_names(
    loader: ConfigLoader, override: Override, values: list[str], own: list[str]
) -> None:
    name = override.key_or_group
    keys = [*(field.name for field in fields(Settings)), "experiment"]
    if name.partition(".")[0] not in keys:
        raise unknown("key", name, keys)
    if name in GROUPS and not override.is_delete():
        options = loader.get_group_options(name, config_name="config", overrides=own)
        for value in values:
            if value.strip("'\"") not in options and (name, value) != ("experiment", "null"):
                error = unknown(name, value.strip("'\""), options)
                other = " For any other size, give height= and width=."
                raise UsageError(f"{error}{other}") if name == "resolution" else error


def _refuse_if_none_can_run(grid: Sequence[Cell]) -> None:
    """Where only some cells ask what their model cannot do, those become `unsupported` rows."""
    listed = all(cell.weights in ("random", "pretrained") for cell in grid)
    if grid[0].control_image and listed and not any(cell.controlnet for cell in grid):
        raise UsageError("control_image needs a ControlNet. Add controlnet=scribble.")
    refusals = []
    for cell in grid:
        try:
            if not cell.mask_image and (index := known_index(cell)):
                check_request(cell, index)
            return
        except Unsupported as error:
            refusals.append(str(error))
    raise UsageError(refusals[0])


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise UsageError(f"The sweep has more than {MAX_CELLS} cells. Split it into several.")


def _compose(loader: ConfigLoader, overrides: list[str], verbatim: dict[str, str]) -> Settings:
    config = loader.load_configuration("config", overrides, RunMode.MULTIRUN)
    with open_dict(config):
        del config["hydra"]
    settings = cast(Settings, OmegaConf.to_object(config))
    for key, text in verbatim.items():
        *owners, name = key.split(".")
        owner: Any = reduce(getattr, owners, settings)
        unset = text == "null" and key in ("label", "cache_dir", "reference", "tracking.uri")
        setattr(owner, name, None if unset else text)
    return settings


def _explain(error: Exception) -> UsageError:
    cause = error.__cause__
    if isinstance(cause, ValidationError):
        return UsageError(f"Bad value for {cause.full_key}: {first_line(cause)}.")
    if match := re.search(r"Could not override '((\w+)\..*)'", str(error)):
        return UsageError(
            f"There is no key {match[1]} for every {match[2]} in this command. Add --cfg job, "
            "without that key, to list the keys."
        )
    if "submitit" in str(error).partition("\n")[0]:
        return UsageError(f"Slurm sweeps need hydra-submitit-launcher. {install('slurm')}")
    return UsageError(first_line(error))
