"""Fills the templates. Users' text is escaped here, whichever way it came."""

from __future__ import annotations

import base64
import html
import re
import zlib
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

# After Paul Tol's and Okabe and Ito's palettes, which colour-blind readers can tell apart.
_ENGINE_COLOURS = {
    "diffusers": "#8a8f98",
    "torch": "#ee7733",
    "fused": "#009988",
    "ort": "#0077bb",
    "openvino": "#aa4499",
    "compile": "#cc3311",
    "trt": "#76a32a",
    "trt_rtx": "#117733",
    "coreml": "#33bbee",
    "optimum": "#ddaa33",
    "mixed": "#332288",
}
_SPARE_COLOURS = ("#882255", "#999933", "#ee3377", "#663333", "#6699cc")
# Control characters, and those that reorder the text around them.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class File(NamedTuple):
    """Inside the page, and beside the Markdown."""

    name: str
    data: bytes
    kind: str = "image/png"

    @property
    def uri(self) -> str:
        return f"data:{self.kind};base64,{base64.b64encode(self.data).decode()}"


def engine_colour(engine: str) -> str:
    """The same on every page."""
    spare = _SPARE_COLOURS[zlib.crc32(engine.encode("utf-8", "replace")) % len(_SPARE_COLOURS)]
    return _ENGINE_COLOURS.get(engine, spare)


def visible(text: str) -> str:
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def markdown_text(text: str) -> str:
    """One line that no Markdown reader takes for markup, but for its `code`."""
    parts = _code_parts(" ".join(visible(text).split()))
    for index, part in enumerate(parts):
        if index % 2:
            parts[index] = f"`{part}`"
        else:
            inert = re.sub(r"([\\`*\[\]|#$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", part)
            parts[index] = html.escape(inert, quote=False)
    return "".join(parts)


def markdown_code(text: str) -> str:
    """An indented block, which nothing inside can end."""
    return "\n".join(f"    {line}" for line in visible(text).splitlines())


def render(template: str, **values: Any) -> bytes:
    environment = _MARKDOWN if template.endswith(".md") else _HTML
    return environment.get_template(template).render(values).encode()


def _code_parts(text: str) -> list[str]:
    """Text and `code` by turns."""
    return re.split(r"`([\w .,=:/+-]+)`", text)


def _with_code(text: str) -> Markup:
    parts = _code_parts(visible(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else escape(part)
        for index, part in enumerate(parts)
    )


def _environment(**options: Any) -> Environment:
    return Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options,
    )


def _finish_html(value: Any) -> Any:
    return value if isinstance(value, Markup) else visible(str(value))


def _finish_markdown(value: Any) -> Any:
    return value if isinstance(value, Markup) else markdown_text(str(value))


_HTML = _environment(autoescape=True, finalize=_finish_html)
_HTML.filters |= {"colour": engine_colour, "with_code": _with_code}
_MARKDOWN = _environment(finalize=_finish_markdown)
_MARKDOWN.filters["code"] = lambda text: Markup(markdown_code(text))
