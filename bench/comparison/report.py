"""Turns samples into ratios, and shows them as a table and as JSON."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from statistics import geometric_mean, median

from .contenders import FLOOR
from .measure import Measurements, Sample
from .options import MEMORIES, Options

# Raised when a key is removed or changes its meaning, but not when one is added.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Cell:
    """One collective at one size. Times are medians, in microseconds."""

    memory: str
    op: str
    size: int
    ours: float
    # These three are None if every peer failed.
    best_peer: str | None
    best_peer_time: float | None
    ratio: float | None
    floor: float | None
    floor_ratio: float | None
    samples: dict[str, list[float]]


@dataclass(frozen=True)
class Summary:
    """The ratios of one collective, or of all, on one kind of our memory."""

    memory: str
    op: str
    geometric_mean: float
    worst_ratio: float
    worst_op: str
    worst_size: int


def cells_of(samples: list[Sample]) -> list[Cell]:
    grouped: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(dict)
    for sample in samples:
        grouped[sample.op, sample.size].setdefault(sample.contender, []).append(sample.micros)
    cells = []
    for (op, size), by_contender in grouped.items():
        peers = {name: median(times) for name, times in by_contender.items()}
        own = {memory: peers.pop(memory) for memory in MEMORIES if memory in peers}
        floor = peers.pop(FLOOR, None)
        best = min(peers, key=peers.__getitem__, default=None)
        time = peers[best] if best else None
        for memory, ours in own.items():
            peer, bound = (best, time, time and time / ours), (floor, floor and floor / ours)
            cells.append(Cell(memory, op, size, ours, *peer, *bound, by_contender))
    return sorted(cells, key=lambda cell: MEMORIES.index(cell.memory))


def summaries_of(cells: list[Cell]) -> list[Summary]:
    summaries = []
    for memory in MEMORIES:
        groups: dict[str, list[tuple[float, str, int]]] = defaultdict(list)
        for cell in cells:
            if cell.ratio is not None and cell.memory == memory:
                groups[cell.op].append((cell.ratio, cell.op, cell.size))
        if len(groups) > 1:
            groups["all"] = [entry for group in groups.values() for entry in group]
        summaries += [
            Summary(memory, op, geometric_mean(ratio for ratio, _, _ in group), *min(group))
            for op, group in groups.items()
        ]
    return summaries


def size_name(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def figure(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def table(options: Options, measured: Measurements, cpu: str) -> str:
    link = options.transport + (f" on {measured.device}" if measured.device else "")
    binding = f"bound to CPUs {measured.cpus}" if measured.cpus else "not bound"
    lines = [
        f"# {options.ranks} ranks, {link}, f32 sum",
        f"# {cpu}, ranks {binding}; peers {', '.join(options.peers)}",
        f"# Microseconds, median of {options.rounds} rounds; ratio = best peer's time / ours",
    ]
    if options.core_latency:
        lines.append("# Only while the CPUs were {} to {} ns apart".format(*options.core_latency))
    if measured.soft_roce:
        lines.append("# Soft-RoCE: a software device, whose times say nothing about a NIC")
    lines += [f"# INCOMPLETE: {failure}" for failure in measured.failures]

    columns = "{:<6} {:<14} {:>11} {:>12}  {:<9} {:>12} {:>6} {:>12} {:>10}"
    titles = ("collective", "size", "ours", "best peer", "its time", "ratio", "floor", "floor/ours")
    lines += ["", columns.format("memory", *titles)]
    cells = cells_of(measured.samples)
    for cell in cells:
        ours = (cell.memory, cell.op, size_name(cell.size), figure(cell.ours, 3))
        peer = (cell.best_peer or "-", figure(cell.best_peer_time, 3), figure(cell.ratio, 2))
        floor = (figure(cell.floor, 3), figure(cell.floor_ratio, 2))
        lines.append(columns.format(*ours, *peer, *floor))
    lines.append("")
    lines += [
        f"{summary.memory:<6} {summary.op:<14} geometric mean {summary.geometric_mean:.2f}, worst"
        f" {summary.worst_ratio:.2f} ({summary.worst_op}, {size_name(summary.worst_size)})"
        for summary in summaries_of(cells)
    ]
    return "\n".join(lines)


def document(
    options: Options, measured: Measurements, cpu: str, packages: dict[str, list[str]]
) -> dict[str, object]:
    cells = cells_of(measured.samples)
    return {
        "version": FORMAT_VERSION,
        "config": {
            "transport": options.transport,
            "memory": options.memory,
            "ranks": options.ranks,
            "rounds": options.rounds,
            "core_latency": options.core_latency,
            "peers": packages,
            "cpu": cpu,
            "bound_to": measured.cpus,
            "device": measured.device,
            "soft_roce": measured.soft_roce,
        },
        "cells": [asdict(cell) for cell in cells],
        "summaries": [asdict(summary) for summary in summaries_of(cells)],
        "failures": measured.failures,
    }
