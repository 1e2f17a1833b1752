"""Compile the Triton kernels for Ampere and Hopper, with no GPU, and fail if any spills registers.

python scripts/triton_spills.py all     # or `some`: one case of each kind
"""

from __future__ import annotations

import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from tinydiffusion.engines.fused.kernels import triton_attention, triton_pointwise

POINTERS = ("query", "key", "value", "output", "x", "y", "gain", "offset")
OTHER_TYPES = {"partial": "*fp32", "moments": "*fp32", "scale": "fp32", "eps": "fp32"}
Case = tuple[int, str, Any, dict[str, Any], dict[str, int]]


def cases(everything: bool) -> Iterator[Case]:
    shapes: Any = [(80, "fp16", 40, 4096), (90, "fp16", 64, 4096), (90, "bf16", 80, 77)]
    shapes += [(80, "bf16", 160, 256)]
    if everything:
        shapes = itertools.product((80, 90), ("fp16", "bf16"), (40, 64, 80, 160), (77, 154, 4096))
    for capability, dtype, size, keys in shapes:
        for blocks in triton_attention.candidates(size, keys)[: None if everything else 1]:
            constants = triton_attention.constants(size, keys, blocks) | {"UPCAST": False}
            options = {"num_warps": blocks.warps, "num_stages": blocks.stages}
            yield capability, dtype, triton_attention.attention_kernel, constants, options
    tile = {"CHANNELS": 320, "ROWS": triton_pointwise.ROWS, "COLUMNS": triton_pointwise.COLUMNS}
    runs = {"RUNS": 256, "SIZE": 10, "CHANNELS": 320}
    for capability in (80, 90) if everything else (90,):
        yield capability, "fp16", triton_pointwise.sums_kernel, tile | runs | {"TILES": 2}, {}
        yield capability, "fp16", triton_pointwise.moments_kernel, runs | {"WIDTH": 16}, {}
        yield capability, "fp16", triton_pointwise.normalise_kernel, tile | {"SILU": True}, {}
        yield capability, "fp16", triton_pointwise.geglu_kernel, {"HALF": 1280, "BLOCK": 1024}, {}


def registers_and_spills(case: Case) -> tuple[int, int]:
    capability, dtype, kernel, constants, options = case
    types = (
        dict.fromkeys(POINTERS, f"*{dtype}") | OTHER_TYPES | dict.fromkeys(constants, "constexpr")
    )
    signature = {name: types.get(name, "i32") for name in kernel.arg_names}
    # What Triton infers at a launch from a full-size model's addresses and pitches.
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, name in enumerate(kernel.arg_names)
        if name in POINTERS or name.endswith("_pitch")
    }
    source = ASTSource(kernel, signature, constants, aligned)
    ptx = triton.compile(source, GPUTarget("cuda", capability, 32), options).asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        target = re.findall(r"\.target (\w+)", ptx)[0]
        command = [get_ptxas(capability).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    stores, loads = re.findall(r"(\d+) bytes spill", log)
    return int(re.findall(r"Used (\d+) registers", log)[0]), int(stores) + int(loads)


def main() -> int:
    spilled = False
    for case in cases(sys.argv[1:] != ["some"]):
        registers, spills = registers_and_spills(case)
        spilled |= spills > 0
        name = f"sm_{case[0]} {case[1]} {case[2].__name__} {list(case[3].values())}"
        print(f"{name}: {registers} registers, {spills} bytes spilled", flush=True)
    return int(spilled)


if __name__ == "__main__":
    sys.exit(main())
