//! The sending end of a ring.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use super::delivery::Method;
use super::mailbox::{Destination, GPU_REGION, Mailbox, REGION, RING};
use super::ring::{Answer, BODY_BYTES, Content, Ring, Slot, prepare_slot};
use super::slots::{Slots, locate};
use crate::Result;
use crate::error::During;
use crate::limits::shm::{CELLS, MAPPED_REGIONS, WINDOW};
use crate::limits::{EAGER_BYTES, FIRST_COUNT, to_usize};
use crate::memory::Region;
use crate::transport::loans::Loans;
use crate::transport::message::{Copier, Sent, Target, Transfer};

pub(super) struct Outbound {
    ring: Ring,
    /// The connection's index, by which a copier tells one neighbour from another.
    index: usize,
    destination: Destination,
    /// The ring's file, until the peer has been posted it.
    file: Option<OwnedFd>,
    turn: u32,
    /// The ring's count of consumed cells, as last read. Reading it costs a cache miss.
    consumed: u32,
    /// Each ends when `consumed` reaches its number.
    loans: Loans,
    /// Regions that the peer has mapped, the most recently used last.
    mapped_regions: Vec<(u64, Weak<Region>)>,
    slots: Slots,
    /// A bit for each cell that names a slot, until the slot given for it has been collected.
    slotted: u32,
    /// A long message waits for one of its [`WINDOW`] slots.
    is_ahead: bool,
    /// The peer has been seen to consume a cell, so it has the ring mapped.
    is_mapped: bool,
    /// A question about GPU memory is in the ring, or its answer has not been read.
    is_asking: bool,
    /// The peer has answered that its GPU cannot read ours.
    peer_cannot_map_gpu: bool,
}

impl Outbound {
    pub(super) fn new(index: usize, destination: Destination) -> Result<Outbound> {
        let (ring, file) = Ring::create(FIRST_COUNT)?;
        Ok(Outbound {
            ring,
            index,
            destination,
            file: Some(file),
            turn: FIRST_COUNT,
            consumed: FIRST_COUNT,
            loans: Loans::new(CELLS as usize),
            mapped_regions: Vec::with_capacity(MAPPED_REGIONS),
            slots: Slots::new(),
            slotted: 0,
            is_ahead: false,
            is_mapped: false,
            is_asking: false,
            peer_cannot_map_gpu: false,
        })
    }

    #[inline]
    pub(super) fn ring(&self) -> &Ring {
        &self.ring
    }

    pub(super) fn peer_cannot_map_gpu(&self) -> bool {
        self.peer_cannot_map_gpu
    }

    /// Posts the ring to the peer unless it has it, and says whether it has it now.
    #[inline]
    pub(super) fn post_ring(&mut self, mailbox: &mut Mailbox) -> Result<bool> {
        if let Some(file) = &self.file {
            let addr = self.ring.start().addr() as u64;
            if !mailbox.post(self.destination, RING, [addr, 0], file.as_fd())? {
                return Ok(false);
            }
            self.file = None;
        }
        Ok(true)
    }

    /// Asks the peer whether to lend it a message in GPU memory, or looks for its answer.
    pub(super) fn ask(
        &mut self,
        transfer: &Transfer<'_>,
        mailbox: &mut Mailbox,
    ) -> Result<Option<bool>> {
        if self.is_asking {
            let answer = self.ring.answer();
            self.is_asking = answer.is_none();
            self.peer_cannot_map_gpu |= answer == Some(Answer::Cannot);
            return Ok(answer.map(|answer| answer == Answer::Yes));
        }
        let region = transfer.memory.region.as_ref().filter(|_| transfer.memory.is_shared());
        let Some((region, exporter)) = region.and_then(|it| Some((it, it.gpu()?))) else {
            return Ok(Some(false));
        };
        let destination = self.destination;
        let post = |forget| {
            let lease = exporter.lease().during("lend GPU memory")?;
            mailbox.post(destination, GPU_REGION, [region.id(), forget], lease.as_fd())
        };
        if self.has_room() && self.have_mapped(region, post)? {
            self.ring.ask(self.turn, transfer.tag, region.id());
            self.turn = self.turn.wrapping_add(1);
            self.is_asking = true;
        }
        Ok(None)
    }

