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
use super::prelude::*;
use super::{circulant, knomial, recursive_doubling};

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
        let fits = !is_scattered || case.bytes <= case.scratch_bytes() / copies;
        case.topology.nodes() > 1 && case.topology.largest_node() > 1 && fits
    }

    fn piece_elems(&self, _: &Topology, scratch_elems: u64) -> u64 {
        slice_elems(scratch_elems, 1)
    }

    fn passes(&self, plan: &Plan) -> u64 {
        if plan.shape.collective == AllReduce { plan.window_passes(1) } else { 1 }
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        match plan.shape.collective {
            AllReduce => all_reduce(p, plan, pass, 1, |p, job, first| {
                let slots = Slots { first, elems: plan.piece_elems, used: 0 };
                recursive_doubling::all_reduce(p, job, slots);
            }),
            AllGather | AllGatherV => all_gather(&mut p.among(plan.node()), plan),
            Broadcast => broadcast(p, plan),
            _ => reduce_scatter(&mut p.among(plan.node()), plan),
        }
    }

    fn barrier(&self, plan: &Plan, p: &mut Program) {
        barrier_through_leader(&mut p.among(plan.node()), |p| p.among(plan.lane(0)).barrier());
    }

    fn cost(&self, case: &Case) -> f64 {
        let (topology, bytes) = (case.topology, case.whole());
        let (node, lane) = (Net::inside(case), Net::across(case, topology.nodes(), 1));
        let shards = node.direct(bytes / f64::from(topology.size()), false);
        // Shards that are neighbours on a node but not in the vector travel as separate messages.
        let apart = f64::from(topology.runs() - 1) * lane.link.message_ns;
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

/// One pass of an allreduce. The node first reduces the pass's window, leaving one slice on each of
/// its first `lanes` ranks. Each of those then runs `across` among the ranks of its lane, with the
/// start of the scratch that is still free. Last, the results are gathered on every rank of the node.
pub(super) fn all_reduce(
    p: &mut Program,
    plan: &Plan,
    pass: Pass,
    lanes: u32,
    across: impl FnOnce(&mut Program, Reduction, Loc),
) {
    let (node, window) = (plan.node(), plan.window(pass));
    let cut = Cut::slices(window.elems, lanes, node.size);
    let (input, output) = (INPUT.plus(window.start), OUTPUT.plus(window.start));
    let (total, sums) = (SCRATCH, SCRATCH.plus(plan.piece_elems));
    let spare = sums.plus(u64::from(lanes) * plan.piece_elems);

    circulant::reduce_scatter(&mut p.among(node), cut, input, total, sums);
    if node.me < lanes {
        let Span { start, elems } = cut.block(node.me);
        let job = Reduction { elems, source: total, into: output.plus(start), aliased: false };
        across(&mut p.among(plan.lane(node.me)), job, spare);
    }
    circulant::all_gather(&mut p.among(node), cut, None, output);
}

/// Reduces on the leader, scatters among the leaders, and sends each rank its shard. The program's
/// group is the node.
fn reduce_scatter(p: &mut Program, plan: &Plan) {
    let (node, shards, elems) = (p.group, plan.shards(), plan.elems);
    let (total, sums, mut result) = (SCRATCH, SCRATCH.plus(elems), SCRATCH.plus(2 * elems));
    circulant::reduce_scatter(p, Cut::slices(elems, 1, node.size), INPUT, total, sums);
    if node.me != 0 {
        return p.recv_operand(0, shards.of(plan.rank).elems, true, None, OUTPUT);
    }
    let cut = Cut::nodes(shards, plan.topology);
    circulant::reduce_scatter(&mut p.among(plan.lane(0)), cut, total, result, sums);
    for member in 0..node.size {
        let elems = shards.of(node.rank(member)).elems;
        if member == 0 {
            p.copy(elems, result, OUTPUT);
        } else {
            p.send(member, elems, result);
        }
        result = result.plus(elems);
    }
}

/// Gathers on the leader, then among the leaders, and broadcasts the vector within the node. The
/// program's group is the node.
fn all_gather(p: &mut Program, plan: &Plan) {
    let (node, shards) = (p.group, plan.shards());
    let own = shards.of(plan.rank);
    if node.me == 0 {
        p.copy(own.elems, INPUT, OUTPUT.plus(own.start));
        for member in 1..node.size {
            let shard = shards.of(node.rank(member));
            p.recv(member, shard.elems, OUTPUT.plus(shard.start));
        }
        let cut = Cut::nodes(shards, plan.topology);
        circulant::all_gather(&mut p.among(plan.lane(0)), cut, None, OUTPUT);
    } else {
        p.send(0, own.elems, INPUT);
    }
    circulant::all_gather(p, Cut::slices(plan.elems, 1, node.size), None, OUTPUT);
}

/// Broadcasts along the root's own lane, and then within each node.
fn broadcast(p: &mut Program, plan: &Plan) {
    let (root_node, lane) = plan.topology.locate(plan.shape.root);
    let node = plan.node().rooted_at(lane % plan.node().size);
    if node.me == 0 {
        let lane = plan.lane(lane).rooted_at(root_node);
        knomial::broadcast(&mut p.among(lane), plan.elems, false, false);
    }
    knomial::broadcast(&mut p.among(node), plan.elems, false, false);
}

/// A barrier of a node's ranks. Once they have all arrived, member zero runs `meet` to wait for the
/// other nodes, and then releases them.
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
