//! Broadcast by a scatter and an allgather.
//!
//! **Steps.** Each subtree of the binomial tree gets its share of the vector, and then a circulant
//! allgather runs.
//!
//! **Cost.** For p members and n bytes, 2 log2 p rounds and 2n bytes.

use super::circulant;
use super::prelude::*;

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
}
