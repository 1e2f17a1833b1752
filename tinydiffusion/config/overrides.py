"""Repairs `key=value` words that Hydra's grammar would reject or, worse, misread."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from tinydiffusion.config.settings import TYPED_KEYS
from tinydiffusion.errors import UsageError

# Free text never goes through Hydra, where a comma sweeps and `${...}` expands.
VERBATIM = (
    *(name for name, key in TYPED_KEYS.items() if key.kind == "text"),
    "tracking.uri",
    "tracking.experiment",
)
# These may be swept, so each alternative is quoted: a path holds any character, and a group's
# option cannot be an integer.
QUOTED = (
    *(name for name, key in TYPED_KEYS.items() if key.kind in ("image", "weights")),
    "engine.python",
    "resolution",
)


def repair(words: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    """The overrides for Hydra, and the values to set afterwards."""
    overrides, verbatim = [], {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals and not key.startswith("~"):
            raise UsageError(
                f"'{word}' is not key=value. Put quotes around a value with spaces, as in "
                'prompt="a red circle", and no space after a comma in a sweep.'
            )
        name = key.lstrip("+")
        if name in VERBATIM:
            verbatim[name] = value
        elif name in QUOTED and not re.fullmatch(r"(glob|choice)\(.*\)", value):
            parts = [value] if _exists(value) else value.split(",")
            overrides.append(f"{key}={','.join(map(_quote_unless_null, parts))}")
        else:
            overrides.append(word)
    return overrides, verbatim


def _quote_unless_null(value: str) -> str:
    return value if value == "null" else quote(value)


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def quote(text: str) -> str:
    literal = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
    return QuotedString(literal, Quote.single).with_quotes()
