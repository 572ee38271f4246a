//! The buffers that the benchmarked calls work on.

use std::ops::Range;

use anyhow::{Context, Result};
use ringspan::{Buffer, Communicator, Number};

use crate::UsageError;
use crate::sweep::Case;

/// Plain slices start on a page, as those of `bench/mpi_baseline.c` do.
const ALIGNMENT: usize = 4096;

/// Where the buffers come from.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Memory {
    /// Ordinary heap memory
    Slice,
    /// Zero-copy memory from Communicator::alloc
    Buffer,
    /// GPU memory from Communicator::alloc_device, on GPU RINGSPAN_GPU or else the rank's own
    Cuda,
}

/// A zeroed array on the host. For a GPU it is the copy that is filled and checked.
pub(super) enum Array<T: Number> {
    Heap(Vec<T>, Range<usize>),
    Shared(Buffer<T>),
}

impl<T: Number> Array<T> {
    pub(super) fn new(comm: &Communicator, memory: Memory, bytes: u64) -> Result<Self> {
        let allocate = || {
            let len = usize::try_from(bytes)? / size_of::<T>();
            anyhow::Ok(match memory {
                Memory::Buffer => Self::Shared(comm.alloc(len)?),
                Memory::Slice | Memory::Cuda => {
                    let padded = len + ALIGNMENT / size_of::<T>();
                    let mut heap = Vec::new();
                    heap.try_reserve_exact(padded)?;
                    heap.resize(padded, T::zeroed());
                    let start = heap.as_ptr().addr().wrapping_neg() % ALIGNMENT / size_of::<T>();
                    Self::Heap(heap, start..start + len)
                }
            })
        };
        allocate().with_context(|| format!("cannot allocate {bytes} bytes"))
    }

    pub(super) fn as_mut_slice(&mut self) -> &mut [T] {
        match self {
            Self::Heap(heap, aligned) => &mut heap[aligned.clone()],
            Self::Shared(buffer) => buffer,
        }
    }
}

/// Refuses a sweep whose buffers, for the ranks in `local`, exceed this machine's memory. The
/// kernel would grant them, and then kill processes of its own choice as they were filled.
pub(super) fn ensure_room(cases: &[Case], local: &[usize]) -> Result<(), UsageError> {
    let Some(largest) = cases.iter().max_by_key(|case| case.bytes()) else { return Ok(()) };
    let Ok(machine) = nix::sys::sysinfo::sysinfo() else { return Ok(()) };
    let buffers = local.iter().map(|&rank| largest.buffer_bytes(rank));
    let needed = buffers.fold(0, |sum: u64, (input, output)| sum.saturating_add(input + output));
    if needed <= machine.ram_total() {
        return Ok(());
    }
    Err(UsageError(format!(
        "a size of {} bytes needs {} MiB of buffers on this machine, which has {} MiB of memory",
        largest.bytes(),
        needed >> 20,
        machine.ram_total() >> 20,
    )))
}
