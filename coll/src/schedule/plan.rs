//! What an algorithm is told about the call that it writes steps for.

use super::cut::{Cut, Pass, Shards, Span, part};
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
    /// The result of the algorithm's `Method::piece_elems`.
    pub(super) piece_elems: u64,
    /// How the call is cut into messages, if it runs through an aggregation tree.
    pub(super) framing: Option<Framing>,
}

impl<'a> Plan<'a> {
    pub(super) fn size(&self) -> u32 {
        self.topology.size()
    }

    pub(super) fn shards(&self) -> Shards<'a> {
        match self.layout {
            Layout::Uneven(offsets) => Shards::Uneven(offsets),
            _ => Shards::Even(self.shape.elems),
        }
    }

    /// The number of passes if each covers one contiguous window of up to `pieces` pieces.
    pub(super) fn window_passes(&self, pieces: u32) -> u64 {
        self.elems.div_ceil(self.piece_elems.saturating_mul(pieces.into()))
    }

    /// The window of the vector that such a pass covers.
    pub(super) fn window(&self, pass: Pass) -> Span {
        part(self.elems, pass.count, pass.index)
    }

    /// How many passes there are if each takes a piece of every shard.
    pub(super) fn shard_passes(&self) -> u64 {
        self.shards().lengths().max().unwrap_or(0).div_ceil(self.piece_elems)
    }

    /// The piece of each rank's shard that such a pass covers, in rank order.
    pub(super) fn pieces(&self, pass: Pass) -> Cut<'a> {
        Cut::pieces(self.shards(), self.size(), pass, None)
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

    /// Divides the scratch into slots of one piece each. The rotation of the slots carries on from
    /// the earlier passes, each of which took `turns_per_pass` turns.
    pub(super) fn slots(&self, pass: Pass, turns_per_pass: u32) -> Slots {
        let used = pass.index.wrapping_mul(turns_per_pass.into());
        Slots { first: SCRATCH, elems: self.piece_elems, used }
    }

    /// Every rank, node by node, so that a ring enters each node once.
    pub(super) fn by_node(&self) -> Group<'a> {
        Group::listed(self.topology.order(), self.topology.position(self.rank))
    }

    /// The ranks that share this rank's node.
    pub(super) fn node(&self) -> Group<'a> {
        let (node, me) = self.topology.locate(self.rank);
        Group::listed(self.topology.ranks_of(node), me)
    }

    /// The `lane`-th rank of each node.
    pub(super) fn lane(&self, lane: u32) -> Group<'a> {
        Group::lane(self.topology, self.topology.locate(self.rank).0, lane)
    }
}
