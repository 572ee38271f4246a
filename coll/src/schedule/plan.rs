//! One rank's schedule for a call, in passes that fit in scratch.

use super::algorithms::Algorithm;
use super::cut::{Cut, Shards, Span, part};
use super::group::Group;
use super::program::{INPUT, OUTPUT, Program, SCRATCH, Slots};
use super::shape::{Collective, Layout, Shape};
use super::step::{Loc, Step};
use super::stream::Framing;
use super::topology::Topology;

/// One rank's steps for one call, produced a pass at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    algorithm: Algorithm,
    shape: Shape,
    rank: u32,
    scratch_elems: u64,
    piece_elems: u64,
    framing: Option<Framing>,
    passes: u64,
    needs_barrier: bool,
    /// The call has no data or no peer, and so needs no algorithm.
    is_trivial: bool,
}

impl Schedule {
    /// `algorithm` must be one that serves the call. Only a call through a tree has a `framing`.
    pub(super) fn new(
        algorithm: Algorithm,
        framing: Option<Framing>,
        topology: &Topology,
        scratch_bytes: u64,
        rank: u32,
        shape: Shape,
        layout: Layout<'_>,
    ) -> Schedule {
        let method = algorithm.method();
        let scratch_elems = scratch_bytes / shape.scratch_elem_bytes();
        let mut schedule = Schedule {
            algorithm,
            shape,
            rank,
            scratch_elems,
            piece_elems: method.piece_elems(topology, scratch_elems),
            framing,
            passes: 1,
            needs_barrier: false,
            is_trivial: false,
        };
        let plan = schedule.plan(topology, layout);
        if !method.is_self_contained(shape.collective) {
            schedule.is_trivial = plan.elems == 0 || plan.size() == 1;
            schedule.needs_barrier = schedule.is_trivial || method.needs_barrier(&plan);
        }
        if !schedule.is_trivial {
            schedule.passes = method.passes(&plan);
        }
        schedule
    }

    pub(crate) fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The most steps that should be under way, if the engine has room for them.
    pub(crate) fn steps_at_once(&self) -> usize {
        self.framing.map_or(usize::MAX, |framing| framing.steps_at_once)
    }

    /// At least one. A pass may have no steps on some ranks.
    pub(crate) fn passes(&self) -> u64 {
        self.passes
    }

    /// Appends the steps of pass `index`.
    pub(crate) fn pass(
        &self,
        topology: &Topology,
        layout: Layout<'_>,
        index: u64,
        steps: &mut Vec<Step>,
    ) {
        let (method, plan) = (self.algorithm.method(), self.plan(topology, layout));
        let p = &mut Program::new(Group::all(topology, self.rank), steps);
        if self.needs_barrier && index == 0 {
            method.barrier(&plan, p);
        }
        if !self.is_trivial {
            method.steps(&plan, Pass { index, count: self.passes }, p);
        } else if self.shape.collective != Collective::Broadcast {
            p.copy(plan.elems, INPUT, OUTPUT);
        }
    }

    fn plan<'a>(&self, topology: &'a Topology, layout: Layout<'a>) -> Plan<'a> {
        let Schedule { shape, rank, scratch_elems, piece_elems, framing, .. } = *self;
        let elems = shape.vector_elems(topology.size());
        Plan { topology, layout, shape, rank, elems, scratch_elems, piece_elems, framing }
    }
}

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
