"""Artefacts that are slow to make, each a folder named after everything that went into it."""

from __future__ import annotations

import gc
import hashlib
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from tinydiffusion.files import digest, read_json, write_json

MANIFEST = "manifest.json"
Builder = Callable[[Path], dict[str, Any] | None]


class NotCached(Exception):
    """The artefact has to be built, and this process must stay small."""


@dataclass(frozen=True)
class Entry:
    path: Path
    seconds: float  # what it took to make, whenever that was
    info: dict[str, Any]  # what its builder returned


@dataclass
class Cache:
    root: Path
    may_build: bool = False
    on_build: Callable[[str], None] = lambda name: None
    on_wait: Callable[[str], None] = lambda name: None  # for a builder's lock; "" ends the wait
    used: dict[Path, Entry] = field(default_factory=dict)
    built: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)

    def get(self, kind: str, name: str, key: dict[str, Any], build: Builder) -> Entry:
        """The entry for `key`; `build` fills an empty folder when there is no whole one."""
        path = self.root / kind / f"{name}-{digest(key)}"
        if _damage(path):
            if not self.may_build:
                raise NotCached(f"{kind}/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            self.on_wait(f"{kind}/{name}")
            with FileLock(f"{path}.lock"):
                if damage := _damage(path):  # unless another process built it while we waited
                    if path.exists():
                        self.repairs.append(f"Rebuilt {kind}/{name} in the cache: {damage}.")
                    self.on_build(f"{kind}/{name}")
                    _fill(path, key, build)
                    self.built.append(f"{kind}/{name}")
            self.on_wait("")
        manifest = read_json(path / MANIFEST)
        self.used[path] = Entry(path, manifest["seconds"], manifest["info"])
        return self.used[path]

    def seconds(self, kind: str) -> float:
        """What it took to make the entries of this kind that were asked for."""
        return sum(e.seconds for e in self.used.values() if e.path.parent.name == kind)

    def fingerprint(self, files: Iterable[Path]) -> str:
        """A name for the files' content, wherever they lie."""
        return digest([self._hash(file) for file in sorted(files)])

    def _hash(self, file: Path) -> str:
        """Gigabytes take seconds to hash, so a hash is remembered until its file changes."""
        stat = file.stat()
        identity = [str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        memo = self.root / "hashes" / digest(identity)
        large = stat.st_size > 2**24
        if large and memo.exists():
            return str(read_json(memo))
        with file.open("rb") as stream:
            value = hashlib.file_digest(stream, "sha256").hexdigest()
        if large:
            with suppress(OSError):  # a read-only cache still serves
                memo.parent.mkdir(parents=True, exist_ok=True)
                write_json(memo, value)
        return value


def versions(*distributions: str) -> dict[str, str]:
    """The versions of those that are installed, found without importing them."""
    found = {}
    for name in distributions:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _damage(path: Path) -> str | None:
    try:
        sizes = read_json(path / MANIFEST)["files"]
    except (OSError, ValueError, KeyError):
        return f"{MANIFEST} was missing or unreadable"
    for name, size in sizes.items():
        if not (path / name).is_file():
            return f"{name} was missing"
        if (found := (path / name).stat().st_size) != size:
            return f"{name} had {found} bytes instead of {size}"
    return None


def _fill(path: Path, key: dict[str, Any], build: Builder) -> None:
    draft = path.with_name(f"{path.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        started = time.perf_counter()
        info = build(draft) or {}
        seconds = time.perf_counter() - started
        files = {
            file.relative_to(draft).as_posix(): file.stat().st_size
            for file in draft.rglob("*")
            if file.is_file() and file.suffix != ".lock"
        }
        write_json(draft / MANIFEST, {"key": key, "seconds": seconds, "info": info, "files": files})
        shutil.rmtree(path, ignore_errors=True)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        gc.collect()  # exporters leave gigabytes of weights in reference cycles
