//! Calls that run through aggregation trees.
//!
//! **Steps.** The lowest rank of each node leads it. For each piece of the [`Stream`], the node's
//! ranks bring their part to the leader along a binomial tree, the leader sends it up, and what comes
//! down spreads the same way. Many pieces are on their way at once.
//!
//! **Cost.** Each node sends the vector once and receives it once, or less. The latency is that of
//! the tree's depth, and of 2 log2 g rounds in shared memory.
//!
//! **Order.** A binomial tree inside each node, and then whatever the back end does.

use ringspan_proto::Peer;

use super::hierarchical::barrier_through_leader;
use crate::schedule::cost::Case;
use crate::schedule::group::{Branch, Group};
use crate::schedule::method::Method;
use crate::schedule::plan::{Pass, Plan};
use crate::schedule::program::{INPUT, OUTPUT, Program, SCRATCH};
use crate::schedule::shape::Collective::{self, *};
use crate::schedule::step::{Loc, Step};
use crate::schedule::stream::Stream;
use crate::schedule::topology::Topology;

/// The most steps of a reduce-scatter or an allgather that are planned at once.
const SHARDS_PER_PART: u32 = 32;

pub(super) struct Aggregation;

impl Method for Aggregation {
    fn collectives(&self) -> &'static [Collective] {
        &Stream::COLLECTIVES
    }

    fn serves(&self, case: &Case) -> bool {
        case.tree_model.is_some()
    }

    /// In that mode, a back end offers only the reductions whose order does not matter.
    fn is_reproducible(&self) -> bool {
        true
    }

    fn is_self_contained(&self, _: Collective) -> bool {
        true
    }

    fn passes(&self, plan: &Plan) -> u64 {
        parts(&stream(plan))
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let Plan { topology, rank, scratch_elems, .. } = *plan;
        Aggregated { stream: &stream(plan), topology, rank, scratch_elems }.part(pass.index, p);
    }

    fn cost(&self, case: &Case) -> f64 {
        let Case { collective, bytes, wide, .. } = *case;
        let size = case.topology.size();
        case.tree_model
            .map_or(f64::INFINITY, |tree_model| tree_model.estimate(collective, bytes, size, wide))
    }
}

fn stream(plan: &Plan) -> Stream {
    let framing = plan.framing.expect("it serves only a call that a tree has offered to");
    Stream::new(plan.shape, plan.size(), framing)
}

/// One rank's part in a stream, produced a few pieces at a time.
struct Aggregated<'a> {
    stream: &'a Stream,
    topology: &'a Topology,
    rank: u32,
    scratch_elems: u64,
}

/// The halves of a piece's way. They are taken together unless the back end needs whole passes.
#[derive(Clone, Copy, PartialEq)]
enum Half {
    Up,
    Down,
}

/// How many parts each pass has for each half that is taken apart, and how many in all.
fn parts_per_pass(stream: &Stream) -> (u64, u64) {
    let parts = u64::from(stream.pieces_per_pass().div_ceil(SHARDS_PER_PART));
    (parts, parts << u32::from(stream.framing.is_batched))
}

fn parts(stream: &Stream) -> u64 {
    (stream.passes() * parts_per_pass(stream).1).max(1)
}

