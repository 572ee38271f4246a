//! Large reproducible reductions over all rails at once, where each node is a subtree of the fixed tree.
//!
//! **Steps.** Those of `multi_rail`, but a node sends its sum of a block straight to the node that owns
//! the block, and not round the ring.
//!
//! **Cost.** The bytes of `multi_rail`. A rank talks to its counterparts on all other nodes.
//!
//! **Order.** The fixed tree, by a [`Walk`] inside each node and another along each lane.

use std::cell::Cell;

use super::fixed_tree::REDUCTIONS;
use super::multi_rail::{MultiRail, Ring};
use super::prelude::*;
use super::walk::Walk;

/// How much slower than the ring it is, as its transfers share the links between switches.
const CONTENDED: f64 = 1.1;

pub(super) struct MultiRailFixed;

impl Method for MultiRailFixed {
    fn collectives(&self) -> &'static [Collective] {
        REDUCTIONS
    }

    fn serves(&self, case: &Case) -> bool {
        MultiRail.serves(case) && case.topology.nodes_are_subtrees()
    }

    fn is_reproducible(&self, _: &Case) -> bool {
        true
    }

    fn keeps_to_lanes(&self) -> bool {
        true
    }

    fn piece_elems(&self, topology: &Topology, scratch_elems: u64) -> u64 {
        let slots = first_lane_slot(topology) + Walk::slots(topology.nodes());
        MultiRail.piece_elems(topology, scratch_elems).min(fit(scratch_elems / slots))
    }

    fn passes(&self, plan: &Plan) -> u64 {
        MultiRail.passes(plan)
    }

    fn needs_barrier(&self, _: &Plan) -> bool {
        true
    }

    fn barrier(&self, plan: &Plan, p: &mut Program) {
        MultiRail.barrier(plan, p);
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let (ring, node, hops) = (Ring::new(plan, pass), plan.node(), Cell::new(0));
        let sum_of_node = |p: &mut Program, owner: u32| {
            let (phase, blocks) = (ring.phase(hops.replace(hops.get() + 1)), ring.blocks(owner));
            phase.reduce_in_order(&mut p.among(node), blocks.cut, blocks.start, phase.sum_slot());
            (blocks.cut.block(node.me).elems, phase.sum_slot())
        };
        let (lane, slot_elems) = (plan.lane(node.me), plan.piece_elems);
        let (elems, own) = sum_of_node(p, lane.me);
        let stack = SCRATCH.plus(first_lane_slot(plan.topology) * slot_elems);
        let walk = Walk { own, elems, outgoing: &sum_of_node, stack, slot_elems };
        walk.sum(&mut p.among(lane), ring.total());
        ring.spread(p);
    }

    fn cost(&self, case: &Case) -> f64 {
        CONTENDED * MultiRail.cost(case)
    }
}

/// How many slots of scratch the work inside a node takes.
fn first_lane_slot(topology: &Topology) -> u64 {
    Slots::COUNT + if topology.fuses() { 0 } else { Walk::slots(topology.largest_node()) }
}
