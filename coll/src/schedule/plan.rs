//! Composes phases into the schedule of a call, and cuts it into passes that fit in scratch.

use super::aggregated::{self, Aggregated};
use super::algorithm::Algorithm::{self, *};
use super::cut::{Cut, Shards, Span, fit, part};
use super::doubling::{self, Reduction};
use super::group::Group;
use super::hierarchy::{self, Hierarchy};
use super::program::{INPUT, OUTPUT, Program, SCRATCH, Slots};
use super::rooted::{self, Relay};
use super::shape::Collective::*;
use super::shape::{Layout, Shape};
use super::step::{SCRATCH_BYTES, Step};
use super::stream::{Framing, Stream};
use super::topology::Topology;
use super::{circulant, cost, direct, pairwise, ring, tree};

/// The longest range that `algorithm` handles at once: a block where it cuts the vector among the
/// ranks, and otherwise a window of the vector.
pub(super) fn piece_elems(algorithm: Algorithm, topology: &Topology, scratch_elems: u64) -> u64 {
    let size = topology.size();
    // Shared memory has little latency to hide, and gains from a working set that stays in cache.
    let slot = scratch_elems / Slots::COUNT / if topology.nodes() == 1 { 2 } else { 1 };
    match algorithm {
        Circulant => fit(scratch_elems / u64::from(size.div_ceil(2))),
        HalvingDoubling => fit(scratch_elems),
        OneShot | TwoShot => fit(slot.min(scratch_elems / direct::slots(size))),
        Hierarchical => hierarchy::slice_elems(scratch_elems, 1),
        HierarchicalSliced => hierarchy::slice_elems(scratch_elems, hierarchy::lanes(topology)),
        _ => fit(slot),
    }
}

/// One rank's steps for one call, produced a pass at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    algorithm: Algorithm,
    shape: Shape,
    rank: u32,
    piece_elems: u64,
    passes: u64,
    /// The data alone would not carry every digest to every rank.
    needs_barrier: bool,
    /// For a call through a tree, how that cuts it.
    framing: Option<Framing>,
}

impl Schedule {
    /// `algorithm` must be one that serves the call.
    pub(super) fn new(
        algorithm: Algorithm,
        topology: &Topology,
        scratch_bytes: u64,
        rank: u32,
        shape: Shape,
        layout: Layout<'_>,
    ) -> Schedule {
        let size = topology.size();
        let ranks = u64::from(size);
        let scratch_elems = scratch_bytes / shape.scratch_elem_bytes();
        let piece_elems = piece_elems(algorithm, topology, scratch_elems);
        let elems = shape.vector_elems(size);
        let (shortest, longest) = Shards::new(&shape, layout).extremes();
        let windows = |pieces: u64| elems.div_ceil(piece_elems.saturating_mul(pieces));

        let passes = match (shape.collective, algorithm) {
            _ if size == 1 => 1,
            (AllToAllV, _) => 2 * pairwise::sweep_passes(size),
            _ if elems == 0 => 1,
            (AllToAll, _) => pairwise::sweep_passes(size),
            (AllReduce, Ring | Circulant | TwoShot) => windows(ranks),
            (AllReduce, HierarchicalSliced) => windows(hierarchy::lanes(topology).into()),
            (AllReduce, DoubleTree) => 2 * windows(2),
            (AllReduce | Reduce, _) | (_, RecursiveDoubling | HalvingDoubling) => windows(1),
            (Gather | Scatter, Knomial) => {
                let before_root = u64::from(shape.root) * shape.elems;
                before_root.div_ceil(piece_elems) + (elems - before_root).div_ceil(piece_elems)
            }
            (ReduceScatter | ReduceScatterV, Circulant) => {
                // One long shard among short ones is better judged by the total. Rounding makes
                // each piece longer by at most an element or a sixteenth.
                let by_total = if elems <= scratch_elems {
                    1
                } else if scratch_elems >= 4 * ranks {
                    elems.div_ceil(scratch_elems / 2)
                } else {
                    u64::MAX
                };
                longest.div_ceil(piece_elems).min(by_total)
            }
            (ReduceScatter | ReduceScatterV | AllGather | AllGatherV, Ring | OneShot) => {
                longest.div_ceil(piece_elems)
            }
            _ => 1,
        };
        let needs_barrier = match (shape.collective, algorithm) {
            (AllToAllV | SendRecv, _) => false,
            _ if elems == 0 => true,
            (_, RecursiveDoubling | HalvingDoubling) | (Broadcast, Knomial) => false,
            (Broadcast | Reduce | Gather | Scatter, _) => true,
            _ => shortest == 0,
        };
        Schedule { algorithm, shape, rank, piece_elems, passes, needs_barrier, framing: None }
    }

