//! What all links have in common.
//!
//! A connection carries messages in order, each of a length that both ends know. The caller offers
//! a message a prefix at a time, as its bytes become ready, and the link cuts it into chunks.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use crate::error::violation;
use crate::limits::{CUT_BYTES, to_usize};
use crate::memory::Memory;
use crate::{Result, Tag};

/// One end of a message.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    /// The call that the message belongs to.
    pub tag: &'a Tag,
    /// Length of the whole message, which may be zero.
    pub bytes: u64,
    /// Its first byte in this rank's memory.
    pub start: *mut u8,
    /// What links know about that memory.
    pub memory: &'a Memory,
    /// The receiver computes on the bytes, so they must not be put at its `start`.
    pub consumed: bool,
}

impl Transfer<'_> {
    pub(crate) fn at(&self, offset: u64) -> *mut u8 {
        self.start.wrapping_add(to_usize(offset))
    }

    /// Whether the CPU may put received bytes at `start`.
    pub(crate) fn is_placed(&self) -> bool {
        !self.consumed && !self.memory.on_gpu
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

/// What a link took from a sender.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// How much of the message.
    pub bytes: u64,
    /// The source is in use until [`crate::Mesh::released`] reaches this position.
    pub position: u64,
}

/// The next chunk of a message.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Its length.
    pub bytes: u64,
    /// Where to read it, until it is released. `None` if it is in its final place already.
    pub data: Option<*const u8>,
}

/// Copies payload on a link's behalf, so that the caller can count or model the work.
pub trait Mover {
    /// With `streaming`, the stores bypass the cache and are fenced.
    ///
    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, streaming: bool);

    /// The same, to a slot that is in this core's cache. The link does not time this.
    ///
    /// # Safety
    ///
    /// As for [`Mover::copy`].
    #[inline]
    unsafe fn copy_to_warm(&mut self, to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.copy(to, from, bytes, false) }
    }
}

/// A link to a tree that something other than a [`crate::Mesh`] serves, such as a switch's library.
/// It copies all payload, and so never holds on to the caller's memory.
pub trait Switch: Send {
    /// As [`crate::Mesh::send`], giving the number of bytes taken.
    ///
    /// # Errors
    ///
    /// If the switch has failed.
    ///
    /// # Safety
    ///
    /// As for [`crate::Mesh::send`].
    unsafe fn send(
        &mut self,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        mover: &mut dyn Mover,
    ) -> Result<Option<u64>>;

    /// The whole of the next message, if it has come. It stays readable until `release`.
    ///
    /// # Errors
    ///
    /// If the switch has failed.
    fn peek(&mut self) -> Result<Option<*const u8>>;

    /// Finishes with that message.
    fn release(&mut self);

    /// Has the next news make [`Switch::fd`] readable.
    fn arm(&self);

    /// What to sleep on.
    fn fd(&self) -> BorrowedFd<'_>;
}

/// Tracks which part of an outgoing stream is still being read from its source. `T` says what ends
/// a loan.
pub(crate) struct Loans<T> {
    position: u64,
    open: VecDeque<(u64, T)>,
}

impl<T: Copy> Loans<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        let position = u64::MAX - (1 << 20);
        Loans { position, open: VecDeque::with_capacity(capacity) }
    }

    /// Appends `bytes` to the stream, which stay on loan if there is an `until`.
    #[inline]
    pub(crate) fn push(&mut self, bytes: u64, until: Option<T>) {
        if let Some(until) = until {
            self.open.push_back((self.position, until));
        }
        self.position = self.position.wrapping_add(bytes);
    }

    pub(crate) fn sent(&self, bytes: u64) -> Sent {
        Sent { bytes, position: self.position }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Ends loans from the oldest on, and gives the position before which there is none.
    #[inline]
    pub(crate) fn settle(&mut self, mut ended: impl FnMut(T) -> bool) -> u64 {
        while let Some(&(start, until)) = self.open.front() {
            if !ended(until) {
                return start;
            }
            self.open.pop_front();
        }
        self.position
    }
}

/// Whether a wrapping counter has reached `target`.
pub(crate) fn reached(count: u32, target: u32) -> bool {
    count.wrapping_sub(target).cast_signed() >= 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loan_holds_back_the_stream_across_the_wrap() {
        let mut loans = Loans::new(4);
        let origin = loans.settle(|_| true);
        loans.push(1 << 19, None);
        loans.push(1 << 20, Some(u32::MAX));
        loans.push(8, Some(1));
        let mut released = |count| loans.settle(|until| reached(count, until)).wrapping_sub(origin);
        assert_eq!(released(u32::MAX - 1), 1 << 19);
        assert_eq!(released(0), 3 << 19);
        assert_eq!(released(1), (3 << 19) + 8);
    }
}
