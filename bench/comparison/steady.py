"""Keeps a virtual machine's host out of the samples, by tests that do not look at their times."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from .contenders import Times
from .host import Failure

# A run is made again if the host takes this share of the CPUs away. The last attempt stands.
STOLEN_SHARE = 0.03
ATTEMPTS = 4
# An idle CPU may wake up on another core.
PAUSE_SECONDS = 0.01


def stolen_seconds() -> float:
    """The time for which the host has kept a CPU waiting, on average, since the boot."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def undisturbed(run: Callable[[], Times]) -> Times:
    for _ in range(ATTEMPTS):
        start, stolen = time.monotonic(), stolen_seconds()
        times = run()
        if stolen_seconds() - stolen <= STOLEN_SHARE * (time.monotonic() - start):
            break
    return times


def while_apart(
    run: Callable[[], Times], probe: Callable[[], float], wanted: tuple[int, int], seconds: float
) -> Times:
    """The first run before and after which `probe` finds the `wanted` latency between the CPUs."""
    (least, most), deadline = wanted, time.monotonic() + seconds
    while time.monotonic() < deadline:
        if least <= probe() <= most:
            times = run()
            if least <= probe() <= most:
                return times
        time.sleep(PAUSE_SECONDS)
    raise Failure(
        f"the CPUs did not stay {least} to {most} ns apart for a run in {seconds:g} s,"
        f" and are now {probe():.0f} ns apart"
    )