    pub(super) fn aggregated(size: u32, rank: u32, shape: Shape, framing: Framing) -> Schedule {
        let passes = aggregated::parts(&Stream::new(shape, size, framing));
        let (algorithm, framing) = (Aggregation, Some(framing));
        Schedule { algorithm, shape, rank, piece_elems: 0, passes, needs_barrier: false, framing }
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
        if let Some(framing) = self.framing {
            let stream = &Stream::new(self.shape, topology.size(), framing);
            let scratch_elems = SCRATCH_BYTES / self.shape.scratch_elem_bytes();
            return Aggregated { stream, topology, rank: self.rank, scratch_elems }
                .part(index, steps);
        }
        let p = &mut Program::new(Group::all(topology, self.rank), steps);
        let elems = self.shape.vector_elems(topology.size());
        let shards = Shards::new(&self.shape, layout);
        let pass = Pass { plan: self, topology, shards, elems, index };
        if self.needs_barrier && index == 0 {
            match self.algorithm {
                Hierarchical | HierarchicalSliced => pass.hierarchy().barrier(p),
                _ => circulant::barrier(p),
            }
        }
        match (self.shape.collective, layout) {
            (_, Layout::Peers { send, recv }) => pairwise::send_recv(p, send, recv),
            (_, Layout::Pairs { send, recv }) => {
                pairwise::all_to_all_v(p, Shards::Uneven(send), Shards::Uneven(recv), index);
            }
            (Barrier | AllToAllV | SendRecv, _) => {}
            _ if elems == 0 => {}
            (Broadcast, _) => pass.broadcast(p),
            _ if topology.size() == 1 => p.copy(elems, INPUT, OUTPUT),
            (AllReduce, _) => pass.all_reduce(p),
            (ReduceScatter | ReduceScatterV, _) => pass.reduce_scatter(p),
            (AllGather | AllGatherV, _) => pass.all_gather(p),
            (Reduce, _) => pass.reduce(p),
            (Gather | Scatter, _) => pass.gather_or_scatter(p),
            (AllToAll, _) => pairwise::all_to_all(p, shards, shards, false, index),
        }
    }
}

/// One pass of a call that has data.
struct Pass<'a> {
    plan: &'a Schedule,
    topology: &'a Topology,
    shards: Shards<'a>,
    /// The length of the whole vector.
    elems: u64,
    index: u64,
}

