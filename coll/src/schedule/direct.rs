//! One-shot and two-shot: every member talks straight to every other.
//!
//! **Steps.** In a one-shot reduction each member sends every peer the block that the peer owns,
//! which for allreduce is the whole vector, and sums what it receives. Two-shot allreduce is a
//! one-shot reduce-scatter and then a one-shot allgather. The root of a broadcast, gather or
//! scatter serves each peer in turn.
//!
//! **Cost.** One latency for each shot, but p - 1 messages and connections, so these serve only a
//! few ranks that share memory. A reduction keeps about log2 p blocks in scratch.
//!
//! **Order.** The fixed tree of `doubling`. Each member walks it from its own leaf outwards, so
//! that two members reach each other's leaves at the same point of their walks.

use super::cut::{Cut, Span};
use super::doubling::Seating;
use super::group::depth;
use super::program::{INPUT, OUTPUT, Program, SCRATCH};
use super::step::Loc;

/// How many blocks a reduction over `members` keeps in scratch.
pub(super) fn slots(members: u32) -> u64 {
    u64::from(depth(members)) + 1
}

/// Reduces `block(m)` of `source` on each member `m`, and leaves this member's in `into`.
/// `into_is_sent` says that `into` is also memory that goes to the peers.
pub(super) fn reduce(
    p: &mut Program,
    block: &dyn Fn(u32) -> Span,
    source: Loc,
    into: Loc,
    into_is_sent: bool,
    slot_elems: u64,
) {
    let (me, seating) = (p.group.me, Seating::new(p.group.size));
    let seat = seating.seat_of(me);
    let leaf = 2 * seat + (me - seating.holder(seat));
    let walk = Walk { seating, leaf, block, source, own: block(me), slot_elems };
    // Only in a group of two or three can the last receive write the result.
    if into_is_sent && p.group.size <= 3 {
        let sum = walk.sum(p, 0, 2 * seating.seats, 0, SCRATCH);
        p.copy(walk.own.elems, sum, into);
    } else {
        walk.sum(p, 0, 2 * seating.seats, 0, into);
    }
}

/// The fixed tree with two leaves for each seat, of which the second may be vacant. Position `i`
/// of the walk is leaf `self.leaf ^ i`, so aligned ranges of positions are subtrees.
struct Walk<'a> {
    seating: Seating,
    leaf: u32,
    block: &'a dyn Fn(u32) -> Span,
    source: Loc,
    own: Span,
    slot_elems: u64,
}

impl Walk<'_> {
    /// The position of the only member in a subtree, if it has only one.
    fn single(&self, first: u32, width: u32) -> Option<u32> {
        match width {
            1 => Some(first),
            2 if !self.seating.is_pair((self.leaf ^ first) / 2) => Some(first | (self.leaf & 1)),
            _ => None,
        }
    }

    /// Sums a subtree into `into`, using slots from `slot` on, and says where the sum is.
    fn sum(&self, p: &mut Program, first: u32, width: u32, slot: u64, into: Loc) -> Loc {
        match self.single(first, width) {
            Some(0) => return self.source.plus(self.own.start),
            Some(position) => self.exchange(p, position, None, into),
            None => {
                let at = |slot| SCRATCH.plus(slot * self.slot_elems);
                let half = width / 2;
                let near = self.sum(p, first, half, slot, at(slot));
                if let Some(position) = self.single(first + half, half) {
                    self.exchange(p, position, Some(near), into);
                } else {
                    let far = self.sum(p, first + half, half, slot + 1, at(slot + 1));
                    p.reduce(self.own.elems, far, near, into);
                }
            }
        }
        into
    }

    fn exchange(&self, p: &mut Program, position: u32, with: Option<Loc>, into: Loc) {
        let leaf = self.leaf ^ position;
        let peer = self.seating.holder(leaf / 2) + leaf % 2;
        // The peer reduces on arrival if this member is the far half of a subtree in its walk.
        let reduced = if self.seating.is_pair(self.leaf / 2) { position } else { position / 2 };
        let block = (self.block)(peer);
        p.send_operand(peer, block.elems, self.source.plus(block.start), reduced % 2 == 1);
        p.recv_operand(peer, self.own.elems, false, with, into);
    }
}

/// Fills `all` with every block. This member's own is in `own`, or else already in its place.
pub(super) fn all_gather(p: &mut Program, cut: Cut, own: Option<Loc>, all: Loc) {
    let group = p.group;
    let mine = cut.block(group.me);
    for distance in 1..group.size {
        p.send(group.ahead(distance), mine.elems, own.unwrap_or(all.plus(mine.start)));
        if let Some(own) = own.filter(|_| distance == 1) {
            p.copy(mine.elems, own, all.plus(mine.start));
        }
        let block = cut.block(group.behind(distance));
        p.recv(group.behind(distance), block.elems, all.plus(block.start));
    }
}

pub(super) fn gather(p: &mut Program, root: u32, shard_elems: u64) {
    if p.group.me != root {
        return p.send(root, shard_elems, INPUT);
    }
    let shard = |member: u32| OUTPUT.plus(u64::from(member) * shard_elems);
    for distance in 1..p.group.size {
        let peer = p.group.ahead(distance);
        p.recv(peer, shard_elems, shard(peer));
    }
    p.copy(shard_elems, INPUT, shard(root));
}

pub(super) fn scatter(p: &mut Program, root: u32, shard_elems: u64) {
    let shard = |member: u32| INPUT.plus(u64::from(member) * shard_elems);
    hand_out(p, root, shard_elems, shard);
    if p.group.me == root {
        p.copy(shard_elems, shard(root), OUTPUT);
    }
}

pub(super) fn broadcast(p: &mut Program, root: u32, elems: u64) {
    hand_out(p, root, elems, |_| OUTPUT);
}

fn hand_out(p: &mut Program, root: u32, elems: u64, source: impl Fn(u32) -> Loc) {
    if p.group.me != root {
        return p.recv(root, elems, OUTPUT);
    }
    for distance in 1..p.group.size {
        let peer = p.group.ahead(distance);
        p.send(peer, elems, source(peer));
    }
}