    /// Sends what it can of the `ready` part of a message.
    ///
    /// # Safety
    ///
    /// As for [`Transport::send`](crate::transport::Transport::send).
    #[inline(always)]
    pub(super) unsafe fn send(
        &mut self,
        transfer: &Transfer<'_>,
        ready: Range<u64>,
        copier: &mut dyn Copier,
        peers_ring: Option<&Ring>,
        mailbox: &mut Mailbox,
    ) -> Result<Option<Sent>> {
        let bytes = transfer.bytes;
        if bytes > EAGER_BYTES || transfer.memory.on_gpu {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.send_chunks(transfer, ready, copier, peers_ring, mailbox) };
        } else if ready.end < bytes || !self.has_room() {
            return Ok(None);
        }
        // SAFETY: the caller vouches for the source, and the cell is free.
        let (content, was_fetched) =
            unsafe { self.copy(transfer.start, bytes, copier, peers_ring) };
        self.publish(transfer, bytes, content);
        // Data is flowing one way, so the next slot is in the peer's cache too. Fetch it ahead of time.
        if was_fetched && let Some(slot) = self.slots.next() {
            prepare_slot(locate(slot, &self.ring, peers_ring), bytes);
        }
        Ok(Some(self.loans.sent(bytes, bytes)))
    }

    /// Fills up to [`WINDOW`] cells, so that the caller also gets to attend to what is arriving.
    ///
    /// # Safety
    ///
    /// As for `send`.
    #[inline(never)]
    unsafe fn send_chunks(
        &mut self,
        transfer: &Transfer<'_>,
        ready: Range<u64>,
        copier: &mut dyn Copier,
        peers_ring: Option<&Ring>,
        mailbox: &mut Mailbox,
    ) -> Result<Option<Sent>> {
        let method = Method::choose(transfer, Region::has_file, self.ring.allows_cma());
        let destination = self.destination;
        let mut at = ready.start;
        for _ in 0..WINDOW {
            let next = method.next_chunk(transfer, at..ready.end);
            let Some(bytes) = next.filter(|_| self.has_room()) else { break };
            let source = transfer.at(at);
            let offset_in = |region: &Region| (source.addr() - region.start().addr()) as u64;
            let content = match method {
                Method::Gpu(region) => {
                    Content::Gpu { region: region.id(), offset: offset_in(region) }
                }
                Method::Mapped(region) => {
                    let file = region.file().expect("only a region with a file is mapped");
                    let post =
                        |forget| mailbox.post(destination, REGION, [region.id(), forget], file);
                    if !self.have_mapped(region, post)? {
                        break;
                    }
                    Content::Shared { region: region.id(), offset: offset_in(region) }
                }
                Method::CrossMemory => {
                    Content::CrossMemory { addr: source.expose_provenance() as u64 }
                }
                Method::Slots if !self.has_window() => break,
                // SAFETY: the caller vouches for the source, and the cell is free.
                Method::Slots => unsafe { self.copy(source, bytes, copier, peers_ring).0 },
            };
            self.publish(transfer, bytes, content);
            at += bytes;
        }
        let bytes = at - ready.start;
        let copied_bytes = if matches!(method, Method::Slots) { bytes } else { 0 };
        Ok((bytes > 0).then(|| self.loans.sent(bytes, copied_bytes)))
    }

    #[inline(always)]
    fn publish(&mut self, transfer: &Transfer<'_>, bytes: u64, content: Content) {
        self.ring.publish(self.turn, transfer.tag, bytes, content);
        self.turn = self.turn.wrapping_add(1);
        self.loans.push(bytes, content.is_loan().then_some(self.turn));
    }

    /// Copies a payload for the cell of this turn, which must be free. Also says whether that has
    /// fetched a slot from the peer's cache.
    ///
    /// # Safety
    ///
    /// As for [`Copier::copy`], with at most a slot's bytes.
    #[inline(always)]
    unsafe fn copy(
        &mut self,
        source: *const u8,
        bytes: u64,
        copier: &mut dyn Copier,
        peers_ring: Option<&Ring>,
    ) -> (Content, bool) {
        if bytes <= BODY_BYTES {
            // SAFETY: the caller vouches for the source, and the body has room.
            unsafe {
                copier.copy(self.ring.body(self.turn), source, to_usize(bytes), Target::Local)
            };
            return (Content::Inline, false);
        }
        let (slot, is_warm) = self.slots.take(bytes).expect("there is a slot for each free cell");
        self.slotted |= 1 << (self.turn % CELLS);
        let to = locate(slot, &self.ring, peers_ring);
        let target = if is_warm { Target::Local } else { Target::Neighbour(self.index) };
        // SAFETY: the caller vouches for the source, and this end owns the slot.
        let is_streamed = unsafe { copier.copy(to, source, to_usize(bytes), target) };
        (Content::Copied(slot), !is_warm && !is_streamed)
    }

    /// Keeps a slot that has been read, if the peer could use one of ours, and returns the one to give.
    #[inline]
    pub(super) fn trade(&mut self, read: Slot, bytes: u64) -> Slot {
        if self.is_mapped { self.slots.trade(read, bytes) } else { read }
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
    fn have_mapped(
        &mut self,
        region: &Arc<Region>,
        post: impl FnOnce(u64) -> Result<bool>,
    ) -> Result<bool> {
        let mapped = &mut self.mapped_regions;
        if let Some(at) = mapped.iter().rposition(|(id, _)| *id == region.id()) {
            mapped[at..].rotate_left(1);
            return Ok(true);
        }
        // One that has been dropped goes first, since the peer's mapping may be all that keeps its pages.
        let dropped = mapped.iter().position(|(_, region)| region.strong_count() == 0);
        let evicted = dropped.or((mapped.len() == MAPPED_REGIONS).then_some(0));
        if !post(evicted.map_or(0, |at| mapped[at].0))? {
            return Ok(false);
        }
        evicted.into_iter().for_each(|at| drop(mapped.remove(at)));
        mapped.push((region.id(), Arc::downgrade(region)));
        Ok(true)
    }

    #[inline]
    pub(super) fn released(&mut self) -> u64 {
        if !self.loans.is_empty() {
            self.read_receipts();
        }
        self.loans.settle(self.consumed)
    }

    /// Whether the sender can be waiting for the receiver to consume a cell.
    pub(super) fn may_wait(&self) -> bool {
        self.is_asking || self.is_ahead || !self.loans.is_empty() || self.is_full()
    }
}
