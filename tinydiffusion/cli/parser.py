"""The arguments that several commands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NoReturn

from tinydiffusion.errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, subcommand: str = "", description: str | None = None) -> None:
        super().__init__(
            prog=f"tinydiffusion {subcommand}".strip(),
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_overrides(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="key=value")
        self.add_argument("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
        self.add_argument(
            "-cd", "--config-dir", type=Path, metavar="DIR", help="a folder with more group files"
        )

    def add_store(self) -> None:
        self.add_argument("--uri", help="the tracking store, if it is not the usual one")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")
