//! Recursive doubling.
//!
//! **Steps.** The 2^k virtual ranks of the fixed tree exchange the whole vector at distances 1, 2,
//! 4 and so on.
//!
//! **Cost.** For n bytes, k rounds of n bytes, and two more if the number of ranks is not a power
//! of two.
//!
//! **Order.** The fixed tree.

use super::fixed_tree::{self, *};
use super::prelude::*;

/// The close model charges only for the bytes that this algorithm reduces in excess of the others,
/// and does so at this rate. The table does not know whether a CPU or a GPU will reduce, so the
/// rate lies between theirs.
const REDUCE_BYTES_PER_NS: f64 = 160.0;
/// The rate at which a core reduces what it has just taken from a socket, and stores the result.
const SOCKET_REDUCE_BYTES_PER_NS: f64 = 4.0;

pub(super) struct RecursiveDoubling;

impl Method for RecursiveDoubling {
    fn collectives(&self) -> &'static [Collective] {
        fixed_tree::REDUCTIONS
    }

    fn is_reproducible(&self) -> bool {
        true
    }

    fn passes(&self, plan: &Plan) -> u64 {
        plan.window_passes(1)
    }

    fn needs_barrier(&self, _: &Plan) -> bool {
        false
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let slots = plan.slots(pass, 1);
        let last = slots.turn(plan.size().ilog2());
        fixed_tree::reduce(plan, pass, p, last, |p, job| all_reduce(p, job, slots));
    }

    fn cost(&self, case: &Case) -> f64 {
        let net = Net::flat(case);
        case.in_passes(1, |bytes| all_reduce_cost(net, bytes))
            + copy_out_cost(case)
            + exposed_cost(case)
    }

    fn close_cost(&self, case: &Case, net: Network) -> Option<f64> {
        let (passes, rounds) = (net.passes(case, 1), f64::from(net.size.ilog2()));
        let bytes = passes.partial;
        let excess = (rounds - 1.0) * bytes / REDUCE_BYTES_PER_NS;
        let exchanges = rounds * net.round(bytes, 0.0);
        let pass = exchanges + excess + close_pairing_cost(net, bytes) + 2.0 * net.edge(bytes);
        Some(passes.count * pass + exposed_cost(case))
    }
}

pub(super) fn all_reduce(p: &mut Program, job: Reduction, slots: Slots) {
    fold_pairs(p, job, slots.turn(0), |p, own, mut sum| {
        let rounds = own.tree.virtual_ranks.ilog2();
        for round in 0..rounds {
            let (peer, partial) = own.partner(1 << round);
            let last = round + 1 == rounds;
            let slot = slots.turn(round + 1);
            p.send_operand(peer, job.elems, sum, true);
            if last && job.aliased && sum == job.source {
                // The result would replace what is still being sent.
                p.recv_operand(peer, job.elems, partial, Some(sum), slot);
                p.copy(job.elems, slot, job.into);
            } else {
                let result = if last { job.into } else { slot };
                p.recv_operand(peer, job.elems, partial, Some(sum), result);
                sum = result;
            }
        }
    });
}

pub(super) fn all_reduce_cost(net: Net, bytes: f64) -> f64 {
    let round = net.message(net.on_wire(bytes, true), true);
    f64::from(net.size.ilog2()) * round + pairing_cost(net, bytes)
}

/// The time of this algorithm's extra reductions, when the core that reduces also drives the link
/// between nodes and so cannot overlap the two. It reduces the whole vector in every round, whereas
/// the other algorithms reduce less than one whole vector in total.
fn exposed_cost(case: &Case) -> f64 {
    let topology = case.topology;
    if topology.nodes() == 1 || !topology.remote().is_driven_by_cpu {
        return 0.0;
    }
    let surplus = f64::from(topology.size().ilog2()) - 1.0 + 1.0 / f64::from(topology.size());
    surplus * case.whole() / SOCKET_REDUCE_BYTES_PER_NS
}
