//! Two-shot allreduce.
//!
//! **Steps.** A one-shot reduce-scatter, and then a one-shot allgather.
//!
//! **Cost.** For p members and n bytes, two latencies, 2(p - 1) messages and 2n(p - 1)/p bytes.
//!
//! **Order.** The fixed tree.

use super::one_shot::{self, OneShot};
use super::prelude::*;

pub(super) struct TwoShot;

impl Method for TwoShot {
    fn collectives(&self) -> &'static [Collective] {
        &[AllReduce]
    }

    fn serves(&self, case: &Case) -> bool {
        OneShot.serves(case)
    }

    fn is_reproducible(&self, _: &Case) -> bool {
        true
    }

    fn piece_elems(&self, topology: &Topology, scratch_elems: u64) -> u64 {
        OneShot.piece_elems(topology, scratch_elems)
    }

    fn passes(&self, plan: &Plan) -> u64 {
        plan.window_passes(plan.size())
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let Span { start, elems } = plan.window(pass);
        let (source, into) = (INPUT.plus(start), OUTPUT.plus(start));
        let cut = Cut::slices(elems, plan.size(), plan.size());
        let own = into.plus(cut.block(plan.rank).start);
        one_shot::reduce(p, plan, &|member| cut.block(member), source, own, false);
        one_shot::all_gather(p, cut, None, into);
    }

    fn cost(&self, case: &Case) -> f64 {
        let net = Net::flat(case);
        case.in_passes(net.size, |bytes| {
            net.direct(bytes / net.ranks(), true) + one_shot::gather_cost(net, bytes)
        })
    }
}
