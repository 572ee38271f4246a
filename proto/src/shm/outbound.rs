//! The sending end of a ring.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::mailbox::{LEASE, RING, SHARE};
use super::ring::{Answer, BODY_BYTES, Content, Ring, Slot, prepare_slot};
use super::slots::{Slots, locate};
use super::stores::Stores;
use crate::error::During;
use crate::limits::shm::{
    CELLS, COPY_BYTES, LEND_BYTES, OPERAND_BYTES, PULL_BYTES, SHARES, SLOT_BYTES, WINDOW,
};
use crate::limits::{EAGER_BYTES, FIRST_COUNT, gpu, to_usize};
use crate::link::{Loans, cut, reached};
use crate::{Mover, Result, Sent, Transfer};

pub(super) struct Outbound {
    pub(super) ring: Ring,
    /// The ring's file, until the peer has been sent it.
    file: Option<OwnedFd>,
    turn: u32,
    /// The ring's count of consumed cells, as last read. Reading it costs a cache miss.
    consumed: u32,
    /// Each ends when `consumed` reaches its number.
    loans: Loans<u32>,
    /// Regions that the peer has mapped, the most recently used last.
    shares: VecDeque<u64>,
    slots: Slots,
    /// A bit for each cell that names a slot, until the slot given for it has been collected.
    slotted: u32,
    /// A long message waits for one of its [`WINDOW`] slots.
    is_ahead: bool,
    /// The peer has been seen to consume a cell, so it has the ring mapped.
    is_mapped: bool,
    /// The last slot that was filled had been read here.
    was_warm: bool,
    stores: Stores,
    /// A question about GPU memory is in the ring, or its answer has not been read.
    is_asking: bool,
    /// The peer has answered that its GPU cannot read ours.
    pub(super) is_unreachable: bool,
}

