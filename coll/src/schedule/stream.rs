//! The messages that a call exchanges with aggregation trees.
//!
//! Ranks, aggregation nodes and the SHARP adaptor each derive them from the call's signature. A call is
//! cut into *passes*, which take the trees in turn. A pass covers one window of the vector, or of
//! every shard, and has one *piece* for each: a message that goes up from its source, is reduced on
//! the way if all are sources, and comes down to its sink.
//!
//! An empty piece opens the call on each tree. It tells a node what is to come, and by the time it
//! is back every rank's signature has been seen. A short allreduce does both with its data. Another
//! empty piece closes a call in which a rank could otherwise leave with its data still on the way.

use ringspan_proto::Signature;
use ringspan_proto::limits::{EAGER_BYTES, MAX_RANKS};

use super::cut::Span;
use super::shape::Collective::{self, *};
use super::shape::Shape;
use ringspan_element::{Dtype, Op, Reduction};

/// How a back end wants its calls cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Framing {
    pub(crate) trees: u32,
    /// The longest piece of a vector, and of a shard.
    pub(crate) piece_bytes: u64,
    pub(crate) shard_piece_bytes: u64,
    /// Nothing of a pass comes down until all of it has gone up.
    pub(crate) is_batched: bool,
    /// The most steps that this rank has under way. It changes no message.
    pub(crate) steps_at_once: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Piece {
    pub(crate) elems: u64,
    /// `None` for every rank.
    pub(crate) source: Option<u32>,
    /// `None` for every rank, except those on the source's node if there is one source.
    pub(crate) sink: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    pub(crate) shape: Shape,
    pub(super) framing: Framing,
    pub(super) piece_elems: u64,
    size: u32,
}

impl Stream {
    /// The collectives that a tree can serve.
    pub(crate) const COLLECTIVES: [Collective; 5] =
        [Barrier, AllReduce, Broadcast, AllGather, ReduceScatter];
    const EMPTY: Piece = Piece { elems: 0, source: None, sink: None };

    pub(crate) fn new(shape: Shape, size: u32, framing: Framing) -> Stream {
        let is_sharded = shape.collective.counts_a_shard();
        let bytes = if is_sharded { framing.shard_piece_bytes } else { framing.piece_bytes };
        Stream { shape, framing, piece_elems: (bytes / shape.scratch_elem_bytes()).max(1), size }
    }

    /// The stream of a peer's call, with its type and operator if it reduces. `None` unless the
    /// signature is that of a call that a tree can serve.
    pub(crate) fn decode(
        signature: &Signature,
        size: u32,
        framing: Framing,
    ) -> Option<(Stream, Option<(Dtype, Op)>)> {
        let is_named = |collective: &Collective| *collective as u8 == signature.collective;
        let collective = Stream::COLLECTIVES.into_iter().find(is_named)?;
        let dtype = Dtype::ALL.get(usize::from(signature.dtype)).copied();
        let unit_bytes = dtype.filter(|_| collective.reduces()).map_or(1, Dtype::bytes);
        // This keeps every length and count of pieces far from overflowing.
        let bytes = signature.len.checked_mul(unit_bytes)?;
        bytes.checked_mul(4 * u64::from(if collective.counts_a_shard() { size } else { 1 }))?;
        let root = Some(signature.root).filter(|root| *root < size && size <= MAX_RANKS)?;
        let mut shape =
            Shape { collective, elems: bytes, elem_bytes: 1, wide: false, root, in_place: false };
        let mut arithmetic = None;
        if collective.reduces() {
            let (dtype, op) =
                *arithmetic.insert((dtype?, *Op::ALL.get(usize::from(signature.op))?));
            let wide = Reduction::new(dtype, op, size, false)?.is_wide();
            shape = Shape { elems: signature.len, elem_bytes: unit_bytes, wide, ..shape };
        }
        Some((Stream::new(shape, size, framing), arithmetic))
    }

    pub(crate) fn passes(&self) -> u64 {
        self.shape.elems.div_ceil(self.piece_elems)
    }

    /// The call uses this many trees, from the first on.
    pub(super) fn trees(&self) -> u32 {
        u32::try_from(self.passes()).map_or(u32::MAX, |it| it.max(1)).min(self.framing.trees)
    }

    pub(crate) fn is_opened(&self) -> bool {
        let bytes = self.shape.elems.saturating_mul(self.shape.scratch_elem_bytes());
        self.shape.collective != AllReduce || !(1..=EAGER_BYTES).contains(&bytes)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.shape.collective != AllReduce && self.passes() > 0
    }

    pub(super) fn window(&self, pass: u64) -> Span {
        let start = pass * self.piece_elems;
        Span { start, elems: self.piece_elems.min(self.shape.elems - start) }
    }

    pub(crate) fn pieces_per_pass(&self) -> u32 {
        if self.shape.collective.counts_a_shard() { self.size } else { 1 }
    }

    /// The piece of a pass for one shard, or with 0 for the vector.
    pub(crate) fn piece_of(&self, pass: u64, shard: u32) -> Piece {
        let (source, sink) = match self.shape.collective {
            ReduceScatter => (None, Some(shard)),
            AllGather => (Some(shard), None),
            Broadcast => (Some(self.shape.root), None),
            _ => (None, None),
        };
        Piece { elems: self.window(pass).elems, source, sink }
    }

    /// The `index`-th piece on one tree, empty ones included, or `None` after the last.
    pub(crate) fn piece(&self, tree: u32, index: u64) -> Option<Piece> {
        let Some(index) = index.checked_sub(self.is_opened().into()) else {
            return Some(Stream::EMPTY);
        };
        let (trees, per_pass) = (u64::from(self.framing.trees), u64::from(self.pieces_per_pass()));
        let pieces = self.passes().saturating_sub(tree.into()).div_ceil(trees) * per_pass;
        if index < pieces {
            let shard = u32::try_from(index % per_pass).ok()?;
            return Some(self.piece_of(index / per_pass * trees + u64::from(tree), shard));
        }
        (index == pieces && self.is_closed()).then_some(Stream::EMPTY)
    }
}
