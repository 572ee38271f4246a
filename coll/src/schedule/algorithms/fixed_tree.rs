//! The order of reproducible mode, and what the algorithms that exchange along it share.
//!
//! Of p = 2^k + e members, the first 2e are added in pairs, and the 2^k values that remain in a
//! perfect binary tree, in rank order. That depends on p alone. The even member of a pair acts for
//! both, and hands the result back at the end.

use crate::schedule::cost::{COPY_BYTES_PER_NS, Case, Net};
use crate::schedule::cut::Span;
use crate::schedule::network::Network;
use crate::schedule::plan::{Pass, Plan};
use crate::schedule::program::{INPUT, OUTPUT, Program};
use crate::schedule::shape::Collective::{self, *};
use crate::schedule::step::Loc;

/// The calls that `reduce` serves.
pub(super) const REDUCTIONS: &[Collective] = &[AllReduce, ReduceScatter, ReduceScatterV, Reduce];

/// The fixed tree, whose 2^k *seats* each hold one member or a pair.
#[derive(Clone, Copy)]
pub(super) struct Seating {
    pub(super) seats: u32,
    pairs: u32,
}

impl Seating {
    pub(super) fn new(members: u32) -> Seating {
        let seats = 1 << members.ilog2();
        Seating { seats, pairs: members - seats }
    }

    pub(super) fn seat_of(self, member: u32) -> u32 {
        member - self.pairs.min(member.div_ceil(2))
    }

    /// The first member in `seat`.
    pub(super) fn holder(self, seat: u32) -> u32 {
        seat + seat.min(self.pairs)
    }

    pub(super) fn is_pair(self, seat: u32) -> bool {
        seat < self.pairs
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

/// One pass of any reduction, given an allreduce. Unless that is the call, it runs into `spare`, and
/// a rank copies out what it keeps. This keeps the order, and needs no barrier.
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
        Reduce => {
            Span { start: 0, elems: if plan.rank == plan.shape.root { plan.elems } else { 0 } }
        }
        _ => plan.shards().of(plan.rank),
    };
    all_reduce(p, Reduction { elems, source, into: spare, aliased: false });
    let part = window.overlap(kept);
    p.copy(part.elems, spare.plus(part.start - start), OUTPUT.plus(part.start - kept.start));
}

/// The seat that this member acts for.
#[derive(Clone, Copy)]
pub(super) struct RankInfo {
    pub(super) seating: Seating,
    pub(super) index: u32,
    source_in_scratch: bool,
}

impl RankInfo {
    /// The member to exchange with at `distance`, and whether it sends from its scratch.
    pub(super) fn partner(self, distance: u32) -> (u32, bool) {
        let other = self.index ^ distance;
        let partial = self.source_in_scratch || distance > 1 || self.seating.is_pair(other);
        (self.seating.holder(other), partial)
    }
}

/// Adds each pair into `pair_sum`, runs `rounds` on the holders, and hands the result back.
/// The group has at least two members.
pub(super) fn seated(
    p: &mut Program,
    job: Reduction,
    pair_sum: Loc,
    rounds: impl FnOnce(&mut Program, RankInfo, Loc),
) {
    let (me, seating) = (p.group.me, Seating::new(p.group.size));
    let index = seating.seat_of(me);
    let seat = RankInfo { seating, index, source_in_scratch: job.source.in_scratch() };
    if !seating.is_pair(index) {
        rounds(p, seat, job.source);
    } else if me == seating.holder(index) {
        p.recv_operand(me + 1, job.elems, job.source.in_scratch(), Some(job.source), pair_sum);
        rounds(p, seat, pair_sum);
        p.send(me + 1, job.elems, job.into);
    } else {
        p.send_operand(me - 1, job.elems, job.source, true);
        p.recv_operand(me - 1, job.elems, job.into.in_scratch(), None, job.into);
    }
}

/// The time that `reduce` takes to copy out what a rank keeps.
pub(super) fn keeping_cost(case: &Case) -> f64 {
    match case.collective {
        AllReduce => 0.0,
        Reduce => case.whole() / COPY_BYTES_PER_NS,
        _ => case.whole() / f64::from(case.topology.size()) / COPY_BYTES_PER_NS,
    }
}

/// What the pairs of the fixed tree add when the size is not a power of two.
pub(super) fn pairing_cost(net: Net, bytes: f64) -> f64 {
    let both_ways = net.message(bytes, true) + net.message(bytes, false);
    if net.size.is_power_of_two() { 0.0 } else { both_ways }
}

/// What the pairs of the fixed tree add when the size is not a power of two.
pub(super) fn close_pairing_cost(net: Network, bytes: f64) -> f64 {
    let both_ways = 2.0 * net.round(bytes, 0.0);
    match net.size.is_power_of_two() {
        true => 0.0,
        false => both_ways - net.spared_rounds() * net.link.latency_ns,
    }
}
