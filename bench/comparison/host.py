"""The machine: its CPUs, its RDMA device, and running programs on it."""

import os
import platform
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

BENCH = Path(__file__).resolve().parent.parent
REPOSITORY = BENCH.parent
RIGS = REPOSITORY / "xtask" / "rig"
# How long a launcher gets to stop its ranks.
GRACE_SECONDS = 10


class Failure(Exception):
    """Something went wrong that the message explains to the user."""


def note(message: str) -> None:
    """Reports progress or trouble, apart from the figures on stdout."""
    print(f"compare: {message}", file=sys.stderr, flush=True)


def run(command: Command, timeout: float, env: Mapping[str, str] | None = None) -> str:
    """Runs `command` with `env` added to ours, and returns its stdout. Its stderr is ours."""
    name = Path(command[0]).name
    try:
        process = subprocess.Popen(
            command,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        raise Failure(f"cannot run {name}: {error.strerror}") from error
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired as error:
        raise Failure(f"{name} took over {timeout:g} s") from error
    finally:
        stop(process)
    if process.returncode != 0:
        sys.stderr.write(output)
        raise Failure(f"{name} failed with status {process.returncode}")
    return output


def stop(process: subprocess.Popen[str]) -> None:
    """Ends `process` if it still runs: gently at first, so that it takes its ranks with it."""
    process.terminate()
    try:
        process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
    if process.stdout:
        process.stdout.close()


def claim_cpus(ranks: int) -> list[int] | None:
    """Confines this process to one CPU for each rank, and returns them; None if there are too few.

    `ringspan bench` binds its ranks within the mask that it inherits, so it gets the same ones.
    """
    threads_seen: Counter[str] = Counter()
    candidates = []
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        core = siblings.read_text() if siblings.exists() else str(cpu)
        candidates.append((threads_seen[core], cpu))
        threads_seen[core] += 1
    if len(candidates) < ranks:
        return None
    cpus = [cpu for _, cpu in sorted(candidates)[:ranks]]
    os.sched_setaffinity(0, cpus)
    return cpus


def cpu_model() -> str:
    """The name of the CPU, or of its architecture."""
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


@dataclass(frozen=True)
class Device:
    """An active RDMA port."""

    # As `name:port`.
    port: str
    is_soft_roce: bool


def find_device(sysfs: Path = Path("/sys/class/infiniband")) -> Device | None:
    """The first active port of $RDMA_DEVICE, or of any device."""
    wanted = os.environ.get("RDMA_DEVICE")
    for state in sorted(sysfs.glob("*/ports/*/state")):
        device = state.parents[2]
        if (not wanted or device.name == wanted) and state.read_text().split()[-1] == "ACTIVE":
            # Only the software driver names the network interface that it runs over.
            return Device(f"{device.name}:{state.parent.name}", (device / "parent").exists())
    if wanted:
        raise Failure(f"RDMA_DEVICE is {wanted!r}, but no such device has an active port")
    return None
