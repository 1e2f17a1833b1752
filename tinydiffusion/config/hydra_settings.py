"""Which of Hydra's own settings are acted on. Any other is refused, wherever it was set."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tinydiffusion.config.composer import Composer
from tinydiffusion.errors import UsageError

_ACTED_ON = ("run.dir", "sweep.dir", "mode", "searchpath", "launcher.", "sweeper.")
_FILLED_IN = ("runtime.", "overrides.", "job.override_dirname", "job.config_name")
_TRUE_ANYWAY = {"job.chdir": False, "output_subdir": None}
_INSTEAD = {
    "sweep.subdir": "Each cell's folder is named after what varies.",
    "job.name": "name= names a sweep.",
    "job.chdir": "hydra.run.dir chooses the sweep's folder.",
    "job.env_": "Workers inherit the environment of the command.",
    "verbose": "Each cell's folder has its log.txt.",
    "job_logging": "Each cell's folder has its log.txt.",
}


def check_settings(config: DictConfig) -> None:
    usual, chosen = _usual(), _flat(OmegaConf.to_container(config.hydra))
    # A job's name and its override_dirname matter only where a folder or a launcher uses them.
    used = " ".join(
        str(value) for key, value in chosen.items() if key.startswith(("run", "sweep.", "launcher"))
    )
    for key in sorted(usual.keys() | chosen.keys()):
        value = chosen.get(key, ...)
        if value == usual.get(key, ...) or (key, value) in _TRUE_ANYWAY.items():
            continue
        if key == "job.name" and "job.name}" in used:
            continue
        if key.startswith("job.config.") and "override_dirname}" in used:
            continue
        batches = key == "sweeper.max_batch_size" and not has_sweeper(config)
        if batches or not key.startswith((*_ACTED_ON, *_FILLED_IN)):
            hint = next((f" {text}" for name, text in _INSTEAD.items() if key.startswith(name)), "")
            raise UsageError(f"hydra.{key} would have no effect here. Leave it out.{hint}")


def has_sweeper(config: DictConfig) -> bool:
    return not config.hydra.sweeper._target_.endswith(".BasicSweeper")


def has_launcher(config: DictConfig) -> bool:
    return not config.hydra.launcher._target_.endswith(".BasicLauncher")


def chosen_folder(config: DictConfig, multirun: bool) -> Path | None:
    """Either key names the sweep's folder. If both are set, the mode decides, as in Hydra."""
    for part in ("sweep", "run") if multirun else ("run", "sweep"):
        if OmegaConf.to_container(config.hydra[part])["dir"] != _usual()[f"{part}.dir"]:  # type: ignore[index, call-overload]
            if not (folder := config.hydra[part].dir):
                raise UsageError(f"hydra.{part}.dir is empty. Name a folder.")
            return Path(folder).expanduser().resolve()
    return None


@functools.cache
def _usual() -> dict[str, Any]:
    return _flat(OmegaConf.to_container(Composer([], []).compose([]).hydra))


def _flat(node: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in node.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
