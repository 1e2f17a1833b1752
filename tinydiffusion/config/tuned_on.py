"""The key `tuned_on` of a config file: the hardware on which its settings were the fastest."""

from __future__ import annotations

import functools
from pathlib import Path

from tinydiffusion.errors import warn
from tinydiffusion.host import nvidia
from tinydiffusion.host.machine import cpu_name, usable_cores


@functools.cache
def describe() -> str:
    gpus = dict.fromkeys(gpu.name for gpu in nvidia.visible_gpus() if gpu.name)
    return ", ".join([cpu_name(), f"{usable_cores()} cores", *gpus])


def check(tuned_on: object, path: Path) -> None:
    if tuned_on is not None and tuned_on != describe():
        warn(
            f"{path} was tuned on other hardware ({tuned_on}), so other settings may be faster "
            f"on this machine ({describe()}). Run tinydiffusion tune here."
        )
