//! The scratch of calls that are on GPUs everywhere, which all groups of a process share.
//!
//! A call takes a block for as long as it runs. If none is free it makes one, so no group ever waits for
//! another, and a process has only as many as it has run calls at once. Neighbours and NICs keep a block
//! mapped between calls. They are freed when the last communicator on their GPU is dropped.

use parking_lot::Mutex;
use ringspan_proto::memory::RegionGuard;

pub(super) struct Block {
    pub(super) region: RegionGuard,
    /// The number of its allocation.
    pub(super) allocation: u64,
}

/// The free blocks of one GPU.
#[derive(Default)]
pub(crate) struct ScratchPool(Mutex<Vec<Block>>);

impl ScratchPool {
    /// The smallest free block that is large enough.
    pub(super) fn take(&self, bytes: u64) -> Option<Block> {
        let mut free = self.0.lock();
        let fitting = (0..free.len()).filter(|at| free[*at].region.bytes() as u64 >= bytes);
        let at = fitting.min_by_key(|at| free[*at].region.bytes())?;
        Some(free.swap_remove(at))
    }

    /// Nothing may use the block any longer, so that of a call that has failed is never given back.
    pub(super) fn give_back(&self, block: Block) {
        self.0.lock().push(block);
    }
}
