//! An aggregator's rings of slots, and the links that fill and empty them.

use std::collections::VecDeque;

use ringspan_element::Form;
use ringspan_proto::limits::to_usize;
use ringspan_proto::limits::tree::PIECE_BYTES;
use ringspan_proto::memory::Memory;
use ringspan_proto::transport::{ChannelId, Target, Transfer, Transports};
use ringspan_proto::tree::Culprit;
use ringspan_proto::{Error, Tag};

use crate::engine::Backend;
use crate::schedule::{Piece, TreeCall};

/// Bounds the time that a sweep spends passing over the pieces of other children.
const PIECES_PER_SWEEP: u64 = 1024;

/// Why a job cannot go on, and who is to blame.
pub(crate) struct Fault {
    pub(crate) culprit: Culprit,
    pub(crate) error: Error,
}

/// What every stage of one sweep over a call works with.
pub(super) struct Sweep<'a> {
    pub(super) transports: &'a mut Transports,
    pub(super) backend: &'a mut dyn Backend,
    /// The region in which all rings lie.
    pub(super) memory: &'a Memory,
    pub(super) call: &'a TreeCall,
    /// Which of the job's trees this aggregator belongs to.
    pub(super) tree: u32,
    /// Set by any stage that makes progress.
    pub(super) moved: bool,
}

impl<'a> Sweep<'a> {
    /// This tree's pieces from index `first` on, but no more than one sweep should look at.
    pub(super) fn pieces(&self, first: u64) -> impl Iterator<Item = Piece> + use<'a> {
        let (stream, tree) = (&self.call.stream, self.tree);
        (first..first + PIECES_PER_SWEEP).map_while(move |index| stream.piece(tree, index))
    }

    /// Whether `index` lies beyond the last of this tree's pieces.
    pub(super) fn is_end(&self, index: u64) -> bool {
        self.pieces(index).next().is_none()
    }

    fn transfer(&self, start: *mut u8, bytes: u64) -> Transfer<'a> {
        Transfer { tag: &self.call.tag, bytes, start, memory: self.memory, is_reduced: false }
    }
}

/// A piece in a slot.
struct Entry {
    piece: Piece,
    bytes: u64,
    /// How many of its bytes have been granted, and how many have arrived.
    granted: u64,
    filled: u64,
    /// The piece has arrived. For an empty piece, `filled` cannot show that.
    is_whole: bool,
}

/// Slots that are used in turn. The *position* of a piece is the number of pieces that entered the
/// ring before it.
pub(super) struct Ring {
    start: *mut u8,
    slots: usize,
    entries: VecDeque<Entry>,
    /// The position of the oldest entry.
    first: u64,
}

