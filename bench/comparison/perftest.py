"""The floor of the verbs link: what perftest takes to move a two-rank collective's bytes."""

import socket
import subprocess
import time
from pathlib import Path

from .host import Device, Failure, run, stop

# A message that is no longer than this is timed by its latency.
LATENCY_BYTES = 64
LATENCY_ROUNDS = 1000
# The bandwidth test moves this much each way, in writes of at most a MiB.
STREAM_BYTES = 64 << 20
WRITE_BYTES = 1 << 20


def floor(device: Device, op: str, sizes: list[int], timeout: float) -> dict[int, float]:
    """Microseconds: `ib_send_lat`'s mean, or the bytes sent at the rate of `ib_write_bw -b`."""
    times = {}
    for size in sizes:
        sent = size if op == "allreduce" else size // 2
        if sent <= LATENCY_BYTES:
            row = pair(device, ["ib_send_lat", "-s", f"{sent}", "-n", f"{LATENCY_ROUNDS}"], timeout)
            times[size] = row[5]
        elif sent >= WRITE_BYTES // 2:
            write = min(sent, WRITE_BYTES)
            flags = ["-b", "-s", f"{write}", "-n", f"{STREAM_BYTES // write}"]
            mebibytes_both_ways = pair(device, ["ib_write_bw", *flags], timeout)[3]
            times[size] = 1e6 * sent / (mebibytes_both_ways / 2 * (1 << 20))
    return times


def pair(device: Device, command: list[str], timeout: float) -> list[float]:
    """Runs a test's server and its client, and gives the figures of the client's row."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    name, number = device.port.split(":")
    command = [*command, "-F", "-d", name, "-i", number, "-p", str(port)]
    try:
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, text=True)
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}; install perftest") from error
    try:
        deadline = time.monotonic() + timeout
        while not is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"the server of {command[0]} did not start")
            time.sleep(0.05)
        return last_row(run([*command, "127.0.0.1"], timeout))
    finally:
        stop(server)


def is_listening(port: int) -> bool:
    """Looks without connecting, since the server takes its first caller for its client."""
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def last_row(output: str) -> list[float]:
    rows = [words for words in map(str.split, output.splitlines()) if words and words[0].isdigit()]
    if not rows:
        raise Failure("perftest printed no figures")
    return [float(word) for word in rows[-1]]
