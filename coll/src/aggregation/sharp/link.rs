//! Presents a SHARP session to the engine as a peer that takes a call's pieces and returns results.
//!
//! The opening piece and each pass are one operation, on one slot. Shards lie in a slot node by node,
//! each node padded to the size of the largest. SHARP compares nothing, so a call's first operation
//! carries its tag and the tag's complement, whose maxima agree only if all leaders' tags do.

use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use ringspan_proto::Signature;
use ringspan_proto::limits::to_usize;
use ringspan_proto::transport::{
    Abilities, Arrival, Copier, Outbox, PollSet, Sent, Target, Transfer, Transport,
};
use ringspan_proto::{Error, Lane, Peer, Result, Tag};

use super::session::Session;
use super::shared::{Fault, HEADER_BYTES, Operation, SLOTS, Work, slot_of};
use crate::call::RankInfo;
use crate::schedule::{Collective, Framing, Piece, Topology, TreeCall};

/// This transport's name.
pub(in crate::aggregation) const NAME: &str = "sharp";
/// Only a streaming tree gathers, and SHARP takes one only for a result that is longer than this. So
/// a short one is padded.
const STREAMING_BYTES: u64 = 16 << 10;

pub(super) struct Link {
    session: Session,
    topology: Arc<Topology>,
    own: RankInfo,
    framing: Framing,
    call: Option<TreeCall>,
    /// How many operations have been posted, and how many have had their results taken.
    posted: u64,
    taken: u64,
    /// The indices of the next pieces to go up and to come down, or `None` after the last.
    up: Option<u64>,
    down: Option<u64>,
}

impl Link {
    pub(super) fn new(
        session: Session,
        topology: Arc<Topology>,
        own: RankInfo,
        framing: Framing,
    ) -> Link {
        Link {
            session,
            topology,
            own,
            framing,
            call: None,
            posted: 0,
            taken: 0,
            up: None,
            down: None,
        }
    }

    fn piece(&self, index: Option<u64>) -> Option<Piece> {
        self.call.as_ref()?.stream.piece(0, index?)
    }

    fn is_local(&self, rank: u32) -> bool {
        self.topology.locate(rank).0 == self.topology.locate(self.own.rank).0
    }

    fn goes_up(&self, piece: &Piece) -> bool {
        piece.source.is_none_or(|rank| self.is_local(rank))
    }

    fn comes_down(&self, piece: &Piece) -> bool {
        piece.sink.is_none_or(|it| self.is_local(it))
            && piece.source.is_none_or(|it| !self.is_local(it))
    }

    /// The first piece from this index on that passes a test.
    fn find(&self, from: u64, test: fn(&Link, &Piece) -> bool) -> Option<u64> {
        let pieces = (from..).map_while(|index| Some((index, self.piece(Some(index))?)));
        pieces.filter(|(_, piece)| test(self, piece)).map(|(index, _)| index).next()
    }

    /// The number of a piece's operation within its call.
    fn operation(&self, index: Option<u64>) -> Option<u64> {
        let stream = &self.call.as_ref()?.stream;
        let index = index?.checked_sub(stream.has_opening_piece().into());
        Some(index.map_or(0, |index| 1 + index / u64::from(stream.pieces_per_pass())))
    }

    /// The piece that closes a call needs no operation, since all data has been copied by then.
    fn is_closing(&self, index: Option<u64>) -> bool {
        index != Some(0) && self.piece(index).is_some_and(|piece| piece.elems == 0)
    }

    /// How many elements each node has in a pass whose pieces have `elems`.
    fn node_elems(&self, call: &TreeCall, elems: u64) -> u64 {
        let elems = elems * u64::from(self.topology.largest_node);
        let least_gathered = STREAMING_BYTES / u64::from(self.topology.nodes()) + 1;
        match call.stream.shape.collective {
            Collective::AllGather => elems.max(least_gathered.next_multiple_of(64)),
            _ => elems,
        }
    }

    /// Where a piece lies in an area that holds every node's shards, or only this node's.
    fn offset(&self, piece: &Piece, of_every_node: bool) -> usize {
        let (Some(rank), Some(call)) = (piece.source.or(piece.sink), &self.call) else { return 0 };
        let (node, member) = self.topology.locate(rank);
        let first =
            if of_every_node { u64::from(node) * self.node_elems(call, piece.elems) } else { 0 };
        to_usize((first + u64::from(member) * piece.elems) * call.stream.shape.elem_bytes)
    }

