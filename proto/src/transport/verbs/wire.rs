//! What the verbs link sends.
//!
//! Everything is an RDMA write. Each end of a connection registers a small *inbox*, which the
//! other end writes from an *outbox* of the same layout:
//!
//! ```text
//! inbox        grants (32 x 48 bytes), then eager slots (8 x 4160 bytes, or 16 for send and receive)
//! grant        0: tag   24: address (u64)   32: rkey   36: bytes   40: queue pair   44: 0 (u32 each)
//! eager slot   0: tag   24: 0 (u64)   32: payload
//! immediate    bits 31-30: kind   29-22: eager slots consumed, modulo 256   21-0: value
//! ```

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::limits::verbs::GRANTS;
use crate::limits::{EAGER_BYTES, to_usize};

pub(super) const EAGER_HEADER_BYTES: usize = 32;
const EAGER_STRIDE: usize = to_usize(EAGER_BYTES) + 64;
const FIRST_EAGER: usize = GRANTS as usize * size_of::<Grant>();

pub(super) fn box_bytes(eager_slots: u8) -> usize {
    eager_offset(eager_slots.into())
}

pub(super) fn grant_offset(count: u32) -> usize {
    (count % GRANTS) as usize * size_of::<Grant>()
}

pub(super) fn eager_offset(slot: usize) -> usize {
    FIRST_EAGER + slot * EAGER_STRIDE
}

/// Permission to write the next `bytes` of a message at an address, on one queue pair.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Grant {
    pub(super) tag: Tag,
    pub(super) addr: u64,
    pub(super) rkey: u32,
    pub(super) bytes: u32,
    pub(super) queue_pair: u32,
    pub(super) reserved: u32,
}

/// What a write announces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Notice {
    /// The next eager slot holds a payload of this many bytes.
    Eager(u32),
    /// This many more grants stand in the inbox.
    Grants(u32),
    /// The oldest open grant on this queue pair is filled.
    Filled,
    /// Nothing but the count of consumed slots.
    Credit,
}

impl Notice {
    pub(super) fn encode(self, consumed: u8) -> u32 {
        let (kind, value) = match self {
            Notice::Eager(bytes) => (0, bytes),
            Notice::Grants(count) => (1, count),
            Notice::Filled => (2, 0),
            Notice::Credit => (3, 0),
        };
        kind << 30 | u32::from(consumed) << 22 | value
    }

    pub(super) fn decode(imm: u32) -> (Notice, u8) {
        let value = imm & ((1 << 22) - 1);
        let notice = match imm >> 30 {
            0 => Notice::Eager(value),
            1 => Notice::Grants(value),
            2 => Notice::Filled,
            _ => Notice::Credit,
        };
        (notice, (imm >> 22).to_le_bytes()[0])
    }
}

/// What the two ends say to each other to make a connection. It travels in the `postcard` encoding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Handshake {
    /// The sender's end.
    Offer {
        /// The address of each of its queue pairs.
        queue_pairs: Vec<Vec<u8>>,
        /// The address of its inbox.
        addr: u64,
        /// The key to its inbox.
        rkey: u32,
    },
    /// The sender's queue pairs can receive. Without this the first packets would be dropped, and
    /// resent only after a timeout.
    Ready,
}

impl Handshake {
    /// The bytes for the peer.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector takes any handshake")
    }

    /// The inverse of [`Handshake::encode`], or `None` for other bytes.
    pub fn decode(bytes: &[u8]) -> Option<Handshake> {
        postcard::from_bytes(bytes).ok()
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
            (Notice::Filled, 0, 0x8000_0000),
            (Notice::Credit, 255, 0xffc0_0000),
        ];
        for (notice, consumed, imm) in cases {
            assert_eq!(notice.encode(consumed), imm);
            assert_eq!(Notice::decode(imm), (notice, consumed));
        }
        assert_eq!((size_of::<Grant>(), box_bytes(8)), (48, 32 * 48 + 8 * 4160));
    }
}
