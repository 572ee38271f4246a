"""Installs the peers, and builds the programs that are timed."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from .host import BENCH, REPOSITORY, RIGS, Command, run

BUILD_SECONDS = 3600
CONDA_PACKAGES = {"openmpi": ("openmpi", "ucx", "ucc"), "mpich": ("mpich",)}


@dataclass(frozen=True)
class Programs:
    """Where the installed libraries and the built programs are."""

    cache: Path
    target: Path

    @staticmethod
    def locate(ask_cargo: bool) -> "Programs":
        """Finds the folders. Cargo knows its own best, but is slow to start in the guest."""
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        cache = Path(os.environ.get("PEERS_CACHE") or user_cache / "mpi-peers").absolute()
        if not ask_cargo:
            return Programs(cache, Path(os.environ["CARGO_TARGET_DIR"]))
        metadata = cargo("metadata", "--no-deps", "--format-version=1")
        return Programs(cache, Path(json.loads(metadata)["target_directory"]))

    @property
    def ringspan(self) -> Path:
        return self.target / "release" / "ringspan"

    @property
    def floor(self) -> Path:
        return self.target / "compare" / "floor"

    def prefix(self, peer: str) -> Path:
        """The installation of `peer`. `ucc` is Open MPI with other components selected."""
        return self.cache / ("openmpi" if peer == "ucc" else peer)

    def baseline(self, peer: str) -> Path:
        return self.target / "compare" / f"mpi_baseline-{peer}"

    def build(self, peers: list[str]) -> None:
        """Makes everything that a comparison with `peers` runs."""
        cargo("build", "--release", "--package=ringspan-tools")
        compile_c("floor.c", self.floor, ["-O3", "-march=native", "-pthread"])
        for peer in peers:
            prefix = self.prefix(peer)
            run([RIGS / "install-mpi", peer], BUILD_SECONDS)
            flags = ["-O2", f"-isystem{prefix}/include", f"-L{prefix}/lib", "-lmpi"]
            compile_c("mpi_baseline.c", self.baseline(peer), [*flags, f"-Wl,-rpath,{prefix}/lib"])

    def versions(self, peer: str) -> list[str]:
        """The packages behind `peer`, as `name-version`."""
        prefix = self.prefix(peer)
        wheels = prefix.glob("lib/python*/site-packages/impi_rt-*.dist-info")
        found = [wheel.stem for wheel in wheels]
        for package in CONDA_PACKAGES.get(prefix.name, ()):
            records = prefix.glob(f"conda-meta/{package}-[0-9]*.json")
            found += [record.stem.rpartition("-")[0] for record in records]
        return found


def cargo(subcommand: str, *args: str) -> str:
    manifest = f"--manifest-path={REPOSITORY / 'Cargo.toml'}"
    return run(["cargo", subcommand, manifest, *args], BUILD_SECONDS)


def compile_c(source: str, program: Path, flags: Command) -> None:
    program.parent.mkdir(parents=True, exist_ok=True)
    run(["gcc", "-Wall", "-Wextra", BENCH / source, "-o", program, *flags], BUILD_SECONDS)
