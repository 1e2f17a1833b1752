"""Writing files that a reader sees whole or not at all, and keeping private text out of them."""

from __future__ import annotations

import functools
import getpass
import hashlib
import json
import os
import platform
import re
import uuid
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

_PACKAGE = Path(__file__).resolve().parent
# Inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def publish(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    publish(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def has_type(value: Any, hint: Any) -> bool:
    """For a JSON value. Other versions may write unknown keys, or null for a number or a text."""
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return True
    if kind in (Union, UnionType):
        return any(has_type(value, part) for part in parts)
    if kind is Literal:
        return value in parts
    if is_typeddict(hint) or is_dataclass(hint):
        known = _hints(hint)
        return isinstance(value, dict) and all(
            has_type(item, known.get(name, Any)) for name, item in value.items()
        )
    if kind in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, kind) and all(has_type(item, parts[-1]) for item in items)
    return value is None or isinstance(value, (int, float) if kind in (int, float) else kind)


_hints = functools.cache(get_type_hints)


def digest(value: Any) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def scrub(text: str) -> str:
    """`text` with the home folder as `~`, and without the user, password or query of any URL."""
    text = re.sub(r"(?<=://)[^\s/]*@", "", text)
    text = re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)
    text = re.sub(r"\bhf_[A-Za-z0-9]{20,}", "hf_...", text)
    home = Path.home()
    if home == home.parent:
        return text
    return re.sub(rf"(?<![\w.-]){re.escape(str(home))}(?![\w-])", "~", text)


def anonymous(text: str) -> str:
    """Scrubbed, and without the user's or the host's name as a part of any path."""
    text = scrub(text)
    for name, stand_in in _private_names():
        text = re.sub(rf"(?<=[/\\]){re.escape(name)}(?![\w.-])", stand_in, text)
    return text


@functools.cache
def _private_names() -> list[tuple[str, str]]:
    names = [(platform.node(), "HOST")]
    with suppress(OSError, KeyError):  # a container's user may have no name
        names.append((getpass.getuser(), "USER"))
    return [(name, stand_in) for name, stand_in in names if name]
