"""Blocks of text, tables and pictures, as one self-contained HTML page and as Markdown."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2430; max-width: 1140px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere; }
h1 { font-size: 1.6em; } h2 { margin-top: 1.8em; border-bottom: 1px solid #d8dde5; }
img { max-width: 100%; } .scroll { overflow: auto; max-height: 85vh; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .6em; text-align: right; white-space: nowrap; }
th { position: sticky; top: 0; background: white; white-space: pre; box-shadow: 0 1px #8893a3; }
:is(th, td):first-child, .prose :is(th, td) { text-align: left; }
td:first-child, .prose td:last-child { white-space: normal; min-width: 14em; }
tbody tr:nth-child(even) { background: #f3f5f8; }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(330px, 1fr)); gap: 1em; }
figure { margin: 0; } figure img { width: 100%; } figcaption { font-size: 13px; }
"""


class Heading(NamedTuple):
    text: str
    level: int = 2


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    prose: bool = False


class Picture(NamedTuple):
    file: str  # beside the Markdown
    png: bytes
    caption: str


class Gallery(NamedTuple):
    pictures: Sequence[Picture]


Block = str | Heading | Table | Picture | Gallery


def to_html(title: str, blocks: Sequence[Block]) -> str:
    body = "\n".join(map(_html, [Heading(title, 1), *blocks]))
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_CSS}</style>\n{body}\n</html>\n"
    )


def to_markdown(title: str, blocks: Sequence[Block]) -> str:
    return "\n\n".join(map(_markdown, [Heading(title, 1), *blocks])) + "\n"


def _html(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"<h{level}>{escape(text)}</h{level}>"
        case Table(headers, rows, prose):
            head = "".join(f"<th>{escape(header)}</th>" for header in headers)
            cells = ("".join(f"<td>{escape(value)}</td>" for value in row) for row in rows)
            body = "\n".join(f"<tr>{row}</tr>" for row in cells)
            return (
                f'<div class="scroll{" prose" * prose}"><table><thead><tr>{head}</tr></thead>\n'
                f"<tbody>{body}</tbody></table></div>"
            )
        case Picture(_, png, caption):
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            return f'<img src="{source}" alt="{escape(caption)}">'
        case Gallery(pictures):
            figures = (
                f"<figure>{_html(picture)}<figcaption>{escape(picture.caption)}</figcaption></figure>"
                for picture in pictures
            )
            return f'<div class="gallery">{"".join(figures)}</div>'
        case _:
            return f"<p>{escape(block)}</p>"


def _markdown(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {_plain(text)}"
        case Table(headers, rows, prose):
            rule = ["---", *["---" if prose else "--:"] * (len(headers) - 1)]
            lines = [map(_plain, headers), rule, *(map(_plain, row) for row in rows)]
            return "\n".join(f"| {' | '.join(line)} |" for line in lines)
        case Picture(file, _, caption):
            return f"![{_plain(caption)}]({file})"
        case Gallery(pictures):
            return "\n\n".join(f"{_markdown(one)}\n{_plain(one.caption)}" for one in pictures)
        case _:
            return _plain(block)


def _plain(text: str) -> str:
    """Text that no Markdown reader takes for markup."""
    inert = re.sub(r"([\\`*\[\]|#$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
    return escape(inert, quote=False)
