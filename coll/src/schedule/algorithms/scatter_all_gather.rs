//! Broadcast by a scatter and an allgather.
//!
//! **Steps.** Each subtree of the binomial tree gets its share of the vector, and then a circulant
//! allgather runs.
//!
//! **Cost.** For p members and n bytes, 2 log2 p rounds and 2n bytes.

use super::circulant::{self, STALLED_TURNS};
use super::prelude::*;

/// The fraction of the vector that still has to be relayed after the scatter has left the root.
const RELAYED_SCATTER: f64 = 0.35;

pub(super) struct ScatterAllGather;

impl Method for ScatterAllGather {
    fn collectives(&self) -> &'static [Collective] {
        &[Broadcast]
    }

    fn steps(&self, plan: &Plan, _: Pass, p: &mut Program) {
        let group = p.group.rooted_at(plan.shape.root);
        let p = &mut p.among(group);
        let cut = Cut::slices(plan.elems, group.size, group.size);
        for Branch { parent, child, members } in group.branches() {
            for share in cut.runs(child, members) {
                if child == group.me {
                    p.recv(parent, share.elems, OUTPUT.plus(share.start));
                } else {
                    p.send(child, share.elems, OUTPUT.plus(share.start));
                }
            }
        }
        circulant::all_gather_from_root(p, cut, OUTPUT);
    }

    fn cost(&self, case: &Case) -> f64 {
        let net = Net::flat(case);
        net.log_phase(case.whole(), false) + circulant::phase_cost(net, case.whole(), false)
    }

    fn close_cost(&self, case: &Case, net: Network) -> Option<f64> {
        let (ranks, whole) = (f64::from(net.size), case.whole());
        let mut ahead = f64::from(blocks_before_largest_share(net)) / ranks * whole;
        if net.size > 3 {
            ahead += RELAYED_SCATTER * whole;
            // A block that needs more than one turn stalls, in the scatter and in the allgather.
            if whole / ranks > TURN_BYTES {
                ahead += 2.0 * STALLED_TURNS * TURN_BYTES;
            }
        }
        let hops = net.barrier() - net.spared_rounds() * net.hop(0.0);
        let scatter = hops + ahead / net.link.bytes_per_ns;
        let edges = 2.0 * net.edge(circulant::ragged_half(net, case.bytes, 1));
        Some(scatter + circulant::close_all_gather_cost(net, whole, 0.0) + edges)
    }
}

/// How many blocks the root has sent by the time its largest child has its share of the scatter.
/// The root holds everything that it sends in the allgather from the start, so those messages take
/// turns on its link with those of the scatter.
fn blocks_before_largest_share(net: Network) -> u32 {
    let largest = net.size / 2;
    let both_ways = |(skip, reach): (u32, u32)| {
        // Messages to one peer follow each other, and so have one turn between them.
        let back = rounds(net.size).rev().take(2).find(|it| it.0 == net.size - skip);
        match back {
            Some((other, its_reach)) => largest.min(reach - skip + its_reach - other),
            None => 2 * (reach - skip),
        }
    };
    rounds(net.size).map(both_ways).sum()
}
