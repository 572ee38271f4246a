//! Broadcast, gather and scatter on trees. The root is member zero, and the edges are those of the
//! circulant graph, so a new root needs no new connection.
//!
//! **Steps.** In a broadcast, the members that hold the data double or quadruple in each round.
//! Gather and scatter relay each subtree's shards through scratch.
//!
//! **Cost.** For p members and n bytes, a broadcast of radix k takes log_k p rounds of k - 1
//! messages of n bytes. Its barrier runs beside it in log2 p rounds, so a radix above 4 would gain
//! nothing. Gather and scatter take log2 p rounds and n bytes.

use super::prelude::*;

pub(super) struct Knomial;

impl Method for Knomial {
    fn collectives(&self) -> &'static [Collective] {
        &[Broadcast, Gather, Scatter]
    }

    fn passes(&self, plan: &Plan) -> u64 {
        match plan.shape.collective {
            Broadcast => 1,
            _ => around_root(plan).iter().map(|elems| elems.div_ceil(plan.piece_elems)).sum(),
        }
    }

    fn needs_barrier(&self, plan: &Plan) -> bool {
        plan.shape.collective != Broadcast
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let p = &mut p.among(p.group.rooted_at(plan.shape.root));
        match plan.shape.collective {
            Broadcast => broadcast(p, plan.elems, prefers_radix_four(plan), true),
            Gather => Relay::new(plan, pass, OUTPUT).gather(p),
            _ => Relay::new(plan, pass, INPUT).scatter(p),
        }
    }

    fn cost(&self, case: &Case) -> f64 {
        let (net, bytes) = (Net::flat(case), case.whole());
        if case.collective == Broadcast {
            return Net::by_doubling(case, |net| {
                net.barrier().max(net.binomial(bytes, false).min(radix_four_cost(net, bytes)))
            });
        }
        // Relays overlap the root's own transfers, unless the same cores must do both.
        let relayed =
            if net.link.is_driven_by_cpu { (net.depth() - 1.0).max(0.0) / 2.0 } else { 0.0 };
        net.barrier() + net.log_phase(bytes, false) + relayed * net.copy(bytes)
    }
}

/// A round of a k-nomial broadcast. The first `near` members have the data before it, and the first
/// `reach` members have it afterwards.
#[derive(Clone, Copy)]
struct Round {
    near: u32,
    /// A round of radix 4 is two rounds of radix 2 at once, and this is the `reach` of the first of
    /// them. With radix 2 it equals `reach`.
    middle: u32,
    reach: u32,
}

impl Round {
    fn all(size: u32, radix_four: bool) -> impl Iterator<Item = Round> {
        let mut rounds = rounds(size);
        std::iter::from_fn(move || {
            let (near, middle) = rounds.next()?;
            let second = if radix_four { rounds.next() } else { None };
            Some(Round { near, middle, reach: second.map_or(middle, |(_, reach)| reach) })
        })
    }

    /// The members that `member` sends to. With radix 4, a member that has the data also sends to
    /// the child of its first child.
    fn children(self, member: u32) -> impl Iterator<Item = u32> {
        let holder = Some(member).filter(|&holder| holder < self.near);
        let child = holder.map(|it| it + self.near).filter(|&child| child < self.middle);
        let further = |from: u32| from.checked_add(self.middle).filter(|&to| to < self.reach);
        [child, holder.and_then(further), child.and_then(further)].into_iter().flatten()
    }
}

/// Broadcasts the output with radix 4 or else 2, beside a barrier if `with_barrier`.
pub(super) fn broadcast(p: &mut Program, elems: u64, radix_four: bool, with_barrier: bool) {
    let group = p.group;
    let me = group.me;
    for round @ Round { near, middle, reach } in Round::all(group.size, radix_four) {
        if (near..reach).contains(&me) {
            p.recv(me % middle % near, elems, OUTPUT);
        }
        for child in round.children(me) {
            p.send(child, elems, OUTPUT);
        }

        let skips = [Some(near), (middle < reach).then_some(middle)];
        for skip in skips.into_iter().flatten().filter(|_| with_barrier) {
            // The root's first signal would carry only its own signature, which its data carries
            // too, so that signal is left out.
            if (skip, me) != (1, 0) {
                p.signal(group.ahead(skip), None);
            }
            if (skip, me) != (1, 1) {
                p.wait(group.behind(skip), None);
            }
        }
    }
}

/// The total length of the shards before the root's, and that of the remaining shards.
fn around_root(plan: &Plan) -> [u64; 2] {
    let lower = u64::from(plan.shape.root) * plan.shape.elems;
    [lower, plan.elems - lower]
}

/// One pass of a gather or scatter.
#[derive(Clone, Copy)]
struct Relay {
    shard_elems: u64,
    /// The range that moves, in a vector whose shards are in the order of the members.
    window: Span,
    /// Where this member keeps the window: the root in the user's buffer, the rest in scratch.
    store: Loc,
}

impl Relay {
    /// `buffer` is where the root has the whole vector.
    fn new(plan: &Plan, pass: Pass, buffer: Loc) -> Relay {
        // The tree numbers the shards from the root's. Those of lower ranks come last, in passes of
        // their own, so that no message wraps round the root's buffer.
        let [lower, upper] = around_root(plan);
        let upper_passes = upper.div_ceil(plan.piece_elems);
        let (window, in_buffer) = match pass.index.checked_sub(upper_passes) {
            None => {
                let window = part(upper, upper_passes, pass.index);
                (window, lower + window.start)
            }
            Some(index) => {
                let window = part(lower, pass.count - upper_passes, index);
                (Span { start: upper + window.start, ..window }, window.start)
            }
        };
        let is_root = plan.rank == plan.shape.root;
        let store = if is_root { buffer.plus(in_buffer) } else { plan.slots(pass, 1).turn(0) };
        Relay { shard_elems: plan.shape.elems, window, store }
    }

    /// The part of the window that belongs to the `members` members from `first` on: its length,
    /// and where this member stores it.
    fn share(self, first: u32, members: u32) -> (u64, Loc) {
        let start = u64::from(first) * self.shard_elems;
        let share =
            self.window.overlap(Span { start, elems: u64::from(members) * self.shard_elems });
        (share.elems, self.store.plus(share.start - self.window.start))
    }

    /// The offset within `member`'s shard of the part that this pass moves.
    fn offset(self, member: u32) -> u64 {
        self.window.start.saturating_sub(u64::from(member) * self.shard_elems)
    }

    fn gather(self, p: &mut Program) {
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

    fn scatter(self, p: &mut Program) {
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

/// Whether a broadcast is faster with radix 4 than with 2.
fn prefers_radix_four(plan: &Plan) -> bool {
    let bytes = plan.elems.saturating_mul(plan.shape.elem_bytes);
    let case = Case::new(plan.topology, Broadcast, bytes);
    let net = Net::flat(&case);
    radix_four_cost(net, case.whole()) < net.binomial(case.whole(), false)
}

fn radix_four_cost(net: Net, bytes: f64) -> f64 {
    let rounds = depth(net.size);
    f64::from(rounds / 2) * (net.link.latency_ns + 3.0 * net.busy(bytes, false))
        + f64::from(rounds % 2) * net.message(bytes, false)
        + net.handshake(bytes)
}
