"""Compiles the C++ kernels for this very CPU. Importing this needs no torch."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SOURCES = sorted(p for p in (Path(__file__).parent / "cpu").iterdir() if p.suffix in (".cpp", ".h"))
LIBRARY = "kernels.so"


class NoKernels(Exception):
    """They cannot be compiled here."""


def find_compiler() -> list[str]:
    if sys.platform == "win32":
        raise NoKernels("its C++ kernels need GCC or Clang on Linux or macOS")
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(command[0]):
            return [found, *command[1:]]
    wanted = f"CXX={chosen[0]} was not found" if chosen else "no C++ compiler was found"
    raise NoKernels(f"{wanted}; install g++, or name a compiler in CXX")


def compile_kernels(compiler: Sequence[str], folder: Path, *extra_flags: str) -> Path:
    """They use the OpenMP runtime that torch has loaded, so there is one pool of threads."""
    arm = platform.machine().lower() in ("arm64", "aarch64")
    flags = ["-O3", "-std=c++17", "-ffp-contract=fast", "-fPIC", "-shared", *extra_flags]
    flags += ["-mcpu=native"] if arm else ["-march=native"]
    mac = ["-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"]
    flags += mac if sys.platform == "darwin" else ["-fopenmp"]
    files = [str(file) for file in SOURCES if file.suffix == ".cpp"]
    done = subprocess.run(
        [*compiler, *flags, *files, "-o", str(folder / LIBRARY)],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        raise NoKernels(f"{Path(compiler[0]).name} could not compile its kernels (see log.txt)")
    return folder / LIBRARY
