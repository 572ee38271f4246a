//! A hierarchical allreduce on several lanes.
//!
//! **Steps.** There is a lane for each rank of the smallest node, and each takes a slice of the
//! vector. A circulant reduce-scatter brings the node's sums to the lanes, each lane runs a circulant
//! allreduce between the nodes, and an allgather spreads the results inside each node.
//!
//! **Cost.** For m nodes of up to g ranks, 2 log2 g rounds in shared memory and 2 log2 m between
//! nodes. Each node sends what one rank of a flat algorithm would.
//!
//! **Order.** That of the circulant algorithm, inside each node and then between them.

use super::circulant;
use super::hierarchical::{self, Hierarchical, slice_elems};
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

    fn piece_elems(&self, topology: &Topology, scratch_elems: u64) -> u64 {
        slice_elems(scratch_elems, lanes(topology))
    }

    fn passes(&self, plan: &Plan) -> u64 {
        plan.window_passes(lanes(plan.topology))
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        hierarchical::all_reduce(p, plan, pass, lanes(plan.topology), |p, job, spare| {
            circulant::all_reduce(p, job.elems, job.source, job.into, spare);
        });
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
    topology.smallest_node().min(MAX_LANES)
}
