//! Calls among the GPUs of one node, in which one kernel reads all neighbours.
//!
//! **Steps.** Those of `multi_rail`, on a ring of one node: a kernel reduces a rank's block, and another
//! gathers the others' blocks. A short allreduce is one kernel that reduces the whole vector. An
//! all-to-all is one kernel for each pass.
//!
//! **Cost.** For p members and n bytes, n(p - 1)/p bytes in each phase. No partial result is ever
//! stored, so a mean costs what a sum does.
//!
//! **Order.** The fixed tree.

use super::multi_rail::MultiRail;
use super::neighbours::{self, Phase};
use super::prelude::*;

pub(super) struct Fused;

impl Method for Fused {
    fn collectives(&self) -> &'static [Collective] {
        &[
            AllReduce,
            ReduceScatter,
            ReduceScatterV,
            AllGather,
            AllGatherV,
            Broadcast,
            Reduce,
            AllToAll,
        ]
    }

    fn serves(&self, case: &Case) -> bool {
        case.topology.nodes() == 1 && case.topology.fuses()
    }

    fn is_reproducible(&self, _: &Case) -> bool {
        true
    }

    fn piece_elems(&self, topology: &Topology, scratch_elems: u64) -> u64 {
        MultiRail.piece_elems(topology, scratch_elems)
    }

    fn passes(&self, plan: &Plan) -> u64 {
        if is_one_shot(plan) { 1 } else { MultiRail.passes(plan) }
    }

    fn needs_barrier(&self, plan: &Plan) -> bool {
        match plan.shape.collective {
            AllReduce => !is_one_shot(plan) && plan.elems < plan.size().into(),
            collective => collective.is_rooted() || plan.shards().lengths().any(|elems| elems == 0),
        }
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        if is_one_shot(plan) {
            one_shot(plan, p);
        } else if plan.shape.collective == AllToAll {
            all_to_all(plan, pass, p);
        } else {
            MultiRail.steps(plan, pass, p);
        }
    }

    fn cost(&self, case: &Case) -> f64 {
        let net = Net::inside(case);
        let phase = net.fused(case.passes(net.size), case.whole() / net.ranks());
        match case.collective {
            AllReduce => net.fused(1.0, case.whole()).min(2.0 * phase),
            Broadcast | Reduce => 2.0 * phase + net.barrier(),
            _ => phase,
        }
    }
}

/// Whether it is an allreduce that is faster in one kernel than in two.
fn is_one_shot(plan: &Plan) -> bool {
    let bytes = plan.elems.saturating_mul(plan.shape.elem_bytes);
    let net = Net::inside(&Case::new(plan.topology, AllReduce, bytes));
    plan.shape.collective == AllReduce
        && plan.elems <= plan.piece_elems
        && net.fused(1.0, bytes as f64) <= 2.0 * net.fused(1.0, bytes as f64 / net.ranks())
}

fn one_shot(plan: &Plan, p: &mut Program) {
    // In place, the result would replace what the neighbours are still reading.
    let source = if plan.shape.is_staged || plan.shape.in_place { STAGE } else { INPUT };
    if source == STAGE {
        p.copy(plan.elems, INPUT, STAGE);
    }
    let group = p.group;
    p.fuse(true, |p| {
        (1..group.size).for_each(|distance| p.send(group.ahead(distance), plan.elems, source));
        neighbours::sum(p, plan.elems, INPUT, OUTPUT);
    });
}

fn all_to_all(plan: &Plan, pass: Pass, p: &mut Program) {
    let (cut, group) = (plan.pieces(pass), p.group);
    Phase { plan, turn: pass.index }.scatter(p, &|member| cut.block(member), false, |p| {
        let own = cut.block(group.me);
        p.copy(own.elems, INPUT.plus(own.start), OUTPUT.plus(own.start));
        for member in (1..group.size).map(|distance| group.behind(distance)) {
            p.recv(member, cut.block(member).elems, OUTPUT.plus(cut.block(member).start));
        }
    });
}
