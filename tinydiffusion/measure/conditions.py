"""Notices what spoils a timing: other programs, a throttled GPU, samples that disagree."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Sequence

import psutil

from tinydiffusion.host.nvidia import Card

MAX_OTHERS_SHARE = 0.15  # of the cores that the worker may use
MIN_WINDOW_S = 1.0  # the system counts CPU time in hundredths
MAX_VARIATION = 0.10


class Conditions:
    """Watches from its construction, at the first timed run."""

    def __init__(self, card: Card | None) -> None:
        self.card = card
        self.throttling: set[str] = set()
        self._started, self._others_s = time.monotonic(), _others_s()

    def look(self) -> None:
        """Right after a run, while the card is still under load."""
        self.throttling |= set(self.card.throttling() if self.card else ())

    def warnings(self, totals_ms: Sequence[float]) -> list[str]:
        found = []
        window_s = time.monotonic() - self._started
        share = (_others_s() - self._others_s) / window_s / len(_cores())
        if window_s >= MIN_WINDOW_S and share > MAX_OTHERS_SHARE:
            found.append(
                f"Busy machine: other programs took over {MAX_OTHERS_SHARE:.0%} of the cores "
                "during the timed runs."
            )
        if self.throttling:
            found.append(f"The GPU was throttled by its {' and '.join(sorted(self.throttling))}.")
        several = len(totals_ms) > 2
        if several and statistics.stdev(totals_ms) > MAX_VARIATION * statistics.fmean(totals_ms):
            found.append(f"Unstable: the timed runs vary by over {MAX_VARIATION:.0%}.")
        return found


def _cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(psutil.cpu_count() or 1))


def _others_s() -> float:
    """CPU time that went to anyone else on our cores, a virtual machine's host included."""
    cores, busy = set(_cores()), ("user", "nice", "system", "steal")
    times = (one for i, one in enumerate(psutil.cpu_times(percpu=True)) if i in cores)
    return sum(getattr(one, name, 0.0) for one in times for name in busy) - time.process_time()
