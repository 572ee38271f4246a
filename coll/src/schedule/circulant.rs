//! Reduce-scatter, allgather and the dissemination barrier on a circulant graph.
//!
//! **Steps.** Each member counts the blocks from its own. In reduce-scatter it still answers for
//! `reach` of them, sends those from `skip` on to the member `skip` ahead, and adds what comes from
//! `skip` behind to its first ones. Allgather runs the same rounds backwards. The barrier sends a
//! signal in each round.
//!
//! **Cost.** For any number p of members and n bytes, ⌈log2 p⌉ rounds and n(p - 1)/p bytes. Blocks
//! that are apart in the user's buffer travel as separate messages. Reduce-scatter keeps ⌈p/2⌉
//! blocks in scratch.
//!
//! **Order.** A binomial tree rooted at the owner of the block.
//!
//! With a cut in which one member owns everything, these are a binomial reduce and broadcast.

use super::cut::{Cut, Span};
use super::group::rounds;
use super::program::Program;
use super::step::Loc;

/// Reduces each block of `source`, and leaves this member's own in `into`, with its runs packed.
/// Partial results are packed from `sums` on.
pub(super) fn reduce_scatter(p: &mut Program, cut: Cut, source: Loc, into: Loc, sums: Loc) {
    let group = p.group;
    let mut rounds = rounds(group.size).rev();
    let Some((skip, reach)) = rounds.next() else {
        return pack(p, cut.runs(group.me, 1), source, into);
    };

    // The first round reads the source, where blocks need not be next to each other.
    let mut next = if skip == 1 { into } else { sums };
    let (to, from) = (group.ahead(skip), group.behind(skip));
    for (out, back) in paired(cut.runs(to, reach - skip), cut.runs(group.me, reach - skip)) {
        p.send_operand(to, out.elems, source.plus(out.start), true);
        p.recv_operand(from, back.elems, source.in_scratch(), Some(source.plus(back.start)), next);
        next = next.plus(back.elems);
    }
    // In an odd group, one block was neither sent nor added to.
    pack(p, cut.runs(group.ahead(skip - 1), reach % 2), source, next);

    for (skip, reach) in rounds {
        let (to, from) = (group.ahead(skip), group.behind(skip));
        p.send_operand(to, cut.elems(to, reach - skip), sums.plus(cut.elems(group.me, skip)), true);
        let result = if skip == 1 { into } else { sums };
        p.recv_operand(from, cut.elems(group.me, reach - skip), true, Some(sums), result);
    }
}

/// Fills `all` with every block. This member's own is in `own`, or else already in its place.
pub(super) fn all_gather(p: &mut Program, cut: Cut, own: Option<Loc>, all: Loc) {
    spread(p, cut, own, all, None);
}

/// An allgather that leaves out the messages to member zero, which has everything already.
pub(super) fn all_gather_from_root(p: &mut Program, cut: Cut, all: Loc) {
    spread(p, cut, None, all, Some(0));
}

fn spread(p: &mut Program, cut: Cut, mut own: Option<Loc>, all: Loc, complete: Option<u32>) {
    let group = p.group;
    for (skip, reach) in rounds(group.size) {
        let (to, from) = (group.behind(skip), group.ahead(skip));
        let needed_by = |member| if complete == Some(member) { 0 } else { reach - skip };
        let runs = paired(cut.runs(group.me, needed_by(to)), cut.runs(from, needed_by(group.me)));
        for (out, back) in runs {
            p.send(to, out.elems, own.unwrap_or(all.plus(out.start)));
            if let Some(own) = own.take() {
                p.copy(out.elems, own, all.plus(out.start));
            }
            p.recv(from, back.elems, all.plus(back.start));
        }
        own = None;
    }
}

/// Carries every member's digest to every other.
pub(super) fn barrier(p: &mut Program) {
    for (skip, _) in rounds(p.group.size) {
        p.signal(p.group.ahead(skip), None);
        p.wait(p.group.behind(skip), None);
    }
}

fn pack(p: &mut Program, runs: impl Iterator<Item = Span>, source: Loc, mut into: Loc) {
    for run in runs {
        p.copy(run.elems, source.plus(run.start), into);
        into = into.plus(run.elems);
    }
}

/// Zips the runs to send with those to receive, and pads the shorter list with empty ones.
fn paired(
    mut out: impl Iterator<Item = Span>,
    mut back: impl Iterator<Item = Span>,
) -> impl Iterator<Item = (Span, Span)> {
    const EMPTY: Span = Span { start: 0, elems: 0 };
    std::iter::from_fn(move || match (out.next(), back.next()) {
        (None, None) => None,
        (out, back) => Some((out.unwrap_or(EMPTY), back.unwrap_or(EMPTY))),
    })
}
