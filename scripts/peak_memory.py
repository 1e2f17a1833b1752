"""Run a command, and print the peak of the resident memory of all its processes together.

python scripts/peak_memory.py tinydiffusion model=sd15 engine=fused memory=low verify=false
"""

from __future__ import annotations

import sys
import time
from contextlib import suppress

import psutil

INTERVAL_S = 0.02


def main() -> int:
    command, peak = psutil.Popen(sys.argv[1:]), 0
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess):
            processes = [command, *command.children(recursive=True)]
            peak = max(peak, sum(process.memory_info().rss for process in processes))
        time.sleep(INTERVAL_S)
    print(f"Peak of all processes together: {peak / 2**20:,.0f} MB")
    return int(command.returncode)


if __name__ == "__main__":
    sys.exit(main())
