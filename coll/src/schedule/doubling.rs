//! Allreduce by recursive doubling, and by halving and then doubling.
//!
//! **Steps.** Of p = 2^k + e members, the first 2e pair up, and the even one of each pair acts for
//! both. The 2^k that remain exchange at distances 1, 2, 4 and so on, and the even members then
//! hand the result back. Recursive doubling exchanges the whole vector each time. Halving gives
//! away half of what is left in each round, and retraces the rounds to gather the results.
//!
//! **Cost.** For n bytes, recursive doubling takes k rounds of n bytes, and halving takes 2k rounds
//! and under 2n bytes in all. Unless e is zero, both take two more rounds of n bytes.
//!
//! **Order.** The *fixed tree*: the pairs first, then a perfect binary tree over the 2^k in rank
//! order. It depends on p alone, and is the order of reproducible mode.

use super::program::{Program, Slots};
use super::step::Loc;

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

pub(super) fn recursive_doubling(p: &mut Program, job: Reduction, slots: Slots) {
    seated(p, job, slots.turn(0), |p, seat, mut sum| {
        let rounds = seat.seating.seats.ilog2();
        for round in 0..rounds {
            let (peer, partial) = seat.partner(1 << round);
            let last = round + 1 == rounds;
            let slot = slots.turn(round + 1);
            p.send_operand(peer, job.elems, sum, true);
            if last && job.aliased && sum == job.source {
                // The result would replace what is still being sent.
                p.recv_operand(peer, job.elems, partial, Some(sum), slot);
                p.copy(job.elems, slot, job.into);
            } else {
                let result = if last { job.into } else { slot };
                p.recv_operand(peer, job.elems, partial, Some(sum), result);
                sum = result;
            }
        }
    });
}

/// `sums` has room for the whole vector, and may be `job.into`.
pub(super) fn halving_doubling(p: &mut Program, job: Reduction, sums: Loc) {
    seated(p, job, sums, |p, seat, source| halve(p, seat, 1, Reduction { source, ..job }, sums));
}

fn halve(p: &mut Program, seat: Seat, distance: u32, job: Reduction, sums: Loc) {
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

/// The seat that this member acts for.
#[derive(Clone, Copy)]
struct Seat {
    seating: Seating,
    index: u32,
    source_in_scratch: bool,
}

impl Seat {
    /// The member to exchange with at `distance`, and whether it sends from its scratch.
    fn partner(self, distance: u32) -> (u32, bool) {
        let other = self.index ^ distance;
        let partial = self.source_in_scratch || distance > 1 || self.seating.is_pair(other);
        (self.seating.holder(other), partial)
    }
}

/// Adds each pair into `pair_sum`, runs `rounds` on the holders, and hands the result back.
/// The group has at least two members.
fn seated(
    p: &mut Program,
    job: Reduction,
    pair_sum: Loc,
    rounds: impl FnOnce(&mut Program, Seat, Loc),
) {
    let (me, seating) = (p.group.me, Seating::new(p.group.size));
    let index = seating.seat_of(me);
    let seat = Seat { seating, index, source_in_scratch: job.source.in_scratch() };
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
