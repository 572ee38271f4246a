//! Schedules for several nodes with several ranks, in any numbers and any numbering.
//!
//! **Steps.** A *lane* is one rank of each node. The ranks of a node first bring their data to its
//! ranks in the lanes, each lane runs a flat algorithm between the nodes, and the results spread
//! inside each node again. Sliced allreduce has a lane for each rank of the smallest node, and
//! gives each a slice of the vector. Everything else uses a single lane.
//!
//! **Cost.** For m nodes of up to g ranks, 2 log2 g rounds in shared memory and log2 m between
//! nodes (twice that when sliced). Each node sends what one rank of a flat algorithm would.
//!
//! **Order.** A binomial tree inside each node. Between nodes, the fixed tree for a single lane of
//! allreduce, and otherwise that of the circulant algorithm.

use super::cut::{Cut, Shards, Span, fit};
use super::doubling::{self, Reduction};
use super::group::{Branch, Group};
use super::program::{INPUT, OUTPUT, Program, SCRATCH, Slots};
use super::topology::Topology;
use super::{circulant, rooted};

/// More lanes would only make the slices shorter.
const MAX_LANES: u32 = 64;

/// A reduce-scatter takes one pass, and keeps up to this many copies of the vector in scratch.
pub(super) const REDUCE_SCATTER_COPIES: u64 = 3;

/// The number of lanes in a sliced allreduce.
pub(super) fn lanes(topology: &Topology) -> u32 {
    topology.smallest_node.min(MAX_LANES)
}

/// The longest slice of an allreduce. Scratch holds the node's sums for every lane, this lane's
/// total, and the slots for the exchange between nodes.
pub(super) fn slice_elems(scratch_elems: u64, lanes: u32) -> u64 {
    fit(scratch_elems / (u64::from(lanes) + 1 + Slots::COUNT))
}

/// One rank's place in the hierarchy.
#[derive(Clone, Copy)]
pub(super) struct Hierarchy<'a> {
    topology: &'a Topology,
    rank: u32,
    node: Group<'a>,
}

impl<'a> Hierarchy<'a> {
    pub(super) fn new(topology: &'a Topology, rank: u32) -> Self {
        Hierarchy { topology, rank, node: Group::node(topology, rank) }
    }

    fn lane(&self, lane: u32) -> Group<'a> {
        Group::lane(self.topology, self.rank, lane)
    }

    pub(super) fn all_reduce(self, p: &mut Program, window: Span, lanes: u32, slice_elems: u64) {
        let cut = Cut::slices(window.elems, lanes, self.node.size);
        let (input, output) = (INPUT.plus(window.start), OUTPUT.plus(window.start));
        let (total, sums) = (SCRATCH, SCRATCH.plus(slice_elems));
        let spare = sums.plus(u64::from(lanes) * slice_elems);

        circulant::reduce_scatter(&mut p.among(self.node), cut, input, total, sums);
        if self.node.me < lanes {
            let p = &mut p.among(self.lane(self.node.me));
            let Span { start, elems } = cut.block(self.node.me);
            let into = output.plus(start);
            if lanes == 1 {
                let job = Reduction { elems, source: total, into, aliased: false };
                doubling::recursive_doubling(
                    p,
                    job,
                    Slots { first: spare, elems: slice_elems, used: 0 },
                );
            } else {
                let cut = Cut::slices(elems, p.group.size, p.group.size);
                let own = into.plus(cut.block(p.group.me).start);
                circulant::reduce_scatter(p, cut, total, own, spare);
                circulant::all_gather(p, cut, None, into);
            }
        }
        circulant::all_gather(&mut p.among(self.node), cut, None, output);
    }

    pub(super) fn reduce_scatter(self, p: &mut Program, shards: Shards, elems: u64) {
        let (total, sums, mut result) = (SCRATCH, SCRATCH.plus(elems), SCRATCH.plus(2 * elems));
        let p = &mut p.among(self.node);
        circulant::reduce_scatter(p, Cut::slices(elems, 1, self.node.size), INPUT, total, sums);
        if self.node.me != 0 {
            return p.recv_operand(0, shards.of(self.rank).elems, true, None, OUTPUT);
        }
        let cut = Cut::nodes(shards, self.topology);
        circulant::reduce_scatter(&mut p.among(self.lane(0)), cut, total, result, sums);
        for member in 0..self.node.size {
            let elems = shards.of(self.node.rank(member)).elems;
            if member == 0 {
                p.copy(elems, result, OUTPUT);
            } else {
                p.send(member, elems, result);
            }
            result = result.plus(elems);
        }
    }

    pub(super) fn all_gather(self, p: &mut Program, shards: Shards, elems: u64) {
        let p = &mut p.among(self.node);
        let own = shards.of(self.rank);
        if self.node.me == 0 {
            p.copy(own.elems, INPUT, OUTPUT.plus(own.start));
            for member in 1..self.node.size {
                let shard = shards.of(self.node.rank(member));
                p.recv(member, shard.elems, OUTPUT.plus(shard.start));
            }
            let cut = Cut::nodes(shards, self.topology);
            circulant::all_gather(&mut p.among(self.lane(0)), cut, None, OUTPUT);
        } else {
            p.send(0, own.elems, INPUT);
        }
        circulant::all_gather(p, Cut::slices(elems, 1, self.node.size), None, OUTPUT);
    }

    /// Broadcasts along the root's own lane.
    pub(super) fn broadcast(self, p: &mut Program, root: u32, elems: u64) {
        let (root_node, lane) = self.topology.locate(root);
        let node = self.node.rooted_at(lane % self.node.size);
        if node.me == 0 {
            rooted::knomial(
                &mut p.among(self.lane(lane).rooted_at(root_node)),
                elems,
                false,
                false,
            );
        }
        rooted::knomial(&mut p.among(node), elems, false, false);
    }

    pub(super) fn barrier(self, p: &mut Program) {
        barrier_through_leader(&mut p.among(self.node), |p| {
            circulant::barrier(&mut p.among(self.lane(0)));
        });
    }
}

/// A barrier of a node's ranks, in the middle of which member zero meets the other nodes.
pub(super) fn barrier_through_leader(p: &mut Program, meet: impl FnOnce(&mut Program)) {
    let node = p.group;
    for Branch { parent, child, .. } in node.branches().rev() {
        if child == node.me { p.signal(parent, None) } else { p.wait(child, None) }
    }
    if node.me == 0 {
        meet(p);
    }
    for Branch { parent, child, .. } in node.branches() {
        if child == node.me { p.wait(parent, None) } else { p.signal(child, None) }
    }
}
