"""Runs the C++ kernels as Arm code under qemu, behind the calls that `Native` makes."""

import ctypes
import mmap
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tinydiffusion.engines.fused.kernels import native, toolchain

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
BASE, SIZE = 1 << 36, 1 << 28  # of the memory that both processes map


class EmulatedArm:
    """While it is entered, each tensor that a kernel is given makes the trip through a file."""

    running = False

    def __init__(self, folder):
        if not (shutil.which(COMPILER) and shutil.which(QEMU)):
            pytest.skip(f"needs {COMPILER} and {QEMU}")
        self.folder, self.patch = folder, pytest.MonkeyPatch()
        self.used, self.copies, self.process = 0, {}, None

    @staticmethod
    def compile(precision, folder):
        return toolchain.compile_kernels([COMPILER], precision, folder, ["-mcpu=cortex-a72"])

    def __enter__(self):
        with (self.folder / "shared").open("w+b") as file:
            file.truncate(SIZE)
            self.memory = torch.frombuffer(mmap.mmap(file.fileno(), SIZE), dtype=torch.uint8)
        self.checked_address = native._address
        self.patch.setattr(native, "_address", self.address)
        self.patch.setattr(native, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": self.open}))
        self.patch.setattr(EmulatedArm, "running", True)

    def __exit__(self, *error):
        self.patch.undo()
        if self.process:
            self.process.communicate()

    def open(self, library):
        source, program = Path(__file__).with_suffix(".cpp"), self.folder / "serve"
        subprocess.run([COMPILER, source, "-o", program, "-ldl"], check=True)
        self.process = subprocess.Popen(
            [QEMU, "-L", "/usr/aarch64-linux-gnu", program, library, self.folder / "shared"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return self

    def __getattr__(self, function):
        return lambda *arguments: self.call(function, arguments)

    def place(self, data):
        start = self.used
        self.used += len(data) + -len(data) % 64
        self.memory[start : start + len(data)] = data
        return start

    def address(self, tensor):
        if not self.checked_address(tensor):
            return 0
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.copies:
            data = torch.empty(0, dtype=torch.uint8).set_(storage)
            self.copies[storage.data_ptr()] = (data, self.place(data))
        return BASE + self.copies[storage.data_ptr()][1] + 4 * tensor.storage_offset()

    def call(self, function, arguments):
        numbers = [
            BASE + self.place(torch.tensor(list(one), dtype=torch.uint8))
            if isinstance(one, bytes)
            else one.value
            for one in arguments
        ]
        print(function, *(numbers + [0] * 7)[:7], file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline().strip()
        assert answer, f"{function} crashed"
        for data, start in self.copies.values():
            data[:] = self.memory[start : start + len(data)]
        self.used, self.copies = 0, {}
        return answer.encode() if function == "instructions" else int(answer)
