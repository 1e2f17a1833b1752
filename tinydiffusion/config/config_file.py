"""A config file: keys and values as the command line takes them. `tune` writes one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tinydiffusion.errors import UsageError, first_line
from tinydiffusion.files import publish
from tinydiffusion.textfiles import read_text


def to_words(settings: Mapping[str, Any]) -> list[str]:
    """A list sweeps."""
    return [f"{key}={_text(value)}" for key, value in settings.items()]


def read_config(path: Path) -> list[str]:
    try:
        settings = yaml.safe_load(read_text(path, 1))
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        raise UsageError(f"Cannot read the config {path}: {reason}.") from error
    if not isinstance(settings, dict) or any(isinstance(v, dict) for v in settings.values()):
        raise UsageError(
            f"{path} must hold one key on each line, such as `engine.attention: sdpa`."
        )
    return to_words(settings)


def write_config(path: Path, settings: Mapping[str, Any], comment: str) -> None:
    body = yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
    publish(path, f"# {' '.join(comment.split())}\n{body}".encode())


def with_configs(words: list[str]) -> list[str]:
    """A word that names a YAML file stands for its keys. Those on the command line win."""
    files = [word for word in words if "=" not in word and word.endswith((".yaml", ".yml"))]
    typed = [word for word in words if word not in files]
    stored = [word for file in files for word in read_config(Path(file))]
    if any(word.startswith("engine=") for word in typed):  # another engine has other keys
        stored = [word for word in stored if not word.startswith("engine.")]
    return stored + typed


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | range):
        return ",".join(map(_text, value))
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
