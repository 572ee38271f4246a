//! An allreduce that reduces round the ring and gathers in one shot.
//!
//! **Steps.** The ring's reduce-scatter, and then a one-shot allgather.
//!
//! **Cost.** For p members and n bytes, p hops. The ring reads each partial result once, where the
//! fixed tree parks half of them, and the allgather forwards nothing, so a member touches about 2n
//! bytes. It connects every pair.
//!
//! **Order.** The ring's.

use super::one_shot::{self, OneShot};
use super::ring;
use crate::schedule::cost::{Case, Net};
use crate::schedule::cut::{Cut, Span};
use crate::schedule::method::Method;
use crate::schedule::plan::{Pass, Plan};
use crate::schedule::program::{INPUT, OUTPUT, Program};
use crate::schedule::shape::Collective;

pub(super) struct RingDirect;

impl Method for RingDirect {
    fn collectives(&self) -> &'static [Collective] {
        &[Collective::AllReduce]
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
