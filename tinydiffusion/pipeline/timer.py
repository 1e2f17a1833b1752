"""What a pipeline asks of the clock."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol


class Timer(Protocol):
    def mark(self, stage: str) -> None:
        """Ends `stage`, which began at the previous mark."""

    def span(self, name: str) -> AbstractContextManager[None]:
        """Times one call inside a stage."""


class Untimed:
    def mark(self, stage: str) -> None:
        pass

    def span(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()