impl<'a> Pass<'a> {
    fn all_reduce(&self, p: &mut Program) {
        let Schedule { algorithm, piece_elems, passes, shape, .. } = *self.plan;
        let window = if algorithm == Circulant { self.full_window() } else { self.window() };
        let (source, into) = (INPUT.plus(window.start), OUTPUT.plus(window.start));
        let job = Reduction { elems: window.elems, source, into, aliased: shape.in_place };
        let cut = Cut::slices(window.elems, p.group.size, p.group.size);
        let own = |p: &Program| into.plus(cut.block(p.group.me).start);
        match algorithm {
            RecursiveDoubling => doubling::recursive_doubling(p, job, self.slots(1)),
            HalvingDoubling => doubling::halving_doubling(p, job, SCRATCH),
            Ring => {
                let p = &mut p.among(self.ring());
                ring::reduce_scatter(p, cut, source, own(p), self.slots(p.group.size - 2));
                ring::all_gather(p, cut, None, into);
            }
            Circulant => {
                circulant::reduce_scatter(p, cut, source, own(p), SCRATCH);
                circulant::all_gather(p, cut, None, into);
            }
            DoubleTree => {
                let p = &mut p.among(self.ring());
                match self.index.checked_sub(passes / 2) {
                    None => tree::up(p, part(self.elems, passes / 2, self.index), self.slots(1)),
                    Some(index) => tree::down(p, part(self.elems, passes / 2, index)),
                }
            }
            OneShot => direct::reduce(p, &|_| window, INPUT, into, shape.in_place, piece_elems),
            TwoShot => {
                direct::reduce(p, &|member| cut.block(member), source, own(p), false, piece_elems);
                direct::all_gather(p, cut, None, into);
            }
            Hierarchical => self.hierarchy().all_reduce(p, window, 1, piece_elems),
            HierarchicalSliced => {
                self.hierarchy().all_reduce(
                    p,
                    window,
                    hierarchy::lanes(self.topology),
                    piece_elems,
                );
            }
            _ => self.unserved(),
        }
    }

    fn reduce_scatter(&self, p: &mut Program) {
        let (cut, into) = (self.pieces(), OUTPUT.plus(self.own_piece()));
        match self.plan.algorithm {
            Ring => {
                let slots = self.slots(p.group.size - 2);
                let cut = cut.by_node(self.topology);
                ring::reduce_scatter(&mut p.among(self.ring()), cut, INPUT, into, slots);
            }
            Circulant => circulant::reduce_scatter(p, cut, INPUT, into, SCRATCH),
            OneShot => {
                direct::reduce(
                    p,
                    &|rank| cut.block(rank),
                    INPUT,
                    into,
                    false,
                    self.plan.piece_elems,
                );
            }
            Hierarchical => self.hierarchy().reduce_scatter(p, self.shards, self.elems),
            _ => self.reduce_everywhere(p, self.shards.of(self.plan.rank)),
        }
    }

    fn all_gather(&self, p: &mut Program) {
        let cut = self.pieces();
        let own = (!self.plan.shape.in_place).then(|| INPUT.plus(self.own_piece()));
        match self.plan.algorithm {
            Ring => {
                ring::all_gather(
                    &mut p.among(self.ring()),
                    cut.by_node(self.topology),
                    own,
                    OUTPUT,
                );
            }
            Circulant => circulant::all_gather(p, cut, own, OUTPUT),
            OneShot => direct::all_gather(p, cut, own, OUTPUT),
            Hierarchical => self.hierarchy().all_gather(p, self.shards, self.elems),
            _ => self.unserved(),
        }
    }

    fn broadcast(&self, p: &mut Program) {
        let (root, elems) = (self.plan.shape.root, self.elems);
        let rooted = p.group.rooted_at(root);
        match self.plan.algorithm {
            Knomial => {
                let bytes = elems.saturating_mul(self.plan.shape.elem_bytes);
                let radix_four = cost::prefers_radix_four(self.topology, bytes);
                rooted::knomial(&mut p.among(rooted), elems, radix_four, true);
            }
            ScatterAllGather => rooted::scatter_all_gather(&mut p.among(rooted), elems),
            Ring => ring::broadcast(&mut p.among(self.chain()), elems, OUTPUT),
            OneShot => direct::broadcast(p, root, elems),
            Hierarchical => self.hierarchy().broadcast(p, root, elems),
            _ => self.unserved(),
        }
    }

    fn reduce(&self, p: &mut Program) {
        if self.plan.algorithm == Ring {
            let Span { start, elems } = self.window();
            let (source, into, slot) =
                (INPUT.plus(start), OUTPUT.plus(start), self.slots(1).turn(0));
            ring::reduce(&mut p.among(self.chain()), elems, source, into, slot);
        } else {
            let is_root = self.plan.rank == self.plan.shape.root;
            self.reduce_everywhere(
                p,
                Span { start: 0, elems: if is_root { self.elems } else { 0 } },
            );
        }
    }

