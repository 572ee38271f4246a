//! The dissemination barrier.
//!
//! **Steps.** In each round of the circulant graph, a rank signals the one `skip` ahead and waits
//! for the one `skip` behind. Other algorithms run the same steps, as `Program::barrier`.
//!
//! **Cost.** ⌈log2 p⌉ latencies for p ranks.

use super::prelude::*;

pub(super) struct Dissemination;

impl Method for Dissemination {
    fn collectives(&self) -> &'static [Collective] {
        &[Barrier]
    }

    fn is_self_contained(&self, _: Collective) -> bool {
        true
    }

    fn steps(&self, _: &Plan, _: Pass, p: &mut Program) {
        p.barrier();
    }

    fn cost(&self, case: &Case) -> f64 {
        Net::flat(case).barrier()
    }
}
