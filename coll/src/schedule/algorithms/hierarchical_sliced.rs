//! A hierarchical allreduce on several lanes.
//!
//! **Steps.** There is a lane for each rank of the smallest node, or for each isolated rail, and each
//! takes a slice of the vector. A circulant reduce-scatter brings the node's sums to the lanes, each lane runs a circulant
//! allreduce between the nodes, and an allgather spreads the results inside each node.
//!
//! **Cost.** For m nodes of up to g ranks, 2 log2 g rounds in shared memory and 2 log2 m between
//! nodes. Each node sends what one rank of a flat algorithm would.
//!
//! **Order.** That of the circulant algorithm, inside each node and then between them.

use super::circulant;
use super::hierarchical::Hierarchical;
use super::prelude::*;

/// More lanes would only make the slices shorter.
const MAX_LANES: u32 = 64;

pub(super) struct HierarchicalSliced;

impl Method for HierarchicalSliced {
    fn collectives(&self) -> &'static [Collective] {
        &[AllReduce]
    }

    fn serves(&self, case: &Case) -> bool {
        case.topology.nodes() > 1 && lanes(case.topology) > 1
    }

    fn keeps_to_lanes(&self) -> bool {
        true
    }

    /// Scratch holds this lane's total, the node's sums for every lane, and the sums between nodes.
    fn piece_elems(&self, topology: &Topology, scratch_elems: u64) -> u64 {
        fit(scratch_elems / (u64::from(lanes(topology)) + 1 + Slots::COUNT))
    }

    fn passes(&self, plan: &Plan) -> u64 {
        plan.window_passes(lanes(plan.topology))
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let (node, window, lanes) = (plan.node(), plan.window(pass), lanes(plan.topology));
        let cut = Cut::slices(window.elems, lanes, node.size);
        let (input, output) = (INPUT.plus(window.start), OUTPUT.plus(window.start));
        let (total, sums) = (SCRATCH, SCRATCH.plus(plan.piece_elems));
        let spare = sums.plus(u64::from(lanes) * plan.piece_elems);

        circulant::reduce_scatter(&mut p.among(node), cut, input, total, sums);
        if node.me < lanes {
            let (Span { start, elems }, lane) = (cut.block(node.me), plan.lane(node.me));
            circulant::all_reduce(&mut p.among(lane), elems, total, output.plus(start), spare);
        }
        circulant::all_gather(&mut p.among(node), cut, None, output);
    }

    fn barrier(&self, plan: &Plan, p: &mut Program) {
        Hierarchical.barrier(plan, p);
    }

    fn cost(&self, case: &Case) -> f64 {
        let lanes = lanes(case.topology);
        let (node, lane) = (Net::inside(case), Net::across(case, case.topology.nodes(), lanes));
        // A node with more ranks than there are lanes needs extra rounds, which move whole slices.
        let crowding = node.depth() / f64::from(depth(lanes).max(1));
        case.in_passes(lanes, |bytes| {
            let phase = |reduced| {
                circulant::phase_cost(node, bytes * crowding, reduced)
                    + circulant::phase_cost(lane, bytes / f64::from(lanes), reduced)
            };
            phase(true) + phase(false)
        })
    }
}

fn lanes(topology: &Topology) -> u32 {
    topology.lanes().min(MAX_LANES)
}
