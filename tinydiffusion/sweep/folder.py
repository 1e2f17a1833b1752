"""A sweep on disk: `sweep.json`, and a folder for each cell and round."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from tinydiffusion.analysis.labels import folder_name, label_cells
from tinydiffusion.cell import Cell
from tinydiffusion.errors import UsageError
from tinydiffusion.files import read_json, scrub, write_json
from tinydiffusion.result import FORMAT

OUTPUTS = Path("outputs")


def stamp() -> str:
    """A name that sorts by time, and differs between commands started together."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:4]}"


@dataclass
class Sweep:
    path: Path
    command: list[str]
    cells: dict[str, str]  # the label of each cell's folder, in running order
    mlflow: dict[str, str] = field(default_factory=dict)  # uri, experiment_id, run_id

    @classmethod
    def create(cls, cells: Sequence[Cell], command: Sequence[str]) -> Sweep:
        path = OUTPUTS.absolute() / stamp()
        labels = {}
        for index, (cell, label) in enumerate(zip(cells, label_cells(cells), strict=True)):
            name = folder_name(index, label)
            (path / name).mkdir(parents=True)
            cell.save(path / name)
            labels[name] = label
        sweep = cls(path, [scrub(word) for word in command], labels)
        sweep.save()
        return sweep

    @classmethod
    def open(cls, path: Path) -> Sweep:
        try:
            stored = read_json(path / "sweep.json")
        except (OSError, ValueError) as error:
            raise UsageError(f"{path} is not a sweep's folder: it has no sweep.json.") from error
        return cls(path.absolute(), stored["command"], stored["cells"], stored["mlflow"])

    @classmethod
    def latest_tracked(cls) -> Sweep | None:
        files = sorted(OUTPUTS.glob("*/sweep.json"), reverse=True)
        return next((sweep for f in files if (sweep := cls.open(f.parent)).mlflow), None)

    @property
    def folders(self) -> list[Path]:
        return [self.path / name for name in self.cells]

    @property
    def store_uri(self) -> str | None:
        """The scrubbed URI, with the home folder put back."""
        uri = self.mlflow.get("uri")
        return uri and uri.replace("sqlite:///~", f"sqlite:///{Path.home().as_posix()}", 1)

    def save(self) -> None:
        stored = {"command": self.command, "cells": self.cells, "mlflow": self.mlflow}
        write_json(self.path / "sweep.json", {"format": FORMAT, **stored})
