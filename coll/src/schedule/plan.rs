//! What an algorithm is told about the call that it writes steps for.

use super::cut::{Cut, Shards, Span, part};
use super::group::Group;
use super::program::{INPUT, OUTPUT, SCRATCH, Slots};
use super::shape::{Layout, Shape};
use super::step::Loc;
use super::stream::Framing;
use super::topology::Topology;

/// One rank's call, as its algorithm sees it.
pub(super) struct Plan<'a> {
    pub(super) topology: &'a Topology,
    pub(super) layout: Layout<'a>,
    pub(super) shape: Shape,
    pub(super) rank: u32,
    /// The length of the whole vector.
    pub(super) elems: u64,
    pub(super) scratch_elems: u64,
    /// What the algorithm's own `piece_elems` gave.
    pub(super) piece_elems: u64,
    /// For a call through a tree, how that cuts it.
    pub(super) framing: Option<Framing>,
}

/// Which of a call's passes this is.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub(super) index: u64,
    pub(super) count: u64,
}

impl<'a> Plan<'a> {
    pub(super) fn size(&self) -> u32 {
        self.topology.size()
    }

    pub(super) fn shards(&self) -> Shards<'a> {
        Shards::new(&self.shape, self.layout)
    }

    /// How many passes take the vector from front to back, if each holds this many pieces.
    pub(super) fn window_passes(&self, pieces: u32) -> u64 {
        self.elems.div_ceil(self.piece_elems.saturating_mul(pieces.into()))
    }

    /// The part of the vector in such a pass.
    pub(super) fn window(&self, pass: Pass) -> Span {
        part(self.elems, pass.count, pass.index)
    }

    /// How many passes there are if each takes a piece of every shard.
    pub(super) fn shard_passes(&self) -> u64 {
        self.shards().extremes().1.div_ceil(self.piece_elems)
    }

    /// The blocks of such a pass.
    pub(super) fn pieces(&self, pass: Pass) -> Cut<'a> {
        Cut::pieces(self.shards(), self.size(), pass.index, pass.count)
    }

    /// Where a reduce-scatter leaves this rank's piece.
    pub(super) fn own_output(&self, pass: Pass) -> Loc {
        OUTPUT.plus(self.own_piece(pass))
    }

    /// Where an allgather finds this rank's piece, unless that is already in its place.
    pub(super) fn own_input(&self, pass: Pass) -> Option<Loc> {
        (!self.shape.in_place).then(|| INPUT.plus(self.own_piece(pass)))
    }

    fn own_piece(&self, pass: Pass) -> u64 {
        part(self.shards().of(self.rank).elems, pass.count, pass.index).start
    }

    /// Scratch in slots of a piece each.
    pub(super) fn slots(&self, pass: Pass, turns_per_pass: u32) -> Slots {
        let used = pass.index.wrapping_mul(turns_per_pass.into());
        Slots { first: SCRATCH, elems: self.piece_elems, used }
    }

    /// Every rank, node by node.
    pub(super) fn by_node(&self) -> Group<'a> {
        Group::by_node(self.topology, self.rank)
    }
}
