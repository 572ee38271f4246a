//! An allreduce that reduces round the ring and gathers in one shot.
//!
//! **Steps.** The ring's reduce-scatter, and then a one-shot allgather.
//!
//! **Cost.** For p members and n bytes, p hops. A member touches only about 2n bytes: the ring
//! reads each partial result once, whereas the fixed tree first copies half of them to scratch, and
//! the allgather forwards nothing. Every pair of members is connected.
//!
//! **Order.** The ring's.

use super::one_shot::{self, OneShot};
use super::prelude::*;
use super::ring;

pub(super) struct RingDirect;

impl Method for RingDirect {
    fn collectives(&self) -> &'static [Collective] {
        &[AllReduce]
    }

    fn serves(&self, case: &Case) -> bool {
        OneShot.serves(case)
    }

    fn passes(&self, plan: &Plan) -> u64 {
        plan.window_passes(plan.size())
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let Span { start, elems } = plan.window(pass);
        let (cut, into) = (Cut::slices(elems, plan.size(), plan.size()), OUTPUT.plus(start));
        let own = into.plus(cut.block(plan.rank).start);
        ring::reduce_scatter(p, cut, INPUT.plus(start), own, plan.slots(pass, plan.size() - 2));
        one_shot::all_gather(p, cut, None, into);
    }

    fn cost(&self, case: &Case) -> f64 {
        let net = Net::flat(case);
        case.in_passes(net.size, |bytes| {
            ring::phase_cost(net, bytes, true) + one_shot::gather_cost(net, bytes)
        })
    }
}
