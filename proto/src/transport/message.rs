//! A message, its chunks, and who copies them.

use crate::error::violation;
use crate::limits::{CUT_BYTES, EAGER_BYTES, to_usize};
use crate::memory::Memory;
use crate::{Error, Result, Tag};

/// One end of a message.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    /// The call that the message belongs to.
    pub tag: &'a Tag,
    /// Length of the whole message, which may be zero.
    pub bytes: u64,
    /// Its first byte in this rank's memory.
    pub start: *mut u8,
    /// What the transports know about that memory.
    pub memory: &'a Memory,
    /// The receiver computes on the bytes, so they must not be put at its `start`.
    pub is_reduced: bool,
}

impl<'a> Transfer<'a> {
    /// An eager message, which is copied whatever its memory, and is never received in place.
    #[inline(always)]
    pub(super) fn eager(tag: &'a Tag, start: *mut u8, bytes: u64) -> Self {
        static PLAIN: Memory = Memory::PLAIN;
        assert!(bytes <= EAGER_BYTES);
        Transfer { tag, bytes, start, memory: &PLAIN, is_reduced: true }
    }

    pub(crate) fn at(&self, offset: u64) -> *mut u8 {
        self.start.wrapping_add(to_usize(offset))
    }

    /// Whether the CPU may put received bytes at `start`.
    pub(crate) fn is_placed(&self) -> bool {
        !self.is_reduced && !self.memory.on_gpu
    }
}

/// Checks the length of a chunk that the peer has chosen: it ends the message, or a whole element.
#[inline]
pub(crate) fn check_chunk(transfer: &Transfer<'_>, offset: u64, bytes: u64) -> Result<()> {
    let rest = transfer.bytes - offset;
    if bytes == rest || (0 < bytes && bytes < rest && bytes.is_multiple_of(CUT_BYTES)) {
        Ok(())
    } else {
        Err(violation("a chunk does not fit its message"))
    }
}

/// The longest chunk, of at most `most` bytes, that may be cut at `offset` from a message of which
/// the first `available` bytes are at hand.
#[inline]
pub(crate) fn cut(transfer: &Transfer<'_>, offset: u64, available: u64, most: u64) -> u64 {
    let bytes = most.min(available.saturating_sub(offset));
    if offset + bytes == transfer.bytes { bytes } else { bytes - bytes % CUT_BYTES }
}

/// What a transport took from a sender.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// How much of the message.
    pub bytes: u64,
    /// How much of that it copied to a slot.
    pub copied_bytes: u64,
    /// The source is in use until [`Channel::released`](super::Channel::released) reaches this.
    pub position: u64,
}

impl Sent {
    /// For a transport that copies all that it takes.
    pub fn copied(bytes: u64) -> Sent {
        Sent { bytes, copied_bytes: bytes, position: 0 }
    }
}

/// The next chunk of a message.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Its length.
    pub bytes: u64,
    /// Where to read it, until it is released. `None` if it is in its final place already.
    pub data: Option<*const u8>,
}

/// Whose cache is likely to hold the destination of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// This core's, or nobody's.
    Local,
    /// That of the neighbour on the connection with this index, which has read it last.
    Neighbour(usize),
}

/// Copies payload on a transport's behalf, and decides how to store it.
pub trait Copier {
    /// Returns `true` if it has used non-temporal stores, which it has then fenced.
    ///
    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, target: Target) -> bool;
}

/// Checks that a message or a grant belongs to the same call as ours.
#[inline]
pub(crate) fn check_tag(ours: &Tag, theirs: Tag) -> Result<()> {
    if ours.agrees_with(&theirs) { Ok(()) } else { Err(Error::Mismatch(theirs)) }
}
