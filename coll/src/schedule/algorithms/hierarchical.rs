//! Schedules for several nodes with several ranks, in any numbers and any numbering.
//!
//! **Steps.** A *lane* is one rank of each node. The ranks of a node first bring their data to its
//! rank in the lane, the lane runs a flat algorithm between the nodes, and the results spread inside
//! each node again.
//!
//! **Cost.** For m nodes of up to g ranks, 2 log2 g rounds in shared memory and log2 m between
//! nodes. Each node sends what one rank of a flat algorithm would.
//!
//! **Order.** A binomial tree inside each node. Between nodes, the fixed tree for allreduce, and the
//! circulant algorithm's for reduce-scatter.

use super::fixed_tree::Reduction;
use super::{circulant, knomial, recursive_doubling};
use crate::schedule::cost::{Case, Net};
use crate::schedule::cut::{Cut, Shards, Span, fit};
use crate::schedule::group::{Branch, Group};
use crate::schedule::method::Method;
use crate::schedule::plan::{Pass, Plan};
use crate::schedule::program::{INPUT, OUTPUT, Program, SCRATCH, Slots};
use crate::schedule::shape::Collective::{self, *};
use crate::schedule::step::{Loc, SCRATCH_BYTES};
use crate::schedule::topology::Topology;

/// A reduce-scatter takes one pass, and keeps up to this many copies of the vector in scratch.
const REDUCE_SCATTER_COPIES: u64 = 3;

pub(super) struct Hierarchical;

impl Method for Hierarchical {
    fn collectives(&self) -> &'static [Collective] {
        &[AllReduce, ReduceScatter, ReduceScatterV, AllGather, AllGatherV, Broadcast, Barrier]
    }

    fn serves(&self, case: &Case) -> bool {
        let copies = REDUCE_SCATTER_COPIES << u32::from(case.wide);
        let is_scattered = matches!(case.collective, ReduceScatter | ReduceScatterV);
        let fits = !is_scattered || case.bytes <= SCRATCH_BYTES / copies;
        case.topology.nodes() > 1 && case.topology.largest_node > 1 && fits
    }

    fn piece_elems(&self, _: &Topology, scratch_elems: u64) -> u64 {
        slice_elems(scratch_elems, 1)
    }

    fn passes(&self, plan: &Plan) -> u64 {
        if plan.shape.collective == AllReduce { plan.window_passes(1) } else { 1 }
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let (hierarchy, elems) = (Hierarchy::new(plan), plan.piece_elems);
        match plan.shape.collective {
            AllReduce => hierarchy.all_reduce(p, plan.window(pass), 1, elems, |p, job, first| {
                recursive_doubling::all_reduce(p, job, Slots { first, elems, used: 0 });
            }),
            AllGather | AllGatherV => hierarchy.all_gather(p, plan.shards(), plan.elems),
            Broadcast => hierarchy.broadcast(p, plan.shape.root, plan.elems),
            _ => hierarchy.reduce_scatter(p, plan.shards(), plan.elems),
        }
    }

    fn barrier(&self, plan: &Plan, p: &mut Program) {
        Hierarchy::new(plan).barrier(p);
    }

    fn cost(&self, case: &Case) -> f64 {
        let (topology, bytes) = (case.topology, case.whole());
        let (node, lane) = (Net::inside(case), Net::across(case, topology.nodes(), 1));
        let shards = node.direct(bytes / f64::from(topology.size()), false);
        // Shards that are neighbours on a node but not in the vector travel as separate messages.
        let apart = f64::from(topology.runs - 1) * lane.link.message_ns;
        let across = |reduced| circulant::phase_cost(lane, bytes, reduced);
        match case.collective {
            AllReduce => case.in_passes(1, |bytes| {
                let across = recursive_doubling::all_reduce_cost(lane, bytes);
                node.binomial(bytes, true) + across + node.binomial(bytes, false)
            }),
            ReduceScatter | ReduceScatterV => {
                node.binomial(bytes, true) + across(true) + apart / 2.0 + shards
            }
            AllGather | AllGatherV => shards + across(false) + apart + node.binomial(bytes, false),
            Broadcast => node.barrier() + lane.binomial(bytes, false) + node.binomial(bytes, false),
            _ => 2.0 * node.barrier() + lane.barrier(),
        }
    }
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
    pub(super) fn new(&Plan { topology, rank, .. }: &Plan<'a>) -> Self {
        Hierarchy { topology, rank, node: Group::node(topology, rank) }
    }

    fn lane(&self, lane: u32) -> Group<'a> {
        Group::lane(self.topology, self.rank, lane)
    }

    /// Reduces `window` to a slice of it on each of the node's first `lanes` ranks, runs `across` on
    /// each lane with scratch that it may use, and spreads the results.
    pub(super) fn all_reduce(
        self,
        p: &mut Program,
        window: Span,
        lanes: u32,
        slice_elems: u64,
        across: impl FnOnce(&mut Program, Reduction, Loc),
    ) {
        let cut = Cut::slices(window.elems, lanes, self.node.size);
        let (input, output) = (INPUT.plus(window.start), OUTPUT.plus(window.start));
        let (total, sums) = (SCRATCH, SCRATCH.plus(slice_elems));
        let spare = sums.plus(u64::from(lanes) * slice_elems);

        circulant::reduce_scatter(&mut p.among(self.node), cut, input, total, sums);
        if self.node.me < lanes {
            let Span { start, elems } = cut.block(self.node.me);
            let job = Reduction { elems, source: total, into: output.plus(start), aliased: false };
            across(&mut p.among(self.lane(self.node.me)), job, spare);
        }
        circulant::all_gather(&mut p.among(self.node), cut, None, output);
    }

    fn reduce_scatter(self, p: &mut Program, shards: Shards, elems: u64) {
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

    fn all_gather(self, p: &mut Program, shards: Shards, elems: u64) {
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
    fn broadcast(self, p: &mut Program, root: u32, elems: u64) {
        let (root_node, lane) = self.topology.locate(root);
        let node = self.node.rooted_at(lane % self.node.size);
        if node.me == 0 {
            knomial::broadcast(
                &mut p.among(self.lane(lane).rooted_at(root_node)),
                elems,
                false,
                false,
            );
        }
        knomial::broadcast(&mut p.among(node), elems, false, false);
    }

    pub(super) fn barrier(self, p: &mut Program) {
        barrier_through_leader(&mut p.among(self.node), |p| {
            p.among(self.lane(0)).barrier();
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
