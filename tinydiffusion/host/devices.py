"""Whether torch could use a device, found out without the seconds that importing it takes."""

from __future__ import annotations

import gc
import os
import platform
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from tinydiffusion.errors import Unsupported
from tinydiffusion.host import nvidia

TORCH_PROVIDERS = {"cuda": "cuda", "rocm": "cuda", "mps": "mps", "cpu": "cpu"}
_NEW_TORCH = "Install the matching build from pytorch.org."


def require_device(provider: str) -> None:
    """`provider` is one of `TORCH_PROVIDERS`. The worker asks torch itself again later."""
    if provider == "cuda":
        # A Jetson may have no NVML, though CUDA works.
        if not nvidia.has_cards() and not Path("/etc/nv_tegra_release").exists():
            raise Unsupported("No NVIDIA GPU was found: its driver is missing or lists no card.")
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            raise Unsupported("CUDA_VISIBLE_DEVICES hides every NVIDIA GPU. Unset it.")
        if not _torch_built_for("cuda"):
            raise Unsupported(f"This torch was built without CUDA. {_NEW_TORCH}")
    elif provider == "rocm":
        require_amd_gpu()
        if not _torch_built_for("hip"):
            raise Unsupported(f"This torch was built without ROCm. {_NEW_TORCH}")
    elif provider == "mps" and (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        raise Unsupported("provider=mps needs a Mac with Apple silicon.")


def require_amd_gpu() -> None:
    if platform.system() == "Linux" and not any(Path("/dev", n).exists() for n in ("kfd", "dxg")):
        raise Unsupported("No AMD GPU was found: there is no /dev/kfd.")


def free_gpu_memory() -> None:
    """Hands back what torch has cached, such as after the reference run, for another library."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _torch_built_for(backend: str) -> bool:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    source = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    return re.search(rf"^{backend}\b[^=\n]*= *['\"]", source, re.MULTILINE) is not None