impl Ring {
    /// # Safety
    ///
    /// Only this ring may use the memory of the slots, which must outlive every transfer on it.
    pub(super) unsafe fn new(start: *mut u8, slots: usize) -> Ring {
        Ring { start, slots, entries: VecDeque::with_capacity(slots), first: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn slot(&self, position: u64) -> *mut u8 {
        self.start.wrapping_add(to_usize(position % self.slots as u64 * PIECE_BYTES))
    }

    fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    /// The slot that the next entry will have, if there is room for one.
    pub(super) fn vacancy(&self) -> Option<*mut u8> {
        (self.entries.len() < self.slots).then(|| self.slot(self.end()))
    }

    /// Adds a piece. If `is_whole` its bytes are in the vacant slot already, and otherwise they are
    /// yet to be received.
    pub(super) fn push(&mut self, piece: Piece, bytes: u64, is_whole: bool) {
        assert!(self.vacancy().is_some() && bytes <= PIECE_BYTES, "a piece must fit a free slot");
        let filled = if is_whole { bytes } else { 0 };
        self.entries.push_back(Entry { piece, bytes, granted: filled, filled, is_whole });
    }

    /// The bytes of the oldest piece, once they have all arrived.
    pub(super) fn front(&self) -> Option<*const u8> {
        self.entries.front().filter(|it| it.is_whole).map(|_| self.slot(self.first).cast_const())
    }

    pub(super) fn pop(&mut self) {
        self.first += u64::from(self.entries.pop_front().is_some());
    }

    /// Frees the slots of the whole pieces before a position.
    pub(super) fn free_before(&mut self, position: u64, sweep: &mut Sweep<'_>) {
        while self.first < position && self.front().is_some() {
            self.pop();
            sweep.moved = true;
        }
    }

    /// Grants the slots of the pieces that are yet to come, and takes in what has arrived. Both
    /// happen in the order of the pieces.
    fn receive(&mut self, id: &ChannelId, sweep: &mut Sweep<'_>) -> Result<(), Error> {
        let (mut may_grant, mut may_receive) = (true, true);
        for (position, at) in (self.first..).zip(0..self.entries.len()) {
            let slot = self.slot(position);
            let entry = &mut self.entries[at];
            let transfer = sweep.transfer(slot, entry.bytes);
            if may_grant && id.needs_grants(entry.bytes) && entry.granted < entry.bytes {
                let channel = sweep.transports.channel(id);
                // SAFETY: the slot is this entry's, and nothing reads it beyond `filled`.
                let more = unsafe { channel.grant(&transfer, entry.granted, entry.bytes)? };
                entry.granted += more;
                may_grant = entry.granted == entry.bytes;
                sweep.moved |= more > 0;
            }
            while may_receive && !entry.is_whole {
                let channel = sweep.transports.channel(id);
                // SAFETY: as above.
                let arrival = unsafe { channel.recv(&transfer, entry.filled, entry.bytes)? };
                let Some(arrival) = arrival else { break };
                if let Some(data) = arrival.data {
                    let to = slot.wrapping_add(to_usize(entry.filled));
                    // SAFETY: the link keeps the chunk until `release`, and it ends within the slot.
                    unsafe { sweep.backend.copy(to, data, to_usize(arrival.bytes), Target::Local) };
                }
                sweep.transports.channel(id).release(&transfer)?;
                entry.filled += arrival.bytes;
                entry.is_whole = entry.filled == entry.bytes;
                sweep.moved = true;
            }
            may_receive &= entry.is_whole;
        }
        Ok(())
    }
}

/// A piece that has been sent, but whose slot the transport may still read.
struct InFlight {
    /// Its position in its ring.
    position: u64,
    /// The position in the channel's byte stream at which it ends.
    stream_end: u64,
}

/// How far a link has got in sending the pieces of a ring.
#[derive(Default)]
struct Sender {
    /// The position of the piece that is being sent, and how many of its bytes have been.
    next: u64,
    offset: u64,
    in_flight: VecDeque<InFlight>,
}

/// The link to a child or to the parent.
pub(super) struct Link {
    /// Who is at the other end, and so is blamed if the link fails.
    peer: Culprit,
    channel: ChannelId,
    /// Where its pieces arrive.
    inbox: Ring,
    /// The index of the first piece of the call that has neither been given a slot in the inbox nor
    /// been passed over.
    next: u64,
    sender: Sender,
}

impl Link {
    pub(super) fn new(peer: Culprit, channel: ChannelId, inbox: Ring) -> Link {
        Link { peer, channel, inbox, next: 0, sender: Sender::default() }
    }

    pub(super) fn inbox(&mut self) -> &mut Ring {
        &mut self.inbox
    }

    pub(super) fn blame(&self, error: Error) -> Fault {
        Fault { culprit: self.peer, error }
    }

    /// The tag of the next message, if one has arrived.
    pub(super) fn next_tag(&self, transports: &mut Transports) -> Result<Option<Tag>, Error> {
        transports.channel(&self.channel).next_tag()
    }

    pub(super) fn start_call(&mut self) {
        self.next = 0;
    }

    /// Whether all its pieces of the call have arrived and been used.
    pub(super) fn is_done(&self, sweep: &Sweep<'_>) -> bool {
        self.inbox.is_empty() && sweep.is_end(self.next)
    }

    /// Gives free slots to the next pieces that this link brings, and receives into them. `form_of`
    /// gives the form in which a piece arrives, or `None` if it does not come over this link.
    pub(super) fn receive(
        &mut self,
        form_of: impl Fn(&Piece) -> Option<Form>,
        sweep: &mut Sweep<'_>,
    ) -> Result<(), Fault> {
        for piece in sweep.pieces(self.next) {
            match form_of(&piece) {
                Some(_) if self.inbox.vacancy().is_none() => break,
                Some(form) => {
                    self.inbox.push(piece, sweep.call.stream.bytes(piece.elems, form), false)
                }
                None => {}
            }
            self.next += 1;
            sweep.moved = true;
        }
        self.inbox.receive(&self.channel, sweep).map_err(|error| self.blame(error))
    }

    /// Sends what it can of the pieces in `ring` that are `wanted`, as their bytes come in. Returns
    /// the position before which this link no longer needs the ring's slots.
    pub(super) fn send(
        &mut self,
        ring: &Ring,
        wanted: impl Fn(&Piece) -> bool,
        sweep: &mut Sweep<'_>,
    ) -> Result<u64, Fault> {
        let Link { peer, channel: id, sender, .. } = self;
        let blame = |error| Fault { culprit: *peer, error };
        while let Some(entry) = ring.entries.get(to_usize(sender.next - ring.first)) {
            if wanted(&entry.piece) {
                if !entry.is_whole && entry.filled == sender.offset {
                    break;
                }
                let transfer = sweep.transfer(ring.slot(sender.next), entry.bytes);
                let (channel, ready) = (sweep.transports.channel(id), entry.filled);
                // SAFETY: the slot is final up to `filled`, and is not freed while it is in flight.
                let sent = unsafe { channel.send(&transfer, sender.offset, ready, sweep.backend) };
                let Some(sent) = sent.map_err(blame)? else { break };
                sender.offset += sent.bytes;
                sweep.moved = true;
                if sender.offset < entry.bytes {
                    continue;
                }
                let (position, stream_end) = (sender.next, sent.position);
                sender.in_flight.push_back(InFlight { position, stream_end });
            }
            sender.next += 1;
            sender.offset = 0;
        }
        if !sender.in_flight.is_empty() {
            let released = sweep.transports.channel(id).released().map_err(blame)?;
            let is_released =
                |it: &InFlight| it.stream_end.wrapping_sub(released).cast_signed() <= 0;
            while sender.in_flight.front().is_some_and(is_released) {
                sender.in_flight.pop_front();
            }
        }
        Ok(sender.in_flight.front().map_or(sender.next, |oldest| oldest.position))
    }

    /// Passes over the pieces in `ring` without sending them, for a child that has left. Returns
    /// whether none of them was `wanted`.
    pub(super) fn skip(&mut self, ring: &Ring, wanted: impl Fn(&Piece) -> bool) -> bool {
        let first_unsent = std::mem::replace(&mut self.sender.next, ring.end()) - ring.first;
        self.sender.in_flight.clear();
        !ring.entries.iter().skip(to_usize(first_unsent)).any(|entry| wanted(&entry.piece))
    }
}
