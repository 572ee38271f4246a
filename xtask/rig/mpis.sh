#!/bin/bash
# Sourced by `test mpi` and `bench mpi`. These MPIs all run on this machine, over shared memory and
# loopback:
#
#   debian-mpich, debian-openmpi   Debian's packages
#   mpich, openmpi, ucc, intel     those of `rig install-mpi`; `ucc` is Open MPI with UCX and UCC
# shellcheck disable=SC2054,SC2034,SC2154 # The commas belong to flags, and the variables to the task.

# Installs an MPI unless it is there, and sets `mpiexec` and the environment. Use it in a subshell.
use_mpi() {
    local home suffix=
    case $1 in
        debian-mpich) need_packages libmpich-dev mpich ;;
        debian-openmpi) need_packages libopenmpi-dev openmpi-bin ;;
        mpich | openmpi | ucc | intel) home=$("$rigs/install-mpi" "$1") ;;
        *) echo "\`$1\` is none of the MPIs in ${BASH_SOURCE[0]}" >&2; exit 2 ;;
    esac
    if [[ $1 == debian-* ]]; then
        home=/usr suffix=.${1#debian-}
    else
        export PATH=$home/bin:$PATH LD_LIBRARY_PATH=$home/lib I_MPI_ROOT=$home
    fi
    export MPICC=$home/bin/mpicc$suffix OMPI_CC=gcc MPICH_CC=gcc
    export UCX_TLS=self,sm I_MPI_FABRICS=shm

    mpiexec=("$home/bin/mpiexec$suffix")
    case $1 in
        *openmpi | ucc) mpiexec+=(--allow-run-as-root --oversubscribe) ;;
        *) mpiexec+=(-launcher fork -localhost 127.0.0.1 -hosts 127.0.0.1) ;;
    esac
    case $1 in
        *openmpi) mpiexec+=(--mca pml ob1 --mca btl self,vader) ;;
        ucc) mpiexec+=(--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any
            --mca coll_ucc_enable 1 --mca coll_ucc_priority 100) ;;
    esac
}
