//! The ring.
//!
//! **Steps.** In reduce-scatter, a block starts at the member after its owner and goes once round
//! the ring, gaining a contribution at each hop. In allgather it starts at its owner. Allreduce is
//! one and then the other, on a piece small enough to stay in cache. Broadcast and reduce use the
//! ring as a chain that starts or ends at the root.
//!
//! **Cost.** For p members and n bytes, p - 1 hops and n(p - 1)/p bytes in each phase, to one
//! neighbour. Chunks are forwarded as they arrive, which hides the latency of a hop.
//!
//! **Order.** Left to right round the ring, ending with the owner of the block.

use super::cut::Cut;
use super::program::{Program, Slots};
use super::step::Loc;

/// Reduces each block of `source`, and leaves this member's own in `into`.
pub(super) fn reduce_scatter(p: &mut Program, cut: Cut, source: Loc, into: Loc, slots: Slots) {
    let group = p.group;
    let mut block = cut.block(group.behind(1));
    let mut from = source.plus(block.start);
    for hop in 1..group.size {
        p.send_operand(group.ahead(1), block.elems, from, true);
        block = cut.block(group.behind(hop + 1));
        from = if hop + 1 == group.size { into } else { slots.turn(hop) };
        p.recv_operand(group.behind(1), block.elems, hop > 1, Some(source.plus(block.start)), from);
    }
}

/// Fills `all` with every block. This member's own is in `own`, or else already in its place.
pub(super) fn all_gather(p: &mut Program, cut: Cut, mut own: Option<Loc>, all: Loc) {
    let group = p.group;
    let mut block = cut.block(group.me);
    for hop in 1..group.size {
        let place = all.plus(block.start);
        p.send(group.ahead(1), block.elems, own.unwrap_or(place));
        if let Some(own) = own.take() {
            p.copy(block.elems, own, place);
        }
        block = cut.block(group.behind(hop));
        p.recv(group.behind(1), block.elems, all.plus(block.start));
    }
}

/// Passes `data` from member zero to the last.
pub(super) fn broadcast(p: &mut Program, elems: u64, data: Loc) {
    let me = p.group.me;
    if me > 0 {
        p.recv(me - 1, elems, data);
    }
    if me + 1 < p.group.size {
        p.send(me + 1, elems, data);
    }
}

/// Reduces `source` from member one round to member zero, which writes `into`.
pub(super) fn reduce(p: &mut Program, elems: u64, source: Loc, into: Loc, slot: Loc) {
    let group = p.group;
    let sum = match group.me {
        0 => into,
        1 => source,
        _ => slot,
    };
    if group.me != 1 {
        p.recv_operand(group.behind(1), elems, group.behind(1) != 1, Some(source), sum);
    }
    if group.me != 0 {
        p.send_operand(group.ahead(1), elems, sum, true);
    }
}
