"""How each library, and the floor, is run once for one collective."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import perftest
from .build import Programs
from .host import Device, Failure, run
from .options import MEMORIES, Options

FLOOR = "floor"

# Microseconds for a call, by size in bytes.
Times = dict[int, float]


def mca(**settings: str) -> list[str]:
    """Settings as Open MPI's launcher takes them."""
    return [word for name, value in settings.items() for word in ("--mca", name, value)]


def parse_times(output: str, op: str) -> Times:
    """Picks the lines `op bytes microseconds` from among whatever else a library prints."""
    lines = (line.split() for line in output.splitlines())
    return {int(words[1]): float(words[2]) for words in lines if len(words) == 3 and words[0] == op}


@dataclass(frozen=True)
class Contenders:
    """Everything that is timed, under the same conditions."""

    options: Options
    programs: Programs
    # The CPU of each rank; None if the ranks are not bound.
    cpus: list[int] | None
    device: Device | None

    def names(self) -> list[str]:
        options = self.options
        has_floor = options.ranks == 2 and self.cpus is not None
        return [*options.memory, *options.peers, *([FLOOR] if has_floor else [])]

    def core_latency(self) -> float:
        """The nanoseconds in which the ranks' CPUs swap a cache line just now."""
        command = [str(self.programs.floor), "shm", "allreduce", "8"]
        output = run(command, self.options.timeout, self._binding())
        return 1000 * parse_times(output, "allreduce")[8]

    def _binding(self) -> dict[str, str]:
        return {"BENCH_CPUS": ",".join(map(str, self.cpus))} if self.cpus else {}

    def time(self, name: str, op: str, sizes: list[int]) -> Times:
        """Runs `name` once."""
        options, arguments, env = self.options, [op, *map(str, sizes)], self._binding()
        if name == FLOOR and self.device:
            return perftest.floor(self.device, op, sizes, options.timeout)
        if name == FLOOR:
            floor = [str(self.programs.floor), options.transport]
            return parse_times(run([*floor, *arguments], options.timeout, env), op)
        if name in MEMORIES:
            times = self._time_ours(name, op, sizes)
        else:
            command, peer_env = self._peer_command(name)
            times = parse_times(run([*command, *arguments], options.timeout, env | peer_env), op)
        if sorted(times) != sizes or min(times.values()) <= 0:
            raise Failure(f"expected a time for each of the sizes {sizes}, and got {times}")
        return times

    def _time_ours(self, memory: str, op: str, sizes: list[int]) -> Times:
        options = self.options
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "bench.json")
            flags = {
                "ranks": options.ranks,
                "transport": options.transport,
                "memory": memory,
                "method": "fresh",
                "sizes": ",".join(map(str, sizes)),
                "json": report,
            }
            command = [str(self.programs.ringspan), "bench", op]
            command += [f"--{flag}={value}" for flag, value in flags.items()]
            env = {"RINGSPAN_DEVICE": f"={self.device.port}"} if self.device else {}
            run(command, options.timeout, env)
            results = json.loads(report.read_text())["results"]
        return {result["size"]: result["out_of_place"]["time"] for result in results}

    def _peer_command(self, peer: str) -> tuple[list[str], dict[str, str]]:
        """The command that starts the baseline on `peer`, and the variables that it needs."""
        transport, prefix = self.options.transport, self.programs.prefix(peer)
        env = {"PATH": f"{prefix}/bin{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
        if peer in ("ucc", "mpich"):
            links = {"shm": "sm", "tcp": "tcp", "verbs": "rc_verbs,ud_verbs"}[transport]
            env["UCX_TLS"] = f"self,{links}"
            if transport != "shm":
                env["UCX_NET_DEVICES"] = self.device.port if self.device else "lo"

        if peer in ("openmpi", "ucc"):
            flags = ["--allow-run-as-root", "--oversubscribe"]
            flags += [] if self.cpus else ["--bind-to", "none"]
        else:
            flags = ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]

        if peer == "openmpi" and transport == "shm":
            flags += mca(pml="ob1", btl="self,sm")
        elif peer == "openmpi":
            flags += mca(pml="ob1", btl="self,tcp", btl_tcp_if_include="lo")
        elif peer == "ucc":
            flags += mca(pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any")
            flags += mca(coll_ucc_enable="1", coll_ucc_priority="100")
        elif peer == "mpich":
            flags += ["-bind-to", "core"] if self.cpus else []
            env |= {"MPIR_CVAR_NOLOCAL": "1"} if transport == "tcp" else {}
        else:
            env |= {"I_MPI_ROOT": str(prefix), "I_MPI_FABRICS": "shm"}
            env |= {} if self.cpus else {"I_MPI_PIN": "0"}

        launcher = [str(prefix / "bin" / "mpiexec"), *flags, "-n", str(self.options.ranks)]
        return [*launcher, str(self.programs.baseline(peer))], env
