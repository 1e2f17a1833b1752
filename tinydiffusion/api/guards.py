"""What keeps a pipeline in the caller's process apart from other threads and the caller's state."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tinydiffusion.engines.lock import BUILDING
from tinydiffusion.errors import UsageError

# Held through each call of any pipeline: a scheduler, a tokenizer and an engine's buffers each
# serve one call at a time, and pipelines may share them. It comes before BUILDING and LOADING.
LOCK = threading.RLock()


@contextmanager
def plain_modes(device: str) -> Iterator[None]:
    """As in the worker, whatever the caller has turned on."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device, enabled=False):
        yield


@contextmanager
def building(device: str) -> Iterator[None]:
    """A build uses up none of the caller's random numbers."""
    with BUILDING, plain_modes(device), torch.random.fork_rng(devices=[]):
        yield


def check_max_shapes(max_shapes: int) -> None:
    if type(max_shapes) is not int or max_shapes < 1:
        raise UsageError(f"max_shapes={max_shapes} must be a whole number from 1.")