/// Sends the peer a letter, if there is room for one.
pub(super) trait Post: FnMut(u16, [u64; 2], BorrowedFd<'_>) -> Result<bool> {}

impl<F: FnMut(u16, [u64; 2], BorrowedFd<'_>) -> Result<bool>> Post for F {}

impl Outbound {
    pub(super) fn new() -> Result<Outbound> {
        let (ring, file) = Ring::create(FIRST_COUNT)?;
        Ok(Outbound {
            ring,
            file: Some(file),
            turn: FIRST_COUNT,
            consumed: FIRST_COUNT,
            loans: Loans::new(CELLS as usize),
            shares: VecDeque::with_capacity(SHARES),
            slots: Slots::new(),
            slotted: 0,
            is_ahead: false,
            is_mapped: false,
            was_warm: false,
            stores: Stores::default(),
            is_asking: false,
            is_unreachable: false,
        })
    }

    /// Whether the peer has been sent the ring.
    #[inline]
    pub(super) fn introduce(&mut self, post: &mut impl Post) -> Result<bool> {
        if let Some(file) = &self.file {
            let addr = self.ring.start().addr() as u64;
            if !post(RING, [addr, 0], file.as_fd())? {
                return Ok(false);
            }
            self.file = None;
        }
        Ok(true)
    }

    /// As [`crate::Mesh::takes_gpu`].
    pub(super) fn ask(
        &mut self,
        transfer: &Transfer<'_>,
        mut post: impl Post,
    ) -> Result<Option<bool>> {
        if self.is_asking {
            let answer = self.ring.answer();
            self.is_asking = answer.is_none();
            self.is_unreachable |= answer == Some(Answer::Cannot);
            return Ok(answer.map(|answer| answer == Answer::Yes));
        }
        let region = transfer.memory.region.as_deref().filter(|_| transfer.memory.is_shared());
        let Some((region, owner)) = region.and_then(|it| Some((it.id(), it.gpu()?))) else {
            return Ok(Some(false));
        };
        if self.introduce(&mut post)?
            && self.has_room()
            && self.share(region, |forget| {
                post(LEASE, [region, forget], owner.lease().during("lend GPU memory")?.as_fd())
            })?
        {
            self.ring.ask(self.turn, transfer.tag, region);
            (self.turn, self.is_asking) = (self.turn.wrapping_add(1), true);
        }
        Ok(None)
    }

    /// Fills as many cells as it can.
    ///
    /// # Safety
    ///
    /// As for [`crate::Mesh::send`].
    #[inline]
    pub(super) unsafe fn send(
        &mut self,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        mover: &mut impl Mover,
        theirs: Option<&Ring>,
        mut post: impl Post,
    ) -> Result<Option<Sent>> {
        if !self.introduce(&mut post)? {
            return Ok(None);
        }
        let longest_copy = match (transfer.memory.on_gpu, transfer.consumed) {
            (true, _) => EAGER_BYTES,
            (false, false) => COPY_BYTES,
            (false, true) => OPERAND_BYTES,
        };
        let region = transfer.memory.region.as_deref().filter(|_| transfer.bytes > longest_copy);
        let shared = region.and_then(|region| Some((region, region.file()?)));
        // Pinning ordinary pages makes a cross-process copy slower than two copies through slots,
        // so it is kept for registered memory. A receiver that computes on the bytes would only
        // pull them into a slot of its own.
        let pulled = region.is_some()
            && transfer.bytes >= PULL_BYTES
            && !transfer.consumed
            && self.ring.can_pull();
        let on_gpu = region.filter(|_| transfer.memory.on_gpu);
        let chunk = match on_gpu {
            Some(_) => gpu::LEND_BYTES,
            None if shared.is_some() || pulled => LEND_BYTES,
            None => SLOT_BYTES,
        };

        let (first, mut at) = (self.turn, offset);
        loop {
            // A lease may be short, but one under a slot's size is not worth a cell.
            let bytes = cut(transfer, at, ready, chunk);
            if bytes < SLOT_BYTES.min(transfer.bytes - at) || !self.has_room() {
                break;
            }
            let source = transfer.at(at);
            let content = if let Some(region) = on_gpu {
                let offset = (source.addr() - region.start().addr()) as u64;
                Content::Gpu { region: region.id(), offset }
            } else if let Some((region, file)) = shared {
                if !self.share(region.id(), |forget| post(SHARE, [region.id(), forget], file))? {
                    break;
                }
                let offset = (source.addr() - region.start().addr()) as u64;
                Content::Shared { region: region.id(), offset }
            } else if pulled {
                Content::Foreign { addr: source.expose_provenance() as u64 }
            } else if transfer.bytes <= EAGER_BYTES || self.has_window() {
                // SAFETY: the caller vouches for the source, and the cell is free.
                unsafe { self.copy(source, bytes, mover, theirs) }
            } else {
                break;
            };
            self.ring.publish(self.turn, transfer.tag, bytes, content);
            self.turn = self.turn.wrapping_add(1);
            self.loans.push(bytes, content.is_lease().then_some(self.turn));
            at += bytes;
            // Stop now and then, so that the caller also attends to what is arriving.
            if at == transfer.bytes || self.turn.wrapping_sub(first) == WINDOW {
                break;
            }
        }
        Ok((self.turn != first).then(|| self.loans.sent(at - offset)))
    }

    /// Fills one cell, if there is one.
    ///
    /// # Safety
    ///
    /// As for [`crate::Mesh::send_eager`].
    #[inline(always)]
    pub(super) unsafe fn send_eager(
        &mut self,
        transfer: &Transfer<'_>,
        mover: &mut impl Mover,
        theirs: Option<&Ring>,
    ) -> bool {
        if !self.has_room() {
            return false;
        }
        // SAFETY: the caller vouches for the source, and the cell is free.
        let content = unsafe { self.copy(transfer.start, transfer.bytes, mover, theirs) };
        self.ring.publish(self.turn, transfer.tag, transfer.bytes, content);
        self.turn = self.turn.wrapping_add(1);
        self.loans.push(transfer.bytes, None);
        // If slots do not come from the peer, the next one is in its cache.
        if transfer.bytes > BODY_BYTES
            && !self.was_warm
            && !self.stores.streams(to_usize(transfer.bytes))
        {
            self.prepare_slot(transfer.bytes, theirs);
        }
        true
    }

    /// Copies a payload for the cell of this turn, which must be free.
    ///
    /// # Safety
    ///
    /// As for [`Mover::copy`], with at most a slot's bytes.
    #[inline(always)]
    unsafe fn copy(
        &mut self,
        source: *const u8,
        bytes: u64,
        mover: &mut impl Mover,
        theirs: Option<&Ring>,
    ) -> Content {
        if bytes <= BODY_BYTES {
            // SAFETY: the caller vouches for the source, and the body has room.
            unsafe { mover.copy(self.ring.body(self.turn), source, to_usize(bytes), false) };
            return Content::Inline;
        }
        let (slot, is_warm) = self.slots.take(bytes).expect("there is a slot for each free cell");
        let to = locate(slot, &self.ring, theirs);
        (self.slotted, self.was_warm) = (self.slotted | 1 << (self.turn % CELLS), is_warm);
        // SAFETY: the caller vouches for the source, and this end owns the slot.
        unsafe {
            match is_warm {
                true => mover.copy_to_warm(to, source, to_usize(bytes)),
                false => self.stores.fill(to, source, to_usize(bytes), mover),
            }
        }
        Content::Copied(slot)
    }

    /// Keeps a slot that has been read, if the peer could use one of ours, and returns the one to give.
    #[inline]
    pub(super) fn trade(&mut self, read: Slot, bytes: u64) -> Slot {
        if self.is_mapped { self.slots.trade(read, bytes) } else { read }
    }

    #[inline]
    fn prepare_slot(&self, bytes: u64, theirs: Option<&Ring>) {
        if let Some(slot) = self.slots.next() {
            prepare_slot(locate(slot, &self.ring, theirs), bytes);
        }
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        if self.is_full() || self.slots.are_scarce() {
            self.read_receipts();
        }
        !self.is_full()
    }

    #[inline]
    fn has_window(&mut self) -> bool {
        if self.slotted.count_ones() >= WINDOW {
            self.read_receipts();
        }
        self.is_ahead = self.slotted.count_ones() >= WINDOW;
        !self.is_ahead
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.turn.wrapping_sub(self.consumed) == CELLS
    }

    fn read_receipts(&mut self) {
        let unread = self.turn.wrapping_sub(self.consumed);
        for _ in 0..self.ring.consumed().wrapping_sub(self.consumed).min(unread) {
            let cell = 1 << (self.consumed % CELLS);
            if self.slotted & cell != 0 {
                self.slots.regain(self.ring.given_slot(self.consumed));
            }
            self.slotted &= !cell;
            (self.consumed, self.is_mapped) = (self.consumed.wrapping_add(1), true);
        }
    }

    /// Sees to it that the peer has a region mapped. `post` is given the id of one to unmap.
    fn share(&mut self, id: u64, post: impl FnOnce(u64) -> Result<bool>) -> Result<bool> {
        if let Some(at) = self.shares.iter().rposition(|shared| *shared == id) {
            self.shares.remove(at);
        } else {
            let full = self.shares.len() == SHARES;
            if !post(if full { self.shares[0] } else { 0 })? {
                return Ok(false);
            }
            if full {
                self.shares.pop_front();
            }
        }
        self.shares.push_back(id);
        Ok(true)
    }

    #[inline]
    pub(super) fn released(&mut self) -> u64 {
        if !self.loans.is_empty() {
            self.read_receipts();
        }
        self.loans.settle(|until| reached(self.consumed, until))
    }

    /// Whether the sender can be waiting for the receiver to consume a cell.
    pub(super) fn may_wait(&self) -> bool {
        self.is_asking || self.is_ahead || !self.loans.is_empty() || self.is_full()
    }
}
