//! The *fixed tree*, which is the order of summation in reproducible mode, and the code that
//! recursive doubling and halving-doubling share.
//!
//! With p = 2^k + e members, the first 2e are added in pairs. That leaves 2^k values, which are
//! added in a perfect binary tree in rank order, so the order depends on p alone. Each of those
//! values belongs to a *virtual rank*, which is either one member or a pair. The even member of a
//! pair acts for both, and hands the result back to the odd one at the end.

use super::prelude::*;

/// The calls that `reduce` serves.
pub(super) const REDUCTIONS: &[Collective] = &[AllReduce, ReduceScatter, ReduceScatterV, Reduce];

/// Maps the members of a group to virtual ranks, and back.
#[derive(Clone, Copy)]
pub(super) struct FixedTree {
    /// The largest power of two that does not exceed the number of members.
    pub(super) virtual_ranks: u32,
    /// How many virtual ranks, from the first on, are pairs.
    pairs: u32,
}

impl FixedTree {
    pub(super) fn new(members: u32) -> FixedTree {
        let virtual_ranks = 1 << members.ilog2();
        FixedTree { virtual_ranks, pairs: members - virtual_ranks }
    }

    pub(super) fn virtual_rank(self, member: u32) -> u32 {
        member - self.pairs.min(member.div_ceil(2))
    }

    /// The member that acts for a virtual rank, which in a pair is the first.
    pub(super) fn member(self, virtual_rank: u32) -> u32 {
        virtual_rank + virtual_rank.min(self.pairs)
    }

    pub(super) fn is_pair(self, virtual_rank: u32) -> bool {
        virtual_rank < self.pairs
    }
}

/// A vector to reduce over a group, with the result on every member.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    pub(super) elems: u64,
    pub(super) source: Loc,
    pub(super) into: Loc,
    /// `source` and `into` are the same memory.
    pub(super) aliased: bool,
}

/// Writes one pass of any reducing collective in terms of `all_reduce`. For a reduce or a
/// reduce-scatter, the allreduce leaves its result in `spare`, and each rank copies out the part
/// that it keeps. All these collectives thus sum in the same order, and none needs a barrier.
pub(super) fn reduce(
    plan: &Plan,
    pass: Pass,
    p: &mut Program,
    spare: Loc,
    all_reduce: impl FnOnce(&mut Program, Reduction),
) {
    let window @ Span { start, elems } = plan.window(pass);
    let source = INPUT.plus(start);
    let kept = match plan.shape.collective {
        AllReduce => {
            let (into, aliased) = (OUTPUT.plus(start), plan.shape.in_place);
            return all_reduce(p, Reduction { elems, source, into, aliased });
        }
        Reduce if plan.rank == plan.shape.root => Span::between(0, plan.elems),
        Reduce => Span::between(0, 0),
        _ => plan.shards().of(plan.rank),
    };
    all_reduce(p, Reduction { elems, source, into: spare, aliased: false });
    let part = window.overlap(kept);
    p.copy(part.elems, spare.plus(part.start - start), OUTPUT.plus(part.start - kept.start));
}

/// The virtual rank that this member acts for.
#[derive(Clone, Copy)]
pub(super) struct VirtualRank {
    pub(super) tree: FixedTree,
    pub(super) index: u32,
    source_in_scratch: bool,
}

impl VirtualRank {
    /// The member to exchange with at `distance`, and whether it sends from its scratch.
    pub(super) fn partner(self, distance: u32) -> (u32, bool) {
        let other = self.index ^ distance;
        let partial = self.source_in_scratch || distance > 1 || self.tree.is_pair(other);
        (self.tree.member(other), partial)
    }
}

/// Runs an allreduce that needs a power of two of participants on a group of two or more members.
///
/// Each pair first adds its contributions into `pair_sum` on its first member. `rounds` then runs on
/// each member that acts for a virtual rank, and is told where that virtual rank's contribution is.
/// Last, the first member of each pair sends the result to the second.
pub(super) fn fold_pairs(
    p: &mut Program,
    job: Reduction,
    pair_sum: Loc,
    rounds: impl FnOnce(&mut Program, VirtualRank, Loc),
) {
    let (me, tree) = (p.group.me, FixedTree::new(p.group.size));
    let index = tree.virtual_rank(me);
    let own = VirtualRank { tree, index, source_in_scratch: job.source.in_scratch() };
    if !tree.is_pair(index) {
        rounds(p, own, job.source);
    } else if me == tree.member(index) {
        p.recv_operand(me + 1, job.elems, job.source.in_scratch(), Some(job.source), pair_sum);
        rounds(p, own, pair_sum);
        p.send(me + 1, job.elems, job.into);
    } else {
        p.send_operand(me - 1, job.elems, job.source, true);
        p.recv_operand(me - 1, job.elems, job.into.in_scratch(), None, job.into);
    }
}

/// The time that `reduce` takes to copy out what a rank keeps.
pub(super) fn copy_out_cost(case: &Case) -> f64 {
    Net::flat(case).copy(match case.collective {
        AllReduce => 0.0,
        Reduce => case.whole(),
        _ => case.whole() / f64::from(case.topology.size()),
    })
}

/// The time that [`fold_pairs`] adds when the size is not a power of two.
pub(super) fn pairing_cost(net: Net, bytes: f64) -> f64 {
    let both_ways = net.message(bytes, true) + net.message(bytes, false);
    if net.size.is_power_of_two() { 0.0 } else { both_ways }
}
