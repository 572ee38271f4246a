//! What the verbs link sends.
//!
//! Everything is an RDMA write. Each end of a connection registers a small *inbox*, which the
//! other end writes from an *outbox* of the same layout:
//!
//! ```text
//! inbox        grants (32 x 48 bytes), then 2, 8 or 16 eager slots (of the eager size plus 64 bytes)
//! grant        0: tag   24: address (u64)   32: rkey   36: bytes   40: queue pair   44: 0 (u32 each)
//! eager slot   0: tag   24: 0 (u64)   32: payload
//! immediate    bits 31-30: kind   29-22: eager slots consumed, modulo 256   21-0: value
//! ```

use bytemuck::{Pod, Zeroable};
use ringspan_verbs::Remote;
use serde::{Deserialize, Serialize};

use crate::error::violation;
use crate::limits::to_usize;
use crate::limits::verbs::GRANTS;
use crate::{Result, Tag};

pub(super) const EAGER_HEADER_BYTES: usize = 32;
const FIRST_EAGER: usize = GRANTS as usize * size_of::<Grant>();

pub(super) fn box_bytes(eager_slots: u8, eager_bytes: u64) -> usize {
    eager_offset(eager_slots.into(), eager_bytes)
}

pub(super) fn grant_offset(count: u32) -> usize {
    (count % GRANTS) as usize * size_of::<Grant>()
}

#[inline]
pub(super) fn eager_offset(slot: usize, eager_bytes: u64) -> usize {
    FIRST_EAGER + slot * (to_usize(eager_bytes) + 64)
}

/// Permission to write the next `bytes` of a message at an address, on one queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Grant {
    pub(super) tag: Tag,
    pub(super) addr: u64,
    pub(super) rkey: u32,
    pub(super) bytes: u32,
    pub(super) queue_pair: u32,
    pub(super) reserved: u32,
}

impl Grant {
    /// The place for the bytes from `offset` on.
    pub(super) fn at(&self, offset: u64) -> Remote {
        Remote { addr: self.addr.wrapping_add(offset), rkey: self.rkey }
    }

    /// The one of a connection's queue pairs that must fill it.
    pub(super) fn queue_pair_of<'a, T>(&self, queue_pairs: &'a [T]) -> Result<&'a T> {
        let queue_pair = queue_pairs.get(self.queue_pair as usize);
        queue_pair.ok_or_else(|| violation("a grant on no queue pair"))
    }
}

/// The one place where a length is narrowed for a work request or a grant.
#[inline]
pub(super) fn narrow(bytes: u64) -> u32 {
    u32::try_from(bytes).expect("a chunk is no longer than a grant, whose length has 32 bits")
}

/// What a write announces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Notice {
    /// The next eager slot holds a payload of this many bytes.
    Eager(u32),
    /// This many more grants stand in the inbox.
    Grants(u32),
    /// The grant with this number is filled. Only the number's low bits are sent.
    Filled(u32),
    /// Nothing but the count of consumed slots.
    Credit,
}

impl Notice {
    pub(super) const VALUE_MASK: u32 = (1 << 22) - 1;

    pub(super) fn encode(self, consumed: u8) -> u32 {
        let (kind, value) = match self {
            Notice::Eager(bytes) => (0, bytes),
            Notice::Grants(count) => (1, count),
            Notice::Filled(number) => (2, number & Notice::VALUE_MASK),
            Notice::Credit => (3, 0),
        };
        kind << 30 | u32::from(consumed) << 22 | value
    }

    pub(super) fn decode(imm: u32) -> (Notice, u8) {
        let value = imm & Notice::VALUE_MASK;
        let notice = match imm >> 30 {
            0 => Notice::Eager(value),
            1 => Notice::Grants(value),
            2 => Notice::Filled(value),
            _ => Notice::Credit,
        };
        (notice, (imm >> 22).to_le_bytes()[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn immediates_have_the_documented_layout() {
        let cases = [
            (Notice::Eager(4096), 0, 0x0000_1000),
            (Notice::Grants(32), 1, 0x4040_0020),
            (Notice::Filled(5), 0, 0x8000_0005),
            (Notice::Credit, 255, 0xffc0_0000),
        ];
        for (notice, consumed, imm) in cases {
            assert_eq!(notice.encode(consumed), imm);
            assert_eq!(Notice::decode(imm), (notice, consumed));
        }
        assert_eq!((size_of::<Grant>(), box_bytes(8, 4096)), (48, 32 * 48 + 8 * 4160));
    }
}
