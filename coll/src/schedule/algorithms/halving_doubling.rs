//! Halving and then doubling.
//!
//! **Steps.** The 2^k seats of the fixed tree exchange at distances 1, 2, 4 and so on. Each gives
//! away half of what it has left in each round, and then retraces the rounds to gather the results.
//!
//! **Cost.** For n bytes, 2k rounds and under 2n bytes in all, and two more rounds of n bytes if
//! some seats hold pairs.
//!
//! **Order.** The fixed tree.

use super::fixed_tree::{
    self, RankInfo, Reduction, close_pairing_cost, keeping_cost, pairing_cost, seated,
};
use crate::schedule::cost::{Case, Net};
use crate::schedule::cut::fit;
use crate::schedule::method::Method;
use crate::schedule::network::Network;
use crate::schedule::plan::{Pass, Plan};
use crate::schedule::program::{Program, SCRATCH};
use crate::schedule::shape::Collective;
use crate::schedule::step::Loc;
use crate::schedule::topology::Topology;

/// The share of a message, after its first chunk, that is lost where rounds meet at a port.
const LOSS: f64 = 0.45;

pub(super) struct HalvingDoubling;

impl Method for HalvingDoubling {
    fn collectives(&self) -> &'static [Collective] {
        fixed_tree::REDUCTIONS
    }

    fn is_reproducible(&self) -> bool {
        true
    }

    fn piece_elems(&self, _: &Topology, scratch_elems: u64) -> u64 {
        fit(scratch_elems)
    }

    fn passes(&self, plan: &Plan) -> u64 {
        plan.window_passes(1)
    }

    fn needs_barrier(&self, _: &Plan) -> bool {
        false
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        fixed_tree::reduce(plan, pass, p, SCRATCH, |p, job| {
            seated(p, job, SCRATCH, |p, seat, source| {
                halve(p, seat, 1, Reduction { source, ..job }, SCRATCH);
            });
        });
    }

    fn cost(&self, case: &Case) -> f64 {
        let net = Net::flat(case);
        let seats = Net { size: 1 << net.size.ilog2(), ..net };
        let pass = |bytes| {
            seats.log_phase(bytes, true) + seats.log_phase(bytes, false) + pairing_cost(net, bytes)
        };
        case.in_passes(1, pass) + keeping_cost(case)
    }

    fn close_cost(&self, case: &Case, net: Network) -> Option<f64> {
        let (passes, seats) = (net.passes(case, 1), Network { size: 1 << net.size.ilog2(), ..net });
        let first = if net.size.is_power_of_two() { passes.plain / 2.0 } else { passes.plain };
        let phases = seats.log_phase(passes.partial, LOSS) + seats.log_phase(passes.plain, LOSS);
        Some(
            passes.count * (phases + close_pairing_cost(net, passes.plain) + 2.0 * net.edge(first)),
        )
    }
}

/// The rounds from `distance` on. `sums` has room for the whole vector, and may be `job.into`.
fn halve(p: &mut Program, seat: RankInfo, distance: u32, job: Reduction, sums: Loc) {
    let (peer, partial) = seat.partner(distance);
    let (low, high) = ((0, job.elems / 2), (job.elems / 2, job.elems - job.elems / 2));
    let ((kept_at, kept), (given_at, given)) =
        if seat.index & distance == 0 { (low, high) } else { (high, low) };
    let (sums, into) = (sums.plus(kept_at), job.into.plus(kept_at));
    let last = distance == seat.seating.seats / 2;

    p.send_operand(peer, given, job.source.plus(given_at), true);
    let with = Some(job.source.plus(kept_at));
    p.recv_operand(peer, kept, partial, with, if last { into } else { sums });
    if !last {
        halve(p, seat, 2 * distance, Reduction { elems: kept, source: sums, into, ..job }, sums);
    }
    p.send(peer, kept, into);
    p.recv_operand(peer, given, into.in_scratch(), None, job.into.plus(given_at));
}
