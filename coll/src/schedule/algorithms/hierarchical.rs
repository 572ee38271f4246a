//! Schedules for several nodes with several ranks, in any numbers and any numbering.
//!
//! **Steps.** A *lane* is one rank of each node. The ranks of a node first bring their data to its
//! rank in the lane, the lane runs a flat algorithm between the nodes, and the results spread inside
//! each node again.
//!
//! **Cost.** For m nodes of up to g ranks, 2 log2 g rounds in shared memory and log2 m between
//! nodes. Each node sends what one rank of a flat algorithm would.
//!
//! **Order.** For allreduce and reduce, a binary tree inside each node and the fixed tree between nodes.
//! For reduce-scatter, the circulant algorithm's in both.

use super::fixed_tree::Reduction;
use super::prelude::*;
use super::{circulant, knomial, recursive_doubling};

/// A reduce-scatter takes one pass, and keeps up to this many copies of the vector in scratch.
const REDUCE_SCATTER_COPIES: u64 = 3;

pub(super) struct Hierarchical;

impl Method for Hierarchical {
    fn collectives(&self) -> &'static [Collective] {
        &[
            AllReduce,
            ReduceScatter,
            ReduceScatterV,
            AllGather,
            AllGatherV,
            Broadcast,
            Barrier,
            Reduce,
        ]
    }

    fn serves(&self, case: &Case) -> bool {
        let copies = REDUCE_SCATTER_COPIES << u32::from(case.wide);
        let is_scattered = matches!(case.collective, ReduceScatter | ReduceScatterV);
        let fits = !is_scattered || case.bytes <= case.scratch_bytes() / copies;
        case.topology.nodes() > 1 && case.topology.largest_node() > 1 && fits
    }

    fn is_reproducible(&self, case: &Case) -> bool {
        matches!(case.collective, AllReduce | Reduce) && case.topology.nodes_are_subtrees()
    }

    fn keeps_to_lanes(&self) -> bool {
        true
    }

    fn piece_elems(&self, _: &Topology, scratch_elems: u64) -> u64 {
        fit(scratch_elems / (1 + Slots::COUNT))
    }

    fn passes(&self, plan: &Plan) -> u64 {
        if matches!(plan.shape.collective, AllReduce | Reduce) { plan.window_passes(1) } else { 1 }
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        match plan.shape.collective {
            AllReduce | Reduce => reduce(&mut p.among(plan.node()), plan, plan.window(pass)),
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
            AllReduce | Reduce => case.in_passes(1, |bytes| {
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

/// One pass of an allreduce or a reduce. The program's group is the node.
fn reduce(p: &mut Program, plan: &Plan, Span { start, elems }: Span) {
    let (node, output) = (p.group, OUTPUT.plus(start));
    let sum = sum_on_leader(p, elems, INPUT.plus(start));
    let is_rooted = plan.shape.collective == Reduce;
    let slots = Slots { first: SCRATCH.plus(plan.piece_elems), elems: plan.piece_elems, used: 0 };
    let total = if is_rooted { slots.turn(plan.topology.nodes().ilog2()) } else { output };
    if node.me == 0 {
        p.copy(if sum == SCRATCH { 0 } else { elems }, sum, SCRATCH);
        let job = Reduction { elems, source: SCRATCH, into: total, aliased: false };
        recursive_doubling::all_reduce(&mut p.among(plan.lane(0)), job, slots);
    }
    match (plan.topology.local_index(plan.rank, plan.shape.root), node.me) {
        _ if !is_rooted => circulant::all_gather(p, Cut::slices(elems, 1, node.size), None, output),
        (Some(0), 0) => p.copy(elems, total, output),
        (Some(root), 0) => p.send(root, elems, total),
        (Some(root), me) if root == me => p.recv_operand(0, elems, true, None, output),
        _ => {}
    }
}

/// Adds neighbouring members, then neighbouring pairs and so on, at the start of scratch. Says where this
/// member's sum is, which on member zero is that of all.
fn sum_on_leader(p: &mut Program, elems: u64, mut held: Loc) -> Loc {
    let (me, size) = (p.group.me, p.group.size);
    for distance in (0..depth(size)).map(|round| 1 << round) {
        if me & distance != 0 {
            p.send_operand(me - distance, elems, held, true);
            break;
        } else if me + distance < size {
            let has_added = distance > 1 && me + distance + 1 < size;
            p.recv_operand(me + distance, elems, has_added, Some(held), SCRATCH);
            held = SCRATCH;
        }
    }
    held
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

/// Broadcasts along the root's own lane, and then within each node. A root that is on no lane starts
/// with its own node, and the first lane goes on from there.
fn broadcast(p: &mut Program, plan: &Plan) {
    let (root_node, root) = plan.topology.locate(plan.shape.root);
    let lane = if root < plan.topology.lanes() { root } else { 0 };
    let (node, across) = (plan.node(), plan.lane(lane));
    let is_node_first = across.me == root_node && root != lane;
    if is_node_first {
        knomial::broadcast(&mut p.among(node.rooted_at(root)), plan.elems, false, false);
    }
    if node.me == lane {
        knomial::broadcast(&mut p.among(across.rooted_at(root_node)), plan.elems, false, false);
    }
    if !is_node_first {
        knomial::broadcast(&mut p.among(node.rooted_at(lane)), plan.elems, false, false);
    }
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