    /// Runs an allreduce into scratch, and writes only `kept` to the output. That keeps the fixed
    /// tree, and needs no barrier.
    fn reduce_everywhere(&self, p: &mut Program, kept: Span) {
        let window = self.window();
        let source = INPUT.plus(window.start);
        let mut job = Reduction { elems: window.elems, source, into: SCRATCH, aliased: false };
        match self.plan.algorithm {
            RecursiveDoubling => {
                let slots = self.slots(1);
                job.into = slots.turn(p.group.size.ilog2());
                doubling::recursive_doubling(p, job, slots);
            }
            HalvingDoubling => doubling::halving_doubling(p, job, SCRATCH),
            _ => self.unserved(),
        }
        let Span { start, elems } = window.overlap(kept);
        p.copy(elems, job.into.plus(start - window.start), OUTPUT.plus(start - kept.start));
    }

    fn gather_or_scatter(&self, p: &mut Program) {
        let Shape { collective, root, elems: shard_elems, .. } = self.plan.shape;
        let gathers = collective == Gather;
        match self.plan.algorithm {
            OneShot if gathers => direct::gather(p, root, shard_elems),
            OneShot => direct::scatter(p, root, shard_elems),
            Knomial => {
                // The tree numbers the shards from the root's. Those of lower ranks come last, in
                // passes of their own, so that no message wraps round the root's buffer.
                let lower = u64::from(root) * shard_elems;
                let upper = self.elems - lower;
                let upper_passes = upper.div_ceil(self.plan.piece_elems);
                let (window, in_buffer) = match self.index.checked_sub(upper_passes) {
                    None => {
                        let window = part(upper, upper_passes, self.index);
                        (window, lower + window.start)
                    }
                    Some(index) => {
                        let window = part(lower, self.plan.passes - upper_passes, index);
                        (Span { start: upper + window.start, ..window }, window.start)
                    }
                };
                let buffer = if gathers { OUTPUT } else { INPUT };
                let is_root = self.plan.rank == root;
                let store = if is_root { buffer.plus(in_buffer) } else { self.slots(1).turn(0) };
                let relay = Relay { shard_elems, window, store };
                let p = &mut p.among(p.group.rooted_at(root));
                if gathers { relay.gather(p) } else { relay.scatter(p) }
            }
            _ => self.unserved(),
        }
    }

    /// This pass's part of the vector, where passes take it from front to back.
    fn window(&self) -> Span {
        part(self.elems, self.plan.passes, self.index)
    }

    /// The same, where every pass but the last fills the scratch. Where that makes a block a power
    /// of two, a circulant round forwards whole chunks of the one before it.
    fn full_window(&self) -> Span {
        let elems = self.plan.piece_elems.saturating_mul(self.topology.size().into());
        let start = self.index * elems;
        Span { start, elems: elems.min(self.elems - start) }
    }

    /// This pass's blocks, where each pass takes a piece of every shard.
    fn pieces(&self) -> Cut<'a> {
        Cut::pieces(self.shards, self.topology.size(), self.index, self.plan.passes)
    }

    /// Where this rank's piece starts within its shard.
    fn own_piece(&self) -> u64 {
        part(self.shards.of(self.plan.rank).elems, self.plan.passes, self.index).start
    }

    fn slots(&self, turns_per_pass: u32) -> Slots {
        let used = self.index.wrapping_mul(turns_per_pass.into());
        Slots { first: SCRATCH, elems: self.plan.piece_elems, used }
    }

    fn ring(&self) -> Group<'a> {
        Group::by_node(self.topology, self.plan.rank)
    }

    fn chain(&self) -> Group<'a> {
        self.ring().rooted_at(self.topology.position(self.plan.shape.root))
    }

    fn hierarchy(&self) -> Hierarchy<'a> {
        Hierarchy::new(self.topology, self.plan.rank)
    }

    fn unserved(&self) -> ! {
        let Schedule { algorithm, shape, .. } = self.plan;
        unreachable!("the table never offers {algorithm} for {}", shape.collective.name())
    }
}