impl Aggregated<'_> {
    fn part(&self, index: u64, p: &mut Program) {
        let stream = self.stream;
        let p = &mut p.among(Group::node(self.topology, self.rank));
        if index == 0 && stream.is_opened() {
            self.barrier(p);
        }
        let (per_half, per_pass) = parts_per_pass(stream);
        let (pass, part) = (index / per_pass, index % per_pass);
        let halves: &[Half] = match (stream.framing.is_batched, part < per_half) {
            (false, _) => &[Half::Up, Half::Down],
            (true, true) => &[Half::Up],
            (true, false) => &[Half::Down],
        };
        let first = u32::try_from(part % per_half).unwrap_or(0) * SHARDS_PER_PART;
        let shards = first..stream.pieces_per_pass().min(first + SHARDS_PER_PART);
        for shard in shards.filter(|_| pass < stream.passes()) {
            halves.iter().for_each(|half| self.piece(p, pass, shard, *half));
        }
        if index + 1 == parts(stream) && stream.is_closed() {
            self.barrier(p);
        }
    }

    fn barrier(&self, p: &mut Program) {
        barrier_through_leader(p, |p| {
            let trees = (0..self.stream.trees()).map(Peer::Tree);
            trees.clone().for_each(|peer| p.push(Step::Signal { peer, claim: None }));
            trees.for_each(|peer| p.push(Step::Await { peer, claim: None }));
        });
    }

    fn piece(&self, p: &mut Program, pass: u64, shard: u32, half: Half) {
        let Stream { shape, framing, piece_elems, .. } = *self.stream;
        let (window, node) = (self.stream.window(pass), p.group);
        let (elems, whole) = (window.elems, u64::from(shard) * shape.elems + window.start);
        let peer = Peer::Tree(u32::try_from(pass % u64::from(framing.trees)).unwrap_or(0));
        let send = |p: &mut Program, from| p.push(Step::Send { peer, elems, from, reduced: false });
        let recv = |p: &mut Program, partial, into| {
            p.push(Step::Recv { peer, elems, partial, with: None, into });
        };
        // Sums on their way up take one half of the scratch in turn, and relayed results the other.
        let turns = (self.scratch_elems / 2 / piece_elems).max(1);
        let turn = (pass * u64::from(self.stream.pieces_per_pass()) + u64::from(shard)) % turns;
        let slot = SCRATCH.plus((turn + turns * u64::from(half == Half::Down)) * piece_elems);
        let local = |rank| {
            let (theirs, member) = self.topology.locate(rank);
            (theirs == self.topology.locate(self.rank).0).then_some(member)
        };
        // A result that our kernels have not made is finished like a partial one, for the sake of NaNs.
        let is_foreign = framing.is_batched;
        let owner = local(if shape.collective == Broadcast { shape.root } else { shard });
        let (leads, owns, result) = (node.me == 0, owner == Some(node.me), OUTPUT.plus(whole));

        match (shape.collective, half, owner) {
            (AllReduce | ReduceScatter, Half::Up, _) => {
                let sum = reduce(p, elems, INPUT.plus(whole), slot);
                sum.into_iter().for_each(|sum| send(p, sum));
            }
            (ReduceScatter, Half::Down, Some(owner)) => match (leads, owns) {
                (true, true) => recv(p, shape.wide || is_foreign, OUTPUT.plus(window.start)),
                (true, false) => {
                    recv(p, shape.wide, slot);
                    p.send(owner, elems, slot);
                }
                (false, true) => p.recv_operand(0, elems, true, None, OUTPUT.plus(window.start)),
                (false, false) => {}
            },
            (AllGather | Broadcast, Half::Up, Some(owner)) => {
                let own =
                    if shape.collective == AllGather { INPUT.plus(window.start) } else { result };
                let from = if owns { own } else { result };
                spread(&mut p.among(node.rooted_at(owner)), elems, from, result);
                if leads {
                    send(p, from);
                }
                if owns && shape.collective == AllGather {
                    p.copy(elems, own, result);
                }
            }
            (AllReduce, Half::Down, _) | (AllGather | Broadcast, Half::Down, None) => {
                if leads {
                    recv(p, is_foreign && shape.collective == AllReduce, result);
                }
                spread(p, elems, result, result);
            }
            _ => {}
        }
    }
}

/// Sums the members' `source` on member zero, and there gives where the sum is.
fn reduce(p: &mut Program, elems: u64, source: Loc, slot: Loc) -> Option<Loc> {
    let (me, mut held) = (p.group.me, source);
    for Branch { parent, child, members } in p.group.branches().rev() {
        if child == me {
            p.send_operand(parent, elems, held, true);
        } else {
            p.recv_operand(child, elems, members > 1, Some(held), slot);
            held = slot;
        }
    }
    (me == 0).then_some(held)
}

/// Brings member zero's range to `into` on all others. Each passes on what it has at `from`.
fn spread(p: &mut Program, elems: u64, from: Loc, into: Loc) {
    for Branch { parent, child, .. } in p.group.branches() {
        if child == p.group.me { p.recv(parent, elems, into) } else { p.send(child, elems, from) }
    }
}
