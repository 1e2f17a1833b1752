"""The built-in prompts, and `prompts_file` as people really save it."""

from __future__ import annotations

import json
from pathlib import Path

from tinydiffusion.errors import UsageError
from tinydiffusion.textfiles import find_sheet, read_text

MAX_FILE_MB = 1
# Short enough for 77 tokens even with the byte-level tokenizer of `weights=random`.
BUILT_IN = (
    "a lighthouse on a rocky coast at dawn, oil painting",
    "a red fox asleep in fresh snow, wildlife photograph",
    "a night market in the rain, neon signs, wide angle",
    "portrait of an old sailor, window light, black and white",
    "a glass teapot and three lemons on a linen cloth",
    "an isometric drawing of a small library with a garden",
    "a steam train crossing a stone viaduct in autumn",
    "a hummingbird made of folded paper, studio light",
    "terraced rice fields under low clouds, seen from above",
    "a robot watering tomatoes, watercolour illustration",
)
_COLUMNS = ("prompt", "prompts", "text", "caption")


def read_prompts(path: Path) -> tuple[str, ...]:
    """CSV, TSV or JSON Lines by the file's ending; anything else has a prompt on each line."""
    try:
        text = read_text(path, MAX_FILE_MB)
        parse = {".csv": _table, ".tsv": _table, ".jsonl": _json_lines, ".ndjson": _json_lines}
        found = (
            parse[path.suffix.lower()](text) if path.suffix.lower() in parse else text.split("\n")
        )
        if prompts := tuple(filter(None, map(str.strip, found))):
            return prompts
        raise ValueError("it holds no prompt")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"Cannot use prompts_file={path}: {reason}.") from error


def _table(text: str) -> list[str]:
    sheet = find_sheet(text, lambda names: any(name in names for name in _COLUMNS))
    if sheet is None:
        raise ValueError("no row names a `prompt` column. Add that header, or save it as .txt")
    name = next(name for name in _COLUMNS if name in sheet.header)
    if sheet.header.count(name) > 1:
        raise ValueError(f"two columns are named {name}. Remove one")
    index = sheet.header.index(name)
    return [row[index] for row in sheet.rows if index < len(row)]


def _json_lines(text: str) -> list[str]:
    prompts = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            value = json.loads(line) if line.strip() else ""
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {number} is not JSON. Write one object on each line") from error
        if isinstance(value, dict):
            fields = {name.strip().lower(): field for name, field in value.items()}
            value = next((fields[name] for name in _COLUMNS if name in fields), None)
        if not isinstance(value, str):
            raise ValueError(f'line {number} has no text under "prompt"')
        prompts.append(value)
    return prompts
