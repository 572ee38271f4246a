//! What counts against the locked-memory limit: regions, and as on mlx5 the rings of all queues.

use std::ops::Range;

use super::nic::Nic;
use crate::backend::Sys;
use crate::ffi;

pub(super) const PAGE_BYTES: u64 = 4096;
/// The size of a completion, and the unit of a send queue.
const BLOCK_BYTES: u64 = 64;
/// The size of a scatter-gather entry.
const ENTRY_BYTES: u64 = 16;

impl Nic {
    pub(super) fn pin(&mut self, bytes: u64) -> Sys<()> {
        let pinned = self.stats.pinned_bytes.checked_add(bytes).ok_or(libc::ENOMEM)?;
        match self.options.pin_limit_bytes {
            Some(0) => return Err(libc::EPERM),
            Some(limit) if pinned > limit => return Err(libc::ENOMEM),
            _ => self.stats.pinned_bytes = pinned,
        }
        Ok(())
    }

    pub(super) fn unpin(&mut self, bytes: u64) {
        self.stats.pinned_bytes -= bytes;
    }
}

pub(super) fn region_bytes(range: &Range<u64>) -> u64 {
    (range.end.div_ceil(PAGE_BYTES) - range.start / PAGE_BYTES).saturating_mul(PAGE_BYTES)
}

/// mlx5 rounds both the number of a ring's slots and their size up to powers of two.
fn ring_bytes(slots: u64, slot_bytes: u64) -> u64 {
    slots.next_power_of_two() * slot_bytes.next_power_of_two()
}

/// A completion queue keeps one slot empty.
pub(super) fn cq_bytes(depth: usize) -> u64 {
    ring_bytes(depth as u64 + 1, BLOCK_BYTES).next_multiple_of(PAGE_BYTES)
}

/// A shared receive queue keeps one slot empty. Each slot starts with a link to the next, which is
/// as long as a scatter-gather entry.
pub(super) fn srq_bytes(depth: u32, max_sge: u32) -> u64 {
    let slot_bytes = ENTRY_BYTES * (1 + u64::from(max_sge.max(1)));
    ring_bytes(u64::from(depth) + 1, slot_bytes).next_multiple_of(PAGE_BYTES)
}

/// Each request has room for 192 bytes of headers.
pub(super) fn send_queue_blocks(cap: &ffi::ibv_qp_cap) -> u64 {
    let entries = ENTRY_BYTES * u64::from(cap.max_send_sge);
    let data_bytes = entries.max(4 + u64::from(cap.max_inline_data));
    u64::from(cap.max_send_wr) * (192 + data_bytes).div_ceil(BLOCK_BYTES)
}

pub(super) fn qp_bytes(cap: &ffi::ibv_qp_cap) -> u64 {
    let receives = match cap.max_recv_wr {
        0 => 0,
        depth => ring_bytes(depth.into(), ENTRY_BYTES * u64::from(cap.max_recv_sge.max(1))),
    };
    (ring_bytes(send_queue_blocks(cap), BLOCK_BYTES) + receives).next_multiple_of(PAGE_BYTES)
}
