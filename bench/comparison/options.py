"""The command line, and the grid of cells that it asks for."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

DESCRIPTION = """\
Times Ringspan beside Open MPI, Open MPI with UCX and UCC, MPICH and Intel MPI, on f32 sums.
All take turns on the same CPUs and are timed in the same way (see mpi_baseline.c), and each
figure is the median of the rounds. A ratio is the best peer's time over ours: above 1, we are
faster."""

EPILOG = """\
Needs cargo, gcc and micromamba. The peers are installed on first use, in $PEERS_CACHE or
~/.cache/mpi-peers. With --transport verbs the device is $RDMA_DEVICE, or else the first active
one; on a machine with none, the runs take place in a Soft-RoCE guest."""

OPS = ("allreduce", "reduce_scatter", "allgather", "alltoall")
# Our kinds of memory, each of which is a contender.
MEMORIES = ("slice", "buffer")
PEERS = {
    "shm": ("openmpi", "ucc", "mpich", "intel"),
    "tcp": ("openmpi", "ucc", "mpich"),
    "verbs": ("ucc",),
}
FLOAT_BYTES = 4
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
# The baseline counts elements in an `int`.
MAX_BYTES = FLOAT_BYTES * (2**31 - 1)


@dataclass(frozen=True)
class Options:
    """What to compare."""

    transport: str
    memory: list[str]
    ranks: int
    ops: list[str]
    sizes: list[int]
    peers: list[str]
    rounds: int
    timeout: int
    core_latency: tuple[int, int] | None
    json: Path | None
    plot: Path | None
    in_guest: bool

    def sizes_of(self, op: str) -> list[int]:
        """The sizes in whole elements, at least one a rank, which both sides then use as given."""
        least = FLOAT_BYTES * self.ranks
        step = FLOAT_BYTES if op == "allreduce" else least
        return sorted({max(least, size // step * step) for size in self.sizes})


def parse_sizes(text: str) -> list[int]:
    """Parses a list such as `8,64K,1.5M`."""
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([KMG]?)(?:I?B)?", word.upper())
        if not match:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 8, 64K or 1.5M")
        sizes.append(int(float(match[1]) * UNITS[match[2]]))
        if sizes[-1] > MAX_BYTES:
            raise argparse.ArgumentTypeError(f"{word} is too large: sizes must be under 8G")
    return sizes


def parse_range(text: str) -> tuple[int, int]:
    """Parses a range such as `50-150`."""
    match = re.fullmatch("([0-9]{1,12})-([0-9]{1,12})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range such as 50-150")
    return int(match[1]), int(match[2])


def names_among(known: Sequence[str]) -> Callable[[str], list[str]]:
    """Makes a parser for a list of some of `known`."""

    def parse(text: str) -> list[str]:
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return list(dict.fromkeys(text.split(",")))

    return parse


def number_within(least: int, most: int) -> Callable[[str], int]:
    """Makes a parser for a whole number."""

    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,12}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return parse


def parse_options(argv: Sequence[str]) -> Options:
    """Parses the command line, and exits with an explanation if it is wrong."""
    parser = argparse.ArgumentParser(
        prog="cargo xtask bench compare", description=DESCRIPTION, epilog=EPILOG
    )
    add = parser.add_argument
    add("--transport", choices=PEERS, default="shm", help="default: shm")
    add(
        "--memory", type=names_among(MEMORIES), default=list(MEMORIES), help="default: slice,buffer"
    )
    add("--ranks", type=number_within(2, 4096), default=2, metavar="N", help="default: 2")
    add("--ops", type=names_among(OPS), default=list(OPS), help=f"default: {','.join(OPS)}")
    add(
        "--sizes",
        type=parse_sizes,
        help="default: 8,4K,64K,1M,16M,256M; for verbs or ranks above 2, to 16M",
    )
    add(
        "--peers",
        type=names_among(PEERS["shm"]),
        help=f"default: those of {','.join(PEERS['shm'])} that have the transport",
    )
    add("--rounds", type=number_within(1, 1000), default=5, metavar="N", help="default: 5")
    add(
        "--timeout",
        type=number_within(1, 86400),
        default=600,
        metavar="SECONDS",
        help="for one run of one library; default: 600",
    )
    add(
        "--core-latency",
        type=parse_range,
        metavar="NS-NS",
        help="for 2 ranks on CPUs that move: keep only runs made while they swap a cache line in"
        " this time",
    )
    add("--json", type=Path, metavar="FILE", help="also write the figures, with every sample")
    add("--plot", type=Path, metavar="FILE", help="also draw the ratios, as SVG, with Matplotlib")
    add("--in-guest", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)

    if args.core_latency and args.ranks != 2:
        parser.error("--core-latency is for 2 ranks")
    args.peers = args.peers or list(PEERS[args.transport])
    for peer in args.peers:
        if peer not in PEERS[args.transport]:
            usable = ", ".join(PEERS[args.transport])
            parser.error(f"{peer} is not set up for {args.transport}; use {usable}")
    largest = "" if args.transport == "verbs" or args.ranks > 2 else ",256M"
    args.sizes = args.sizes or parse_sizes(f"8,4K,64K,1M,16M{largest}")
    return Options(**vars(args))
