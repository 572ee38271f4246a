//! What an algorithm's file says about it.

use super::cost::Case;
use super::cut::fit;
use super::network::Network;
use super::plan::{Pass, Plan};
use super::program::{Program, Slots};
use super::shape::Collective;
use super::topology::Topology;

/// One algorithm: its conditions, its passes, its steps and its cost.
///
/// All ranks must get the same answer from every method but `steps`.
pub(super) trait Method {
    /// The calls that it is written for.
    fn collectives(&self) -> &'static [Collective];

    /// Whether it serves a call of one of those kinds.
    fn serves(&self, _case: &Case) -> bool {
        true
    }

    /// Whether it sums in the order of reproducible mode.
    fn is_reproducible(&self) -> bool {
        false
    }

    /// The longest range that it handles at once: a block where it cuts the vector among the ranks,
    /// and otherwise a window of the vector.
    fn piece_elems(&self, topology: &Topology, scratch_elems: u64) -> u64 {
        fit(slot_elems(topology, scratch_elems))
    }

    /// How many passes the call takes. At least one.
    fn passes(&self, _plan: &Plan) -> u64 {
        1
    }

    /// Appends this rank's steps for one pass.
    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program);

    /// Whether `passes` and `steps` also take a call without data and a group of one, and never
    /// need a barrier. Otherwise the first is just a barrier, and the second a copy.
    fn is_self_contained(&self, _collective: Collective) -> bool {
        false
    }

    /// Whether its data alone would not carry every signature to every rank, so that `barrier` must run
    /// beside the first pass.
    fn needs_barrier(&self, plan: &Plan) -> bool {
        plan.shape.collective.is_rooted() || plan.shards().extremes().0 == 0
    }

    /// Carries every rank's signature to every other.
    fn barrier(&self, _plan: &Plan, p: &mut Program) {
        p.barrier();
    }

    /// The time of a call in nanoseconds, by the model of `cost`.
    fn cost(&self, case: &Case) -> f64;

    /// The same by the closer model of `network`, where it has a formula for that.
    fn close_cost(&self, _case: &Case, _net: Network) -> Option<f64> {
        None
    }

    /// The time of a call, by the closest model that there is for it.
    fn estimate(&self, case: &Case) -> f64 {
        let close = Network::of(case).and_then(|net| self.close_cost(case, net));
        close.unwrap_or_else(|| self.cost(case))
    }
}

/// The length of each of the `Slots`.
pub(super) fn slot_elems(topology: &Topology, scratch_elems: u64) -> u64 {
    // Shared memory has little latency to hide, and gains from a working set that stays in cache.
    scratch_elems / Slots::COUNT / if topology.nodes() == 1 { 2 } else { 1 }
}
