//! Broadcast, gather and scatter on trees. The root is member zero, and the edges are those of the
//! circulant graph, so a new root needs no new connection.
//!
//! **Steps.** In a k-nomial broadcast, the members that hold the data double or quadruple in each
//! round. Scatter-allgather sends each subtree of the binomial tree its share of the vector, and
//! then runs a circulant allgather. Gather and scatter relay each subtree's shards through scratch.
//!
//! **Cost.** For p members and n bytes, k-nomial broadcast takes log_k p rounds of k - 1 messages
//! of n bytes. Its barrier runs beside it in log2 p rounds, so a radix above 4 would gain nothing.
//! Scatter-allgather takes 2 log2 p rounds and 2n bytes; gather and scatter half of that.
//!
//! **Order.** Nothing is reduced.

use super::circulant;
use super::cut::{Cut, Span};
use super::group::{Branch, rounds};
use super::program::{INPUT, OUTPUT, Program};
use super::step::Loc;

/// A round of a k-nomial broadcast, which takes the data from `near` members to `reach`.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    near: u32,
    /// Radix 4 is two rounds of radix 2 at once, of which the first would reach this far.
    middle: u32,
    reach: u32,
}

impl Spread {
    pub(super) fn all(size: u32, radix_four: bool) -> impl Iterator<Item = Spread> {
        let mut rounds = rounds(size);
        std::iter::from_fn(move || {
            let (near, middle) = rounds.next()?;
            let second = if radix_four { rounds.next() } else { None };
            Some(Spread { near, middle, reach: second.map_or(middle, |(_, reach)| reach) })
        })
    }

    /// Whom `member` sends to. With radix 4, a holder also serves its first child's child.
    pub(super) fn children(self, member: u32) -> impl Iterator<Item = u32> {
        let holder = Some(member).filter(|&holder| holder < self.near);
        let child = holder.map(|it| it + self.near).filter(|&child| child < self.middle);
        let further = |from: u32| from.checked_add(self.middle).filter(|&to| to < self.reach);
        [child, holder.and_then(further), child.and_then(further)].into_iter().flatten()
    }
}

/// Broadcasts the output with radix 4 or else 2, beside a barrier if `with_barrier`.
pub(super) fn knomial(p: &mut Program, elems: u64, radix_four: bool, with_barrier: bool) {
    let group = p.group;
    let me = group.me;
    for spread @ Spread { near, middle, reach } in Spread::all(group.size, radix_four) {
        if (near..reach).contains(&me) {
            p.recv(me % middle % near, elems, OUTPUT);
        }
        for child in spread.children(me) {
            p.send(child, elems, OUTPUT);
        }

        let skips = [Some(near), (middle < reach).then_some(middle)];
        for skip in skips.into_iter().flatten().filter(|_| with_barrier) {
            // The root's first signal would carry only its own digest, as the data does.
            if (skip, me) != (1, 0) {
                p.signal(group.ahead(skip), None);
            }
            if (skip, me) != (1, 1) {
                p.wait(group.behind(skip), None);
            }
        }
    }
}

/// Broadcasts the output.
pub(super) fn scatter_all_gather(p: &mut Program, elems: u64) {
    let group = p.group;
    let cut = Cut::slices(elems, group.size, group.size);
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

/// One pass of a gather or scatter.
#[derive(Clone, Copy)]
pub(super) struct Relay {
    pub(super) shard_elems: u64,
    /// The range that moves, in a vector whose shards are in the order of the members.
    pub(super) window: Span,
    /// Where this member keeps the window: the root in the user's buffer, the rest in scratch.
    pub(super) store: Loc,
}

impl Relay {
    /// How many elements of the shards of `members` members from `first` on move, and where to.
    fn share(self, first: u32, members: u32) -> (u64, Loc) {
        let start = u64::from(first) * self.shard_elems;
        let share =
            self.window.overlap(Span { start, elems: u64::from(members) * self.shard_elems });
        (share.elems, self.store.plus(share.start - self.window.start))
    }

    /// Where the part of `member`'s shard that moves starts within that shard.
    fn offset(self, member: u32) -> u64 {
        self.window.start.saturating_sub(u64::from(member) * self.shard_elems)
    }

    pub(super) fn gather(self, p: &mut Program) {
        let me = p.group.me;
        let own = INPUT.plus(self.offset(me));
        let (own_elems, own_place) = self.share(me, 1);
        for Branch { parent, child, members } in p.group.branches().rev() {
            let (elems, place) = self.share(child, members);
            if child != me {
                p.recv_operand(child, elems, members > 1, None, place);
            } else if members == 1 {
                p.send(parent, elems, own);
            } else {
                p.copy(own_elems, own, own_place);
                p.send(parent, elems, place);
            }
        }
        if me == 0 {
            p.copy(own_elems, own, own_place);
        }
    }

    pub(super) fn scatter(self, p: &mut Program) {
        let me = p.group.me;
        let own = OUTPUT.plus(self.offset(me));
        for Branch { parent, child, members } in p.group.branches() {
            let (elems, place) = self.share(child, members);
            if child != me {
                p.send(child, elems, place);
            } else if members == 1 {
                return p.recv_operand(parent, elems, parent != 0, None, own);
            } else {
                p.recv_operand(parent, elems, parent != 0, None, place);
            }
        }
        let (elems, place) = self.share(me, 1);
        p.copy(elems, place, own);
    }
}
