//! The fixed slots of an aggregation node, and the two ends of a link that fill and empty them.

use std::collections::VecDeque;

use ringspan_proto::limits::to_usize;
use ringspan_proto::limits::tree::PIECE_BYTES;
use ringspan_proto::memory::Memory;
use ringspan_proto::transport::{ChannelId, Copier, Target, Transfer, Transports};
use ringspan_proto::{Result, Tag};

use crate::schedule::Piece;

/// A piece in a slot.
pub(super) struct Entry {
    pub(super) piece: Piece,
    pub(super) bytes: u64,
    granted: u64,
    filled: u64,
    pub(super) is_whole: bool,
}

/// Slots that are used in turn. A *position* counts the pieces that have ever entered.
pub(super) struct Ring {
    start: *mut u8,
    slots: usize,
    entries: VecDeque<Entry>,
    /// The position of the oldest entry.
    first: u64,
}

/// What all transfers of a call share.
pub(super) struct Wire<'a> {
    pub(super) transports: &'a mut Transports,
    pub(super) tag: &'a Tag,
    /// The region in which all rings lie.
    pub(super) memory: &'a Memory,
    pub(super) copier: &'a mut dyn Copier,
    pub(super) moved: bool,
}

impl<'a> Wire<'a> {
    fn transfer(&self, start: *mut u8, bytes: u64) -> Transfer<'a> {
        Transfer { tag: self.tag, bytes, start, memory: self.memory, is_reduced: false }
    }
}

impl Ring {
    /// # Safety
    ///
    /// The memory of the slots must be the ring's alone, and outlive the transports's transfers.
    pub(super) unsafe fn new(start: *mut u8, slots: usize) -> Ring {
        Ring { start, slots, entries: VecDeque::with_capacity(slots), first: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.entries.len() < self.slots
    }

    fn slot(&self, position: u64) -> *mut u8 {
        self.start.wrapping_add(to_usize(position % self.slots as u64 * PIECE_BYTES))
    }

    fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    /// The slot that the next entry will have, if there is room for one.
    pub(super) fn vacancy(&self) -> Option<*mut u8> {
        self.has_room().then(|| self.slot(self.end()))
    }

    /// Adds a piece that is in the vacant slot already, or else is yet to be received.
    pub(super) fn push(&mut self, piece: Piece, bytes: u64, is_whole: bool) {
        assert!(self.has_room() && bytes <= PIECE_BYTES, "a piece must have a slot that it fits");
        let filled = if is_whole { bytes } else { 0 };
        self.entries.push_back(Entry { piece, bytes, granted: filled, filled, is_whole });
    }

    /// The oldest piece's bytes, once all have come.
    pub(super) fn front(&self) -> Option<*const u8> {
        self.entries.front().filter(|it| it.is_whole).map(|_| self.slot(self.first).cast_const())
    }

    pub(super) fn pop(&mut self) {
        self.first += u64::from(self.entries.pop_front().is_some());
    }

    /// Frees the whole pieces before a position, and says whether there were any.
    pub(super) fn free_before(&mut self, position: u64) -> bool {
        let first = self.first;
        while self.first < position && self.front().is_some() {
            self.pop();
        }
        self.first > first
    }

    /// Grants the slots of the pieces that are yet to come, and takes in what has come.
    pub(super) fn receive(&mut self, channel: &ChannelId, wire: &mut Wire<'_>) -> Result<()> {
        let (mut may_grant, mut is_next) = (true, true);
        for (position, at) in (self.first..).zip(0..self.entries.len()) {
            let slot = self.slot(position);
            let entry = &mut self.entries[at];
            let transfer = wire.transfer(slot, entry.bytes);
            if may_grant && channel.needs_grants(entry.bytes) && entry.granted < entry.bytes {
                // SAFETY: the slot is this entry's, and nothing reads it beyond `filled`.
                let more = unsafe {
                    wire.transports.channel(channel).grant(&transfer, entry.granted, entry.bytes)?
                };
                entry.granted += more;
                (may_grant, wire.moved) = (entry.granted == entry.bytes, wire.moved || more > 0);
            }
            while is_next && !entry.is_whole {
                // SAFETY: as above.
                let arrival = unsafe {
                    wire.transports.channel(channel).recv(&transfer, entry.filled, entry.bytes)?
                };
                let Some(arrival) = arrival else { break };
                if let Some(data) = arrival.data {
                    let to = slot.wrapping_add(to_usize(entry.filled));
                    // SAFETY: the link holds the chunk until the release, and it ends within the slot.
                    unsafe { wire.copier.copy(to, data, to_usize(arrival.bytes), Target::Local) };
                }
                wire.transports.channel(channel).release(&transfer)?;
                entry.filled += arrival.bytes;
                (entry.is_whole, wire.moved) = (entry.filled == entry.bytes, true);
            }
            is_next = entry.is_whole && is_next;
        }
        Ok(())
    }
}

/// Sends a ring's pieces over one link, as their bytes come in.
#[derive(Default)]
pub(super) struct Outlet {
    /// The position of the piece that is being sent, and how much of it has been.
    next: u64,
    offset: u64,
    /// Pieces that the link still reads, each with the position in its stream at which that ends.
    loans: VecDeque<(u64, u64)>,
}

impl Outlet {
    /// Sends what it can of the pieces that are `wanted`, and gives the position before which the
    /// ring's slots are of no more use to it.
    pub(super) fn send(
        &mut self,
        ring: &Ring,
        wanted: impl Fn(&Piece) -> bool,
        channel: &ChannelId,
        wire: &mut Wire<'_>,
    ) -> Result<u64> {
        while let Some(entry) = ring.entries.get(to_usize(self.next - ring.first)) {
            if wanted(&entry.piece) {
                if !entry.is_whole && entry.filled == self.offset {
                    break;
                }
                let transfer = wire.transfer(ring.slot(self.next), entry.bytes);
                // SAFETY: the slot is final up to `filled`, and is kept until the loan has ended.
                let sent = unsafe {
                    wire.transports.channel(channel).send(
                        &transfer,
                        self.offset,
                        entry.filled,
                        wire.copier,
                    )?
                };
                let Some(sent) = sent else { break };
                (self.offset, wire.moved) = (self.offset + sent.bytes, true);
                if self.offset < entry.bytes {
                    continue;
                }
                self.loans.push_back((self.next, sent.position));
            }
            (self.next, self.offset) = (self.next + 1, 0);
        }
        if !self.loans.is_empty() {
            let released = wire.transports.channel(channel).released()?;
            while self
                .loans
                .front()
                .is_some_and(|it| it.1.wrapping_sub(released).cast_signed() <= 0)
            {
                self.loans.pop_front();
            }
        }
        Ok(self.loans.front().map_or(self.next, |(position, _)| *position))
    }

    /// Passes over the ring's pieces without sending them, for a child that has left. Says whether
    /// none of them was `wanted`.
    pub(super) fn skip(&mut self, ring: &Ring, wanted: impl Fn(&Piece) -> bool) -> bool {
        let unsent = to_usize(std::mem::replace(&mut self.next, ring.end()) - ring.first);
        self.loans.clear();
        !ring.entries.iter().skip(unsent).any(|entry| wanted(&entry.piece))
    }
}
