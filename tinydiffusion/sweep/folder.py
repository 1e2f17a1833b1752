"""A sweep on disk: `sweep.json`, and a folder for each cell and round."""

from __future__ import annotations

import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tinydiffusion.analysis.groups import Stored
from tinydiffusion.analysis.labels import folder_name, label_cells
from tinydiffusion.cell import Cell
from tinydiffusion.errors import UsageError
from tinydiffusion.files import read_json, scrub, write_json
from tinydiffusion.result import FORMAT, Result, check_format

OUTPUTS = Path("outputs")


class InUse(UsageError):
    """Another command is running the sweep."""


def stamp() -> str:
    """A name that sorts by time, and differs between commands started together."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:4]}"


@dataclass
class Sweep:
    path: Path
    command: list[str]
    cells: dict[str, str]  # the label of each cell's folder, in running order
    mlflow: dict[str, str] = field(default_factory=dict)  # uri, experiment, and the ids once known
    launcher: list[str] = field(default_factory=list)  # the overrides that chose one
    created: float = field(default_factory=time.time)
    imported: bool = False
    name: str | None = None
    budget_s: float | None = None  # set by rounds=auto, which adds rounds within it
    spent_s: float = 0.0  # of that budget, by every command so far
    alternate: bool = True

    @classmethod
    def create(
        cls,
        cells: Sequence[Cell],
        command: Sequence[str],
        mlflow: dict[str, str],
        launcher: Sequence[str] = (),
        path: Path | None = None,
        **details: Any,
    ) -> Sweep:
        """Every other round runs backwards, so that drift favours no cell."""
        path = path or OUTPUTS.absolute() / stamp()
        draft = path.with_name(f".{path.name}")
        sweep = cls(draft, [scrub(word) for word in command], {}, mlflow, list(launcher), **details)
        labels = label_cells(cells)
        order = [(c.round, -i if c.round % 2 else i, i) for i, c in enumerate(cells)]
        try:
            draft.mkdir(parents=True)
            for *_, index in sorted(order):
                sweep.add(cells[index], labels[index], index)
            sweep.save()
            sweep.path = draft.rename(path)
        except OSError as error:
            raise OSError(
                f"Cannot write under {path.parent}: {error.strerror}. Free some space, or start "
                "from a folder that you can write to."
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return sweep

    @classmethod
    def open(cls, path: Path) -> Sweep:
        try:
            stored = read_json(path / "sweep.json")
            check_format(stored["format"], path)
            known = {key: stored[key] for key in _STORED if key in stored}
            return cls(path.absolute(), **known)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{path} is not a sweep's folder: its sweep.json is missing or damaged."
            ) from error

    @classmethod
    def all(cls) -> list[Sweep]:
        """Those under `outputs/` that this version can open, the newest first."""
        found = []
        for file in OUTPUTS.glob("[!.]*/sweep.json"):
            with suppress(UsageError):
                found.append(cls.open(file.parent))
        return sorted(found, key=lambda sweep: -sweep.created)

    @property
    def folders(self) -> list[Path]:
        return [self.path / name for name in self.cells]

    @property
    def store_uri(self) -> str | None:
        """The scrubbed URI, with the home folder put back."""
        uri = self.mlflow.get("uri")
        return uri and uri.replace("sqlite:///~", f"sqlite:///{Path.home().as_posix()}", 1)

    def add(self, cell: Cell, label: str, index: int) -> Path:
        folder = self.path / folder_name(index, label)
        folder.mkdir(exist_ok=True)  # a kill may have come between this and `save`
        cell.save(folder)
        self.cells[folder.name] = label
        return folder

    def results(self) -> list[Stored]:
        return read_results(self.path)

    def save(self) -> None:
        stored = {key: getattr(self, key) for key in _STORED}
        write_json(self.path / "sweep.json", {"format": FORMAT, **stored})

    @contextmanager
    def held(self) -> Iterator[None]:
        """The system frees the lock however the command ends, which shows that a sweep is dead."""
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InUse(f"Another command is running {self.path.name}. Wait for it.") from None
        with lock:
            yield


_STORED = [one.name for one in fields(Sweep) if one.name != "path"]


def in_grid_order(folders: Sequence[Path]) -> list[Path]:
    return sorted(folders, key=lambda folder: (len(folder.name.partition("-")[0]), folder.name))


def read_results(path: Path) -> list[Stored]:
    folders = in_grid_order([file.parent for file in path.glob("[!.]*/result.json")])
    return [Stored(path.name, folder, Result.load(folder)) for folder in folders]