    fn post(&mut self, call_starts: bool, elems: u64) {
        let Some(call @ TreeCall { tag, stream, reduction }) = &self.call else { return };
        let per_node = self.node_elems(call, elems);
        let work = match (stream.shape.collective, reduction.map(|it| (it.dtype(), it.op()))) {
            _ if elems == 0 => Work::Barrier,
            (Collective::AllReduce, Some((dtype, op))) => Work::AllReduce { dtype, op, elems },
            (_, Some((dtype, op))) => Work::ReduceScatter { dtype, op, elems_per_leader: per_node },
            (_, None) => Work::AllGather { bytes_per_leader: per_node },
        };
        if call_starts {
            let [a, b, c]: [u64; 3] = bytemuck::cast(tag.untyped());
            let [dtype, not_dtype] = match tag.signature.dtype {
                Signature::UNTYPED => [0, 0],
                dtype => [u64::from(dtype), !u64::from(dtype)],
            };
            let header: [u8; HEADER_BYTES] =
                bytemuck::cast([a, b, c, dtype, !a, !b, !c, not_dtype]);
            // SAFETY: the slot is ours until the post below, and has room for a header.
            unsafe {
                self.session
                    .slot(slot_of(self.posted))
                    .header_input
                    .cast::<[u8; HEADER_BYTES]>()
                    .write(header)
            };
        }
        self.session.post(Operation { header: call_starts, work });
        self.posted += 1;
    }

    fn completed(&self) -> Result<u64> {
        self.session.completed().map_err(|fault| match fault {
            Fault::Mismatch => Error::Mismatch(Tag::default()),
            Fault::Failed(reason) => Error::Link(reason),
        })
    }
}

/// It copies all payload, and so never holds on to the caller's memory.
impl Transport for Link {
    fn name(&self) -> &'static str {
        NAME
    }

    fn abilities(&self) -> Abilities {
        Abilities::default()
    }

    fn reaches(&self, peer: Peer) -> bool {
        peer == Peer::Tree(0)
    }

    fn open(&mut self, _: Peer, _: Lane, _: &mut Outbox) -> Result<usize> {
        Ok(0)
    }

    unsafe fn send(
        &mut self,
        _: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        copier: &mut dyn Copier,
    ) -> Result<Option<Sent>> {
        self.completed()?;
        if self.up.is_none() && self.down.is_none() {
            self.call = TreeCall::decode(*transfer.tag, self.own.size, self.framing);
            (self.up, self.down) = (Some(0), Some(0));
        }
        let (Some(index), Some(piece), Some(call)) = (self.up, self.piece(self.up), &self.call)
        else {
            unreachable!("the table offers SHARP only the calls that it serves");
        };
        assert_eq!(transfer.bytes, piece.elems * call.stream.shape.elem_bytes);
        if self.is_closing(self.up) {
            self.up = None;
            return Ok(Some(Sent::copied(0)));
        } else if self.posted - self.taken == SLOTS as u64 {
            return Ok(None);
        }
        let input = self.session.slot(slot_of(self.posted)).input;
        let (start, bytes) = (to_usize(offset), to_usize(ready - offset));
        let to = input.wrapping_add(self.offset(&piece, piece.sink.is_some()) + start);
        // SAFETY: the caller vouches for the source. The slot is ours until it is posted, and the
        // framing makes every node's pieces of a pass fit it.
        unsafe { copier.copy(to, transfer.start.wrapping_add(start), bytes, Target::Local) };
        if ready == transfer.bytes {
            self.up = self.find(index + 1, Link::goes_up);
            if self.operation(self.up) != self.operation(Some(index)) {
                self.post(index == 0, piece.elems);
            }
        }
        Ok(Some(Sent::copied(ready - offset)))
    }

    /// A piece comes whole.
    unsafe fn recv(
        &mut self,
        _: usize,
        transfer: &Transfer<'_>,
        _: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        let is_complete = self.completed()? > self.taken;
        let Some(piece) = self.piece(self.down) else { return Ok(None) };
        let output = self.session.slot(slot_of(self.taken)).output.cast_const();
        let has_come = if self.is_closing(self.down) { self.up.is_none() } else { is_complete };
        let data = Some(output.wrapping_add(self.offset(&piece, piece.source.is_some())));
        Ok((has_come && writable == transfer.bytes)
            .then_some(Arrival { bytes: transfer.bytes, data }))
    }

    fn release(&mut self, _: usize, _: &Transfer<'_>) -> Result<()> {
        let last = self.down;
        self.down = last.and_then(|index| self.find(index + 1, Link::comes_down));
        let ends_operation = self.operation(self.down) != self.operation(last);
        self.taken += u64::from(ends_operation && !self.is_closing(last));
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        self.session.arm();
        Ok(())
    }

    fn watch<'a>(&'a self, fds: &mut PollSet<'a>) -> Duration {
        fds.push(PollFd::new(self.session.fd(), PollFlags::POLLIN));
        Duration::MAX
    }
}
