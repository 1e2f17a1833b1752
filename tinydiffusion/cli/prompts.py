"""The built-in prompts, and `prompts_file` as people really save it."""

from __future__ import annotations

import codecs
import csv
import io
import json
from pathlib import Path

from tinydiffusion.errors import UsageError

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
        with path.open("rb") as file:
            data = file.read(MAX_FILE_MB * 2**20 + 1)
        if len(data) > MAX_FILE_MB * 2**20:
            raise ValueError(f"it is over {MAX_FILE_MB} MB. Keep only the prompts that will run")
        text = _decode(data).replace("\r\n", "\n").replace("\r", "\n")
        parse = {".csv": _table, ".tsv": _table, ".jsonl": _json_lines, ".ndjson": _json_lines}
        found = (
            parse[path.suffix.lower()](text) if path.suffix.lower() in parse else text.split("\n")
        )
        if prompts := tuple(filter(None, map(str.strip, found))):
            return prompts
        raise ValueError("it holds no prompt")
    except (OSError, ValueError, csv.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"Cannot use prompts_file={path}: {reason}.") from error


def _decode(data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8. Save the file as UTF-8") from error
    if "\0" in text:
        raise ValueError("it is not text, or is UTF-16 without a byte-order mark. Save it as UTF-8")
    return text


def _table(text: str) -> list[str]:
    """The header is the first row that names the column, so a title may stand above it."""
    readings = []
    for delimiter in ",;\t|":
        rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        for line, row in enumerate(rows):
            names = [name.strip().lower() for name in row]
            if column := next((name for name in _COLUMNS if name in names), None):
                readings.append((names, names.index(column), rows[line + 1 :], delimiter))
                break
    if not readings:
        raise ValueError("no row names a `prompt` column. Add that header, or save it as .txt")
    header, index, rows, delimiter = max(readings, key=lambda reading: len(reading[0]))
    if len(header) == 1:  # with one column, a bare comma can only be part of the prompt
        lines = csv.reader(io.StringIO(text), delimiter="\0")
        return ["".join(line) for line in lines][-len(rows) :] if rows else []
    for row in rows:
        if any(map(str.strip, row[len(header) :])):
            raise ValueError(
                f"the row `{delimiter.join(row)[:60]}` has more fields than the header. Put "
                f"quotes around text that holds `{delimiter}`"
            )
    return [
        row[index]
        for row in rows
        if index < len(row) and [name.strip().lower() for name in row] != header
    ]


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
