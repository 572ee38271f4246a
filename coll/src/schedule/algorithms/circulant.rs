//! Reduce-scatter and allgather on a circulant graph.
//!
//! **Steps.** Each member numbers the blocks starting from its own. At the start of a round of the
//! reduce-scatter, it holds partial results for its first `reach` blocks. It sends those from
//! `skip` on to the member `skip` ahead, and adds what it receives from the member `skip` behind to
//! its first blocks. The allgather runs the same rounds backwards. An allreduce is a reduce-scatter
//! and then an allgather.
//!
//! **Cost.** For any number p of members and n bytes, ⌈log2 p⌉ rounds and n(p - 1)/p bytes. Blocks
//! that are apart in the user's buffer travel as separate messages. Reduce-scatter keeps ⌈p/2⌉
//! blocks in scratch.
//!
//! **Order.** A binomial tree rooted at the owner of the block.
//!
//! With a cut in which one member owns everything, these are a binomial reduce and broadcast.

use super::prelude::*;

pub(super) struct Circulant;

impl Method for Circulant {
    fn collectives(&self) -> &'static [Collective] {
        &[AllReduce, ReduceScatter, ReduceScatterV, AllGather, AllGatherV]
    }

    fn serves(&self, case: &Case) -> bool {
        let blocks = u64::from(case.topology.size().div_ceil(2));
        !case.collective.reduces() || blocks <= case.scratch_bytes() / MAX_ELEM_BYTES
    }

    fn piece_elems(&self, topology: &Topology, scratch_elems: u64) -> u64 {
        fit(scratch_elems / u64::from(topology.size().div_ceil(2)))
    }

    fn passes(&self, plan: &Plan) -> u64 {
        match plan.shape.collective {
            AllReduce => plan.window_passes(plan.size()),
            AllGather | AllGatherV => 1,
            _ if plan.elems <= plan.scratch_elems => 1,
            // If one shard is much longer than the rest, the total length gives fewer passes than
            // the longest shard does. Only half the scratch is counted, since rounding lengthens
            // each piece by up to one element or one sixteenth.
            _ if plan.scratch_elems >= 4 * u64::from(plan.size()) => {
                plan.shard_passes().min(plan.elems.div_ceil(plan.scratch_elems / 2))
            }
            _ => plan.shard_passes(),
        }
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        match plan.shape.collective {
            AllReduce => {
                // Every pass but the last fills the scratch. If that makes the length of a block a
                // power of two, each round forwards whole chunks of the previous round.
                let full = plan.piece_elems.saturating_mul(plan.size().into());
                let start = pass.index * full;
                let elems = full.min(plan.elems - start);
                all_reduce(p, elems, INPUT.plus(start), OUTPUT.plus(start), SCRATCH);
            }
            AllGather | AllGatherV => {
                all_gather(p, plan.pieces(pass), plan.own_input(pass), OUTPUT)
            }
            _ => reduce_scatter(p, plan.pieces(pass), INPUT, plan.own_output(pass), SCRATCH),
        }
    }

    fn cost(&self, case: &Case) -> f64 {
        let net = Net::flat(case);
        match case.collective {
            AllReduce => case.in_passes(net.size, |bytes| {
                phase_cost(net, bytes, true) + phase_cost(net, bytes, false)
            }),
            AllGather | AllGatherV => phase_cost(net, case.whole(), false),
            _ => {
                // The pieces of several passes lie apart, and each is a message in the first round.
                let starts = net.ranks() / 2.0 * net.link.message_ns;
                let apart = if case.passes(net.size) > 1.0 { starts } else { 0.0 };
                case.in_passes(net.size, |bytes| phase_cost(net, bytes, true) + apart)
            }
        }
    }
}

/// Reduces `source` into `into` on every member. Partial results are stored from `sums` on.
pub(super) fn all_reduce(p: &mut Program, elems: u64, source: Loc, into: Loc, sums: Loc) {
    let cut = Cut::slices(elems, p.group.size, p.group.size);
    reduce_scatter(p, cut, source, into.plus(cut.block(p.group.me).start), sums);
    all_gather(p, cut, None, into);
}

/// Reduces each block of `source`, and leaves this member's own block in `into`, with its ranges
/// one after another. Partial results are stored without gaps from `sums` on.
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
    // In a group of odd size, one block was neither sent nor added to, and must be copied.
    pack(p, cut.runs(group.ahead(skip - 1), reach % 2), source, next);

    for (skip, reach) in rounds {
        let (to, from) = (group.ahead(skip), group.behind(skip));
        p.send_operand(to, cut.elems(to, reach - skip), sums.plus(cut.elems(group.me, skip)), true);
        let result = if skip == 1 { into } else { sums };
        p.recv_operand(from, cut.elems(group.me, reach - skip), true, Some(sums), result);
    }
}

/// Fills `all` with every block. This member's own is in `own`, or else already in its place.
pub(in crate::schedule) fn all_gather(p: &mut Program, cut: Cut, own: Option<Loc>, all: Loc) {
    all_gather_rounds(p, cut, own, all, None);
}

/// An allgather that leaves out the messages to member zero, which has everything already.
pub(super) fn all_gather_from_root(p: &mut Program, cut: Cut, all: Loc) {
    all_gather_rounds(p, cut, None, all, Some(0));
}

/// The rounds of an allgather. Nothing is sent to the member `complete`, if there is one.
fn all_gather_rounds(
    p: &mut Program,
    cut: Cut,
    mut own: Option<Loc>,
    all: Loc,
    complete: Option<u32>,
) {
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

/// Copies the `runs` of `source` to `into`, one after another.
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

pub(super) fn phase_cost(net: Net, bytes: f64, reduced: bool) -> f64 {
    let wrapped = if net.size > 3 { net.link.message_ns } else { 0.0 };
    let odd_block = if reduced { f64::from(net.size % 2) * bytes / net.ranks() } else { 0.0 };
    // Unless the size is a power of two, one round does not wait for the one before.
    let overlap = if net.size.is_power_of_two() { 0.0 } else { net.link.latency_ns };
    net.log_phase(bytes, reduced) - overlap + wrapped + net.copy(odd_block)
}
