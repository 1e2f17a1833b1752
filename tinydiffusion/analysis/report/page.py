"""One page that says what to run, and how sure that is."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageChops

from tinydiffusion.analysis import table
from tinydiffusion.analysis.groups import Group
from tinydiffusion.analysis.report import findings
from tinydiffusion.analysis.report.document import (
    Block,
    Gallery,
    Heading,
    Picture,
    Table,
    to_html,
    to_markdown,
)
from tinydiffusion.files import publish
from tinydiffusion.result import REFERENCE

PAGE = "report.html"
MAX_PICTURES = 100
THUMBNAIL = 192
DIFFERENCE_GAIN = 8
_PLOTS = {
    "stages": ("Stages", "Where one generation's time goes."),
    "latency": (
        "Latency and memory",
        "The line on a time is its 95% interval. On memory it is the range over rounds, or with "
        "one round the deviation between images.",
    ),
    "scaling": (
        "Scaling with resolution",
        "Each line is one setting: up to ten, the lossless first.",
    ),
    "fidelity": (
        "Speed against fidelity",
        "Up and left is better, and 100 dB is identical. The line is the Pareto front: no "
        "other cell is both faster and closer to the stock picture.",
    ),
}


def write_report(groups: Sequence[Group], title: str, folder: Path) -> Path:
    """The page, and beside it the same as Markdown with its PNG files."""
    blocks = list(_blocks(groups))
    folder.mkdir(parents=True, exist_ok=True)
    for block in blocks:
        for picture in block.pictures if isinstance(block, Gallery) else [block]:
            if isinstance(picture, Picture):
                (folder / picture.file).write_bytes(picture.png)
    publish(folder / "report.md", to_markdown(title, blocks).encode("utf-8", "replace"))
    publish(folder / PAGE, to_html(title, blocks).encode("utf-8", "replace"))
    return folder / PAGE


def _blocks(groups: Sequence[Group]) -> Iterator[Block]:
    done = [group for group in groups if group.done]
    yield from findings.sentences(groups)
    if machines := findings.machine_tables(groups):
        yield Heading("Machines")
        yield "Total ms for one generation: the best of each engine and compute unit."
        for name, rows in machines.items():
            yield from (Heading(name, 3), Table(*rows))
    if done:
        yield from (Heading("Cells"), Table(*table.cell_rows(done)), " ".join(table.notes(groups)))
    if warnings := table.warnings(groups):
        yield Heading("Warnings")
        yield from warnings
    if failures := table.failures(groups):
        yield from (
            Heading("Cells that did not run"),
            Table(["cell", "status", "cause"], failures, True),
        )
    if done:
        yield from _plots(done)
        yield from _pictures(done)
    if (starts := findings.cold_starts(done))[1]:
        yield Heading("Cold start")
        yield (
            "A cell pays off once the time that it saves on its baseline covers its extra export, "
            "build, load and first image. Export and build are cached after the first time."
        )
        yield Table(*starts)
    if setups := _setups(done):
        yield from (Heading("Measured on"), Table(["machine", "software"], setups, True))


def _plots(done: Sequence[Group]) -> Iterator[Block]:
    from tinydiffusion.analysis.report import plots

    for name, png in plots.draw(done).items():
        title, caption = _PLOTS[name]
        if name in ("stages", "latency") and len(done) > plots.MAX_BARS:
            caption += f" It shows the first {plots.MAX_BARS} of {len(done)} cells."
        yield from (Heading(title), caption, Picture(f"{name}.png", png, title))


def _pictures(done: Sequence[Group]) -> Iterator[Block]:
    folders = [(g, g.first.folder) for g in done if g.first.folder]
    folders = [(group, folder) for group, folder in folders if (folder / "images/000.png").exists()]
    pictures: list[Picture] = []
    for group, folder in folders[:MAX_PICTURES]:
        if strip := _strip(folder):
            psnr = "not verified" if group.psnr_db is None else f"{group.psnr_db:.1f} dB"
            prompt = next(iter(group.config["prompts"]), "")
            caption = f"{group.label}: {psnr}. “{prompt[:120]}{'…' * (len(prompt) > 120)}”"
            pictures.append(Picture(f"picture-{len(pictures):03d}.png", strip, caption))
    if pictures:
        some = f" These are the first {MAX_PICTURES} cells." * (len(folders) > MAX_PICTURES)
        yield Heading("Pictures")
        yield (
            "From the left: the cell's first picture, the stock pipeline's in fp32, and their "
            f"difference times {DIFFERENCE_GAIN}, which is black where they agree.{some}"
        )
        yield Gallery(pictures)


def _strip(folder: Path) -> bytes | None:
    try:
        files = [file for file in (folder / "images/000.png", folder / REFERENCE) if file.exists()]
        images = [Image.open(file, formats=["PNG"]).convert("RGB") for file in files]
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None  # a damaged picture must not cost the whole report
    if len(images) == 2 and images[0].size == images[1].size:
        images.append(ImageChops.difference(*images).point(lambda value: value * DIFFERENCE_GAIN))
    for image in images:
        image.thumbnail((THUMBNAIL, THUMBNAIL))
    width, height = images[0].size
    gap = max(1, width // 32)
    strip = Image.new("RGB", (3 * width + 2 * gap, height), "white")
    for place, image in enumerate(images):
        strip.paste(image, (place * (width + gap), 0))
    data = io.BytesIO()
    strip.save(data, "PNG", compress_level=3)
    return data.getvalue()


def _setups(done: Sequence[Group]) -> list[tuple[str, str]]:
    setups: dict[tuple[str, str], None] = {}
    for group in done:
        if versions := group.machine.get("versions"):
            software = ", ".join(f"{name} {version}" for name, version in versions.items())
            setups[findings.describe_machine(group), f"{group.machine.get('os')}; {software}"] = (
                None
            )
    return list(setups)
