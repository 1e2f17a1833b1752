"""Text and CSV files as people really save them. Every problem is a ValueError with its fix."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

_GROUPED = r"[+-]?[1-9]\d{0,2}(?:[{mark}]\d{3})+"


class Sheet(NamedTuple):
    header: list[str]  # stripped, in lower case, with underscores
    rows: list[list[str]]  # without empty rows and repeats of the header
    delimiter: str


def read_text(path: Path, limit_mb: int) -> str:
    with path.open("rb") as file:
        data = file.read(limit_mb * 2**20 + 1)
    if len(data) > limit_mb * 2**20:
        raise ValueError(f"it is over {limit_mb} MB. Keep only the rows that you need")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8. Save the file as UTF-8") from error
    if "\0" in text:
        raise ValueError("it is not text, or is UTF-16 without a byte-order mark. Save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find_sheet(text: str, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """The header is the first row that `is_header` accepts, so a title may stand above it."""
    readings = []
    for delimiter in ",;\t|":
        try:
            rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"it is no CSV file ({error}). Look for an unclosed quote") from error
        start = next((i for i, row in enumerate(rows) if is_header(_names(row))), None)
        if start is not None:
            readings.append(Sheet(_names(rows[start]), rows[start + 1 :], delimiter))
    if not readings:
        return None
    header, rows, delimiter = max(readings, key=lambda sheet: len(sheet.header))
    if len(header) == 1:  # with one column, a bare comma can only be part of the text
        lines = [["".join(line)] for line in csv.reader(io.StringIO(text), delimiter="\0")]
        rows = lines[len(lines) - len(rows) :]
    for row in rows:
        if any(map(str.strip, row[len(header) :])):
            raise ValueError(
                f"the row `{delimiter.join(row)[:60]}` has more fields than the header. Put "
                f"quotes around any value that holds `{delimiter}`"
            )
    kept = [row for row in rows if any(map(str.strip, row)) and not _repeats(header, row)]
    return Sheet(header, kept, delimiter)


def decimal_mark(numbers: Iterable[str], delimiter: str) -> str:
    """Found from the numbers that can be read in only one way. 1,234 cannot."""
    marks, doubtful = set(), None
    for text in map(str.strip, numbers):
        if last := re.search(r"[.,](?=[^.,]*$)", text):
            if not re.fullmatch(_GROUPED.replace("{mark}", last[0]), text):
                marks.add(last[0])
            elif text.count(last[0]) > 1:
                marks.add("." if last[0] == "," else ",")
            elif (last[0], delimiter) != (".", ","):
                doubtful = text
    if len(marks) > 1:
        raise ValueError("some numbers have a decimal point and some a comma. Use one of them")
    if doubtful and not marks:
        raise ValueError(
            f"the mark in {doubtful} could be a decimal one or part thousands. Save the numbers "
            "without thousands separators, as a comma-separated file with decimal points"
        )
    return next(iter(marks), ".")


def to_number(text: str, mark: str) -> float:
    bare = re.sub(r"[\s']", "", text).replace("," if mark == "." else ".", "")
    return float(bare.replace(",", "."))


def _repeats(header: list[str], row: list[str]) -> bool:
    """A column that was added later may hold anything in a repeated header."""
    same = sum(ours == theirs for ours, theirs in zip(header, _names(row), strict=False) if ours)
    return same > len(list(filter(None, header))) / 2


def _names(row: list[str]) -> list[str]:
    return [re.sub(r"[ -]+", "_", name.strip(" \t\ufeff").lower()) for name in row]
