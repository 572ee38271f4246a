"""Builds, measures and reports."""

import json
import signal
import sys
from collections.abc import Sequence

from . import report
from .build import Programs
from .host import Failure, cpu_model, find_device, note
from .measure import measure, measure_in_guest
from .options import parse_options


def compare(argv: Sequence[str]) -> int:
    options = parse_options(argv)
    device = find_device() if options.transport == "verbs" else None
    programs = Programs.locate(ask_cargo=not options.in_guest)
    if options.in_guest:
        if device is None:
            raise Failure("the guest has no active RDMA device")
        # The guest has a terminal, on which a progress line may have been left unfinished.
        print(f"\n{measure(options, programs, device).encode()}")
        return 0

    if options.plot:
        # Only a plot needs Matplotlib. If it is missing, say so before the measurements are made.
        try:
            from . import plot
        except ImportError as error:
            raise Failure(f"--plot needs Matplotlib (pip install matplotlib): {error}") from error
    for path in filter(None, (options.json, options.plot)):
        # Finds a bad path before the measurements are made, and leaves earlier figures intact.
        path.open("a").close()
    programs.build(options.peers)
    if options.transport == "verbs" and device is None:
        measured = measure_in_guest(options, programs, argv)
    else:
        measured = measure(options, programs, device)

    cpu = cpu_model()
    if options.json:
        packages = {peer: programs.versions(peer) for peer in options.peers}
        document = report.document(options, measured, cpu, packages)
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    if options.plot:
        rig = "Soft-RoCE" if measured.soft_roce else "hardware"
        title = f"{options.ranks} ranks, {options.transport} ({rig})"
        options.plot.write_text(plot.svg(report.cells_of(measured.samples), title), "utf-8")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    print(report.table(options, measured, cpu))
    # Without one of the peers, the ratios may flatter us.
    return 1 if measured.failures else 0


def main() -> int:
    # Unwinding stops the program that is being timed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return compare(sys.argv[1:])
    except (Failure, OSError) as error:
        note(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
