//! Decides whether a message is copied or read in place. Nothing else in the library does.
//!
//! A loan saves a copy, but the sender's call cannot end until the receiver has returned it, and the
//! receiver's cache keeps the lines that it has read. So short messages are copied.

use std::ops::Range;
use std::sync::Arc;

use crate::limits::shm::{LEND_BYTES, SLOT_BYTES};
use crate::limits::{SHARED_COPY_BYTES, SHARED_COPY_READERS, gpu};
use crate::memory::Region;
use crate::transport::interface::{Delivery, Usage};
use crate::transport::message::{Transfer, cut};

/// Up to this size, a copy through a slot is as fast as a loan.
const COPY_BYTES: u64 = 8 << 10;
/// The same for an operand, which the sender often reduces too and so wants to keep in its own cache.
/// It is 35 KiB and not 32, so that nearly equal shards fall on the same side of it.
const OPERAND_BYTES: u64 = 35 << 10;
/// From this size, cross-memory attach is worth its system call.
const CMA_BYTES: u64 = 64 << 10;
/// From this size, one shared copy is worth the wait for its loans.
const LEAST_SHARED_COPY_BYTES: u64 = 32 << 10;

/// How the bytes of a message reach the receiver.
#[derive(Clone, Copy)]
pub(super) enum Method<'a> {
    /// The sender copies them to slots.
    Slots,
    /// The receiver maps this region's file, and reads them there.
    Mapped(&'a Arc<Region>),
    /// The receiver copies them from the sender's process, with cross-memory attach.
    CrossMemory,
    /// The receiver's GPU reads them in this region.
    Gpu(&'a Arc<Region>),
}

impl<'a> Method<'a> {
    pub(super) fn choose(
        transfer: &Transfer<'a>,
        is_mappable: fn(&Region) -> bool,
        allows_cma: bool,
    ) -> Method<'a> {
        let longest_copy = match (transfer.memory.on_gpu, transfer.is_reduced) {
            (true, _) => 0,
            (false, false) => COPY_BYTES,
            (false, true) => OPERAND_BYTES,
        };
        // Plain memory is always copied. Pinning its pages makes cross-memory attach slower than two
        // copies through slots.
        let region = transfer.memory.region.as_ref().filter(|_| transfer.bytes > longest_copy);
        let Some(region) = region else { return Method::Slots };
        if transfer.memory.on_gpu {
            Method::Gpu(region)
        } else if is_mappable(region) {
            Method::Mapped(region)
        } else if allows_cma && transfer.bytes >= CMA_BYTES && !transfer.is_reduced {
            // A receiver that reduces the bytes would only copy them to a slot of its own.
            Method::CrossMemory
        } else {
            Method::Slots
        }
    }

    /// The length of the next cell, given the part of the message that is ready and has not been sent.
    /// `None` if that is too little.
    #[inline]
    pub(super) fn next_chunk(self, transfer: &Transfer<'_>, ready: Range<u64>) -> Option<u64> {
        let most = match self {
            Method::Slots => SLOT_BYTES,
            Method::Mapped(_) | Method::CrossMemory => LEND_BYTES,
            Method::Gpu(_) => gpu::LEND_BYTES,
        };
        // A loan may be short, but one under a slot's size is not worth a cell.
        let least = SLOT_BYTES.min(transfer.bytes - ready.start).max(1);
        Some(cut(transfer, ready.start, ready.end, most)).filter(|bytes| *bytes >= least)
    }
}

/// Results of calls on up to `copied_call_bytes` are copied, unless many peers read them.
pub(super) fn plan(
    transfer: &Transfer<'_>,
    is_mappable: fn(&Region) -> bool,
    usage: Usage,
    copied_call_bytes: u64,
) -> Delivery {
    let has_many_readers = usage.readers >= SHARED_COPY_READERS;
    if transfer.memory.on_gpu {
        return Delivery::Direct;
    } else if transfer.memory.is_plain() {
        let fits = (LEAST_SHARED_COPY_BYTES..=SHARED_COPY_BYTES).contains(&transfer.bytes);
        return if fits && has_many_readers { Delivery::CopiedOnce } else { Delivery::Direct };
    }
    match Method::choose(transfer, is_mappable, false) {
        _ if usage.is_result && usage.call_bytes <= copied_call_bytes && !has_many_readers => {
            Delivery::Copied
        }
        Method::Mapped(_) => Delivery::Lent,
        _ => Delivery::Direct,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tag;
    use crate::limits::to_usize;
    use crate::memory::Memory;

    const BYTES: u64 = 64 << 10;

    fn delivery(memory: &Memory, bytes: u64, readers: usize, call_bytes: u64) -> Delivery {
        let (tag, start) = (&Tag::default(), std::ptr::dangling_mut());
        let transfer = Transfer { tag, bytes, start, memory, is_reduced: false };
        plan(&transfer, Region::has_file, Usage { readers, is_result: true, call_bytes }, 4 * BYTES)
    }

    #[test]
    fn a_short_result_is_lent_to_all_its_readers_or_to_none() {
        for (has_file, otherwise) in [(true, Delivery::Lent), (false, Delivery::Direct)] {
            let guard = Region::alloc(to_usize(BYTES), has_file).unwrap();
            let region = Region::containing(guard.start(), guard.bytes());
            let memory = Memory { region, ..Memory::default() };
            assert_eq!(delivery(&memory, BYTES, 2, 4 * BYTES), Delivery::Copied);
            assert_eq!(delivery(&memory, BYTES, 3, 4 * BYTES), otherwise);
            assert_eq!(delivery(&memory, BYTES, 2, 4 * BYTES + 1), otherwise);
        }
    }

    #[test]
    fn a_slice_that_many_read_is_copied_once_if_it_fits() {
        let plain = |bytes, readers| delivery(&Memory::default(), bytes, readers, BYTES);
        assert_eq!([plain(BYTES, 3), plain(SHARED_COPY_BYTES, 7)], [Delivery::CopiedOnce; 2]);
        let others = [plain(BYTES, 2), plain(SHARED_COPY_BYTES + 1, 3), plain(8 << 10, 3)];
        assert_eq!(others, [Delivery::Direct; 3]);
    }
}
