//! One-shot: every member talks straight to every other.
//!
//! **Steps.** In a reduction each member sends every peer the block that the peer owns, which for
//! allreduce is the whole vector, and sums what it receives. The root of a broadcast, gather or
//! scatter serves each peer in turn.
//!
//! **Cost.** One latency, but p - 1 messages and connections, so this serves only a few ranks that
//! share memory. A reduction keeps about log2 p blocks in scratch.
//!
//! **Order.** The fixed tree, by a [`Walk`].

use ringspan_proto::limits::SHARED_COPY_READERS;

use super::prelude::*;
use super::walk::Walk;

/// Connecting every pair of ranks pays off only in groups of up to this many.
pub(in crate::schedule) const MAX_DIRECT_RANKS: u32 = 32;
/// From this size on, all peers read a block from one copy.
const SHARED_COPY_BYTES: f64 = 32768.0;
/// The factor by which that shortens an allgather. It also reflects that nothing is forwarded, so
/// that every rank can use non-temporal stores.
const SHARED_COPY_FACTOR: f64 = 0.6;

pub(super) struct OneShot;

impl Method for OneShot {
    fn collectives(&self) -> &'static [Collective] {
        &[
            AllReduce,
            ReduceScatter,
            ReduceScatterV,
            AllGather,
            AllGatherV,
            Broadcast,
            Gather,
            Scatter,
        ]
    }

    fn serves(&self, case: &Case) -> bool {
        case.topology.nodes() == 1 && case.topology.size() <= MAX_DIRECT_RANKS
    }

    fn is_reproducible(&self, _: &Case) -> bool {
        true
    }

    fn piece_elems(&self, topology: &Topology, scratch_elems: u64) -> u64 {
        let blocks = Walk::slots(topology.size());
        fit(slot_elems(topology, scratch_elems).min(scratch_elems / blocks))
    }

    fn passes(&self, plan: &Plan) -> u64 {
        match plan.shape.collective {
            AllReduce => plan.window_passes(1),
            Broadcast if shares_copies(plan.topology) => plan.window_passes(1),
            Broadcast | Gather | Scatter => 1,
            _ => plan.shard_passes(),
        }
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let shape = plan.shape;
        match shape.collective {
            AllReduce => {
                let window = plan.window(pass);
                reduce(p, plan, &|_| window, INPUT, OUTPUT.plus(window.start), shape.in_place);
            }
            Broadcast => {
                let Span { start, elems } = plan.window(pass);
                send_from_root(p, shape.root, elems, |_| OUTPUT.plus(start), OUTPUT.plus(start));
            }
            Gather => gather(p, shape.root, shape.elems),
            Scatter => scatter(p, shape.root, shape.elems),
            AllGather | AllGatherV => {
                all_gather(p, plan.pieces(pass), plan.own_input(pass), OUTPUT)
            }
            _ => {
                let (cut, into) = (plan.pieces(pass), plan.own_output(pass));
                reduce(p, plan, &|rank| cut.block(rank), INPUT, into, false);
            }
        }
    }

    fn cost(&self, case: &Case) -> f64 {
        let (net, whole) = (Net::flat(case), case.whole());
        match case.collective {
            AllReduce => case.in_passes(1, |bytes| net.direct(bytes, true)),
            Broadcast if shares_copies(case.topology) && whole > SHARED_COPY_BYTES / 2.0 => {
                // The root copies one piece while all peers read the one before.
                let passes = case.passes(1);
                let starts = passes * (net.ranks() - 1.0) * net.link.message_ns;
                net.copy(whole / passes) + net.message(whole, false) + starts
            }
            Broadcast => net.barrier().max(net.direct(whole, false)),
            Gather | Scatter => net.barrier().max(net.direct(whole / net.ranks(), false)),
            AllGather | AllGatherV => case.in_passes(net.size, |bytes| gather_cost(net, bytes)),
            _ => case.in_passes(net.size, |bytes| net.direct(bytes / net.ranks(), true)),
        }
    }
}

/// Whether a rank's peers are so many that it makes one copy of a piece for them all.
fn shares_copies(topology: &Topology) -> bool {
    topology.ranks_of(0).len() > SHARED_COPY_READERS && !topology.is_on_gpus()
}

/// The time of an allgather of a whole vector of `bytes`.
pub(super) fn gather_cost(net: Net, bytes: f64) -> f64 {
    let block = bytes / net.ranks();
    net.direct(block, false)
        * if block >= SHARED_COPY_BYTES && net.size > 2 && net.link.is_driven_by_cpu {
            SHARED_COPY_FACTOR
        } else {
            1.0
        }
}

/// Reduces `block(m)` of `source` on each member `m`, and leaves this member's in `into`.
/// `into_is_sent` says that `into` is also memory that goes to the peers.
pub(super) fn reduce(
    p: &mut Program,
    plan: &Plan,
    block: &dyn Fn(u32) -> Span,
    source: Loc,
    into: Loc,
    into_is_sent: bool,
) {
    let own = block(p.group.me);
    let walk = Walk {
        own: source.plus(own.start),
        elems: own.elems,
        outgoing: &|_, peer| (block(peer).elems, source.plus(block(peer).start)),
        stack: SCRATCH,
        slot_elems: plan.piece_elems,
    };
    // In a group of two or three, the last receive would write `into` while the send beside it
    // still reads that memory, so the result goes through scratch.
    if into_is_sent && p.group.size <= 3 {
        let sum = walk.sum(p, SCRATCH);
        p.copy(own.elems, sum, into);
    } else {
        walk.sum(p, into);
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

fn gather(p: &mut Program, root: u32, shard_elems: u64) {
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

fn scatter(p: &mut Program, root: u32, shard_elems: u64) {
    let shard = |member: u32| INPUT.plus(u64::from(member) * shard_elems);
    send_from_root(p, root, shard_elems, shard, OUTPUT);
    if p.group.me == root {
        p.copy(shard_elems, shard(root), OUTPUT);
    }
}

/// The root sends `source(peer)` to each peer, which receives it in `into`.
fn send_from_root(p: &mut Program, root: u32, elems: u64, source: impl Fn(u32) -> Loc, into: Loc) {
    if p.group.me != root {
        return p.recv(root, elems, into);
    }
    for distance in 1..p.group.size {
        let peer = p.group.ahead(distance);
        p.send(peer, elems, source(peer));
    }
}
