"""The key `tuned_on` of a config file: the hardware on which its settings were the fastest."""

from __future__ import annotations

import functools
from pathlib import Path

from tinydiffusion.errors import warn
from tinydiffusion.host import nvidia
from tinydiffusion.host.machine import describe_machine


@functools.cache
def describe() -> str:
    machine = describe_machine(None, "cuda" if nvidia.has_cards() else "cpu")
    parts = [machine["cpu"], f"{machine['physical_cores']} cores"]
    if gpu := machine.get("gpu"):
        parts.append(gpu["name"])
    return ", ".join(parts)


def check(tuned_on: object, path: Path) -> None:
    if tuned_on is not None and tuned_on != describe():
        warn(
            f"{path} was tuned on other hardware ({tuned_on}), so other settings may be faster "
            f"on this machine ({describe()}). Run tinydiffusion tune here."
        )
