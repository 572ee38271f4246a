//! The model for groups in which every rank is a node of its own.
//!
//! There the NIC moves the bytes while the rank reduces, and grants go out at the start of a call,
//! so a round costs one latency, or its bytes if those take longer. A rank's messages to different
//! peers take turns on its link. The broadcasts' formulas follow those turns; what the other
//! schedules lose to them is in the constants below, fitted to `ringspan sim` for 2 to 100 ranks.
//!
//! Like `cost`, this uses only operations that IEEE 754 defines to the bit. Times are nanoseconds.

use super::algorithm::Algorithm::{self, *};
use super::cut::Cut;
use super::group::{depth, rounds};
use super::rooted::Spread;
use super::shape::Collective::{self, *};
use super::topology::{LinkCost, Topology};

/// What must arrive before any of it can be reduced or forwarded.
const CHUNK_BYTES: f64 = 131_072.0;
/// How much one message sends before the next that shares its link has a turn.
const TURN_BYTES: f64 = 65_536.0;
/// The elements of an allreduce, whose width the table does not know, are taken to be `f32`.
const ELEM_BYTES: u64 = 4;
/// Only recursive doubling reduces more bytes than the others do, and only the excess is charged.
/// The table may not know who reduces, so this lies between a CPU core's rate and a GPU's.
const REDUCE_BYTES_PER_NS: f64 = 160.0;

/// The share of a message, after its first chunk, that is lost where circulant rounds that overlap
/// meet at a port. A ring has one peer each way, and loses nothing.
const LOSS: f64 = 0.15;
/// The same where a rank always has something else to send meanwhile.
const LOSS_WHEN_BUSY: f64 = 0.05;
const LOSS_OF_HALVING: f64 = 0.45;
/// The turns that an allgather's round of several chunks waits, while blocks are shorter than one.
const STALLED_TURNS: f64 = 1.4;
/// The time of a circulant allreduce's later passes against its first, with blocks that take
/// whole turns, and with others.
const LATER_PASSES: (f64, f64) = (0.9, 1.3);
/// The loss of a tree, once a half is long enough to wait for room in scratch.
const LONG_TREE: (f64, f64) = (4_194_304.0, 0.1);
/// The share of the vector that a scatter still has to relay once it has left the root.
const RELAYED_SCATTER: f64 = 0.35;

/// Ranks that all send at once, each over a link of its own.
#[derive(Clone, Copy)]
pub(super) struct Network {
    size: u32,
    link: LinkCost,
    /// The bytes that a partial result takes for each byte of input.
    widening: f64,
}

impl Network {
    /// `None` unless there are several nodes, with one rank each.
    pub(super) fn of(topology: &Topology, widening: f64) -> Option<Network> {
        let (size, link) = (topology.size(), topology.remote);
        // The first of two ranks' partial results is a plain contribution.
        let widening = if size > 2 { widening } else { 1.0 };
        (size > 1 && topology.largest_node == 1).then_some(Network { size, link, widening })
    }

    /// The time of a call on a whole vector of `bytes`, by an algorithm that takes at most `piece`
    /// of a block or a window at once. `None` for an algorithm that has no rival.
    pub(super) fn estimate(
        self,
        algorithm: Algorithm,
        collective: Collective,
        bytes: u64,
        piece: u64,
    ) -> Option<f64> {
        if algorithm == Circulant && self.size == 2 {
            // It is the ring under another name.
            return Some(f64::INFINITY);
        }
        let (ranks, whole) = (f64::from(self.size), bytes as f64);
        let window = match algorithm {
            RecursiveDoubling | HalvingDoubling => piece,
            _ => piece.saturating_mul(self.size.into()),
        };
        // Rounding up many passes would only make near ties change hands at each one.
        let windows = whole / window as f64;
        let passes = if windows > 2.0 { windows } else { windows.ceil().max(1.0) };
        let plain = whole / passes;
        let partial = if collective.reduces() { plain * self.widening } else { plain };
        Some(match (algorithm, collective) {
            (RecursiveDoubling, _) => passes * self.doubling(partial),
            (HalvingDoubling, _) => passes * self.halving(partial, plain),
            (Ring, Broadcast) => self.barrier().max(self.chain(whole)),
            (Ring, Reduce) => self.barrier().max(self.chain(whole * self.widening)),
            (Ring, _) => {
                let back =
                    if collective == AllReduce { self.round(plain / ranks, 0.0) } else { 0.0 };
                let block = partial / ranks;
                passes * (ranks - 1.0) * (self.round(block, 0.0) + back) + 2.0 * self.edge(block)
            }
            (Circulant, AllReduce) => {
                // A pass starts while the last one ends, so a short one adds only its share.
                let later = (windows - 1.0).max(0.0);
                let is_whole = piece as f64 % TURN_BYTES == 0.0;
                let pace = if is_whole { LATER_PASSES.0 } else { LATER_PASSES.1 };
                self.circulant_all_reduce(bytes.min(window)) * (1.0 + later * pace)
            }
            (Circulant, AllGather | AllGatherV) => {
                let block = whole / ranks;
                // With a chunk to send in every round from the start, the link never waits.
                let rounds = match block > CHUNK_BYTES {
                    true => self.wire((whole - block) * (1.0 + LOSS_WHEN_BUSY)),
                    false => self.all_gather(whole, 0.0),
                };
                rounds + self.edge(block) + self.edge(self.half(whole))
            }
            (Circulant, _) => {
                let half = self.half(plain);
                // The pieces of several passes lie apart, and each is a message in the first round.
                let starts = if passes > 1.0 { ranks / 2.0 * self.link.message_ns } else { 0.0 };
                let apart = (starts - self.wire(half)).max(0.0);
                let edges = self.edge(half) + self.edge(partial / ranks);
                let loss = if passes > 1.0 { LOSS_WHEN_BUSY } else { LOSS };
                passes * (self.circulant(partial, loss) + edges + apart)
            }
            (DoubleTree, _) => self.tree(whole * self.widening / 2.0) + self.tree(whole / 2.0),
            (Knomial, Broadcast) => self.barrier().max(self.knomial(whole)),
            (ScatterAllGather, _) => self.scatter_all_gather(bytes),
            _ => return None,
        })
    }

    /// Whether one round with three children is faster than two rounds with one.
    pub(super) fn prefers_radix_four(self, bytes: f64) -> bool {
        self.wire(bytes) < self.link.latency_ns + self.edge(bytes)
    }

    fn depth(self) -> f64 {
        depth(self.size).into()
    }

    /// One if two of the rounds do not wait for each other, as in a group of at most three quarters
    /// of a power of two, and otherwise zero.
    fn spared_rounds(self) -> f64 {
        f64::from(u8::from(4 * u64::from(self.size) <= 3 << depth(self.size)))
    }

    /// The time for which a message occupies the link.
    fn wire(self, bytes: f64) -> f64 {
        self.link.message_ns + bytes / self.link.bytes_per_ns
    }

    /// The time until the receiver can start to forward a message.
    fn hop(self, bytes: f64) -> f64 {
        self.link.latency_ns + self.wire(bytes.min(CHUNK_BYTES))
    }

    /// The time of a message that the next one waits for, chunk by chunk.
    fn round(self, bytes: f64, loss: f64) -> f64 {
        let lost = loss * (bytes - CHUNK_BYTES).max(0.0) / self.link.bytes_per_ns;
        self.hop(bytes).max(self.wire(bytes)) + lost
    }

    /// What a call's first message waits for its grant, or its last for its acknowledgement.
    fn edge(self, bytes: f64) -> f64 {
        if bytes > self.link.eager_bytes as f64 { self.link.latency_ns } else { 0.0 }
    }

    /// The longest message of a circulant phase with equal blocks.
    fn half(self, bytes: f64) -> f64 {
        bytes / f64::from(self.size) * f64::from(self.size / 2)
    }

    /// The same where the schedule cuts the vector, into blocks that may differ.
    fn ragged_half(self, bytes: u64, elem_bytes: u64) -> f64 {
        let cut = Cut::slices(bytes.div_ceil(elem_bytes), self.size, self.size);
        (cut.elems(0, self.size / 2) * elem_bytes) as f64
    }

    fn barrier(self) -> f64 {
        self.depth() * self.hop(0.0)
    }

    /// What the pairs of the fixed tree add when the size is not a power of two.
    fn pairing(self, bytes: f64) -> f64 {
        let both_ways = 2.0 * self.round(bytes, 0.0);
        match self.size.is_power_of_two() {
            true => 0.0,
            false => both_ways - self.spared_rounds() * self.link.latency_ns,
        }
    }

    fn doubling(self, bytes: f64) -> f64 {
        let rounds = f64::from(self.size.ilog2());
        let excess = (rounds - 1.0) * bytes / REDUCE_BYTES_PER_NS;
        let exchanges = rounds * self.round(bytes, 0.0);
        exchanges + excess + self.pairing(bytes) + 2.0 * self.edge(bytes)
    }

    fn halving(self, partial: f64, plain: f64) -> f64 {
        let seated = Network { size: 1 << self.size.ilog2(), ..self };
        let first = if self.size.is_power_of_two() { plain / 2.0 } else { plain };
        let phases =
            seated.log_phase(partial, LOSS_OF_HALVING) + seated.log_phase(plain, LOSS_OF_HALVING);
        phases + self.pairing(plain) + 2.0 * self.edge(first)
    }

    /// The messages of a reduce-scatter or allgather that has one in each round.
    fn messages(self, bytes: f64) -> impl Iterator<Item = f64> {
        let block = bytes / f64::from(self.size);
        rounds(self.size).map(move |(skip, reach)| block * f64::from(reach - skip))
    }

    fn log_phase(self, bytes: f64, loss: f64) -> f64 {
        self.messages(bytes).map(|message| self.round(message, loss)).sum()
    }

    fn circulant(self, bytes: f64, loss: f64) -> f64 {
        let wrapped = if self.size > 3 { self.link.message_ns } else { 0.0 };
        self.log_phase(bytes, loss) + wrapped - self.spared_rounds() * self.hop(0.0)
    }

    /// A round's first chunk can leave before the round before it has ended, and holds that up.
    fn all_gather(self, bytes: f64, loss: f64) -> f64 {
        let stalled = match bytes / f64::from(self.size) > CHUNK_BYTES {
            true => 0,
            false => self.messages(bytes).filter(|&message| message > CHUNK_BYTES).count(),
        };
        let stalls = stalled as f64 * STALLED_TURNS * TURN_BYTES / self.link.bytes_per_ns;
        self.circulant(bytes, loss) + stalls
    }

    /// One pass.
    fn circulant_all_reduce(self, bytes: u64) -> f64 {
        self.circulant(bytes as f64 * self.widening, LOSS)
            + self.all_gather(bytes as f64, LOSS)
            + 2.0 * self.edge(self.ragged_half(bytes, ELEM_BYTES))
    }

    fn chain(self, bytes: f64) -> f64 {
        let rest = (bytes - CHUNK_BYTES).max(0.0) / self.link.bytes_per_ns;
        f64::from(self.size - 1) * self.hop(bytes) + rest + 2.0 * self.edge(bytes)
    }

    /// One way through both trees, each of which carries `half`.
    fn tree(self, half: f64) -> f64 {
        let levels = f64::from(self.size.ilog2());
        // The levels at which a second child shares the link.
        let forks = levels - if self.size.is_power_of_two() { 1.0 } else { 0.5 };
        let rest = (half - CHUNK_BYTES).max(0.0) + LONG_TREE.1 * (half - LONG_TREE.0).max(0.0);
        let first = levels * self.hop(half) + forks * self.wire(half.min(CHUNK_BYTES));
        first + 2.0 * rest / self.link.bytes_per_ns + self.edge(half)
    }

    /// Follows the first children down from the root, as they have the most children of their own.
    /// A parent's children take turns on its link, and each forwards a chunk once it has all of it.
    fn knomial(self, bytes: f64) -> f64 {
        let radix_four = self.prefers_radix_four(bytes);
        let time = |bytes: f64| bytes / self.link.bytes_per_ns;
        let body = ((bytes / CHUNK_BYTES).ceil() - 1.0).max(0.0) * CHUNK_BYTES;
        let tail = bytes - body;
        // When the parent has the first chunk, the whole body, and the last chunk.
        let (mut has_first, mut has_body, mut has_tail) = (0.0, 0.0, 0.0f64);
        let (mut parent, mut end) = (0, 0.0f64);
        loop {
            let mut children =
                Spread::all(self.size, radix_four).flat_map(|spread| spread.children(parent));
            let Some(first) = children.next() else { return end + 2.0 * self.edge(bytes) };
            let others = children.count() as f64;
            let (all, their_turns) = (others + 1.0, others * time(TURN_BYTES));
            let body_sent = match body > 0.0 {
                true => (has_first + all * time(body)).max(has_body + all * time(CHUNK_BYTES)),
                false => 0.0,
            };
            let tail_starts = has_tail.max(body_sent);
            end = end.max(tail_starts + all * self.wire(tail) + self.link.latency_ns);
            has_first += self.hop(CHUNK_BYTES) + their_turns;
            has_body = body_sent - their_turns + self.hop(0.0);
            has_tail =
                tail_starts + self.hop(tail) + if tail > TURN_BYTES { their_turns } else { 0.0 };
            parent = first;
        }
    }

    /// The root has all that it sends in the allgather from the start, so those messages take turns
    /// with the scatter's. These are the blocks that it has sent once its largest child has its share.
    fn blocks_before_largest_share(self) -> u32 {
        let largest = self.size / 2;
        let both_ways = |(skip, reach): (u32, u32)| {
            // Messages to one peer follow each other, and so have one turn between them.
            let back = rounds(self.size).rev().take(2).find(|it| it.0 == self.size - skip);
            match back {
                Some((other, its_reach)) => largest.min(reach - skip + its_reach - other),
                None => 2 * (reach - skip),
            }
        };
        rounds(self.size).map(both_ways).sum()
    }

    fn scatter_all_gather(self, bytes: u64) -> f64 {
        let sent = f64::from(self.blocks_before_largest_share()) / f64::from(self.size);
        let mut ahead = sent * bytes as f64;
        if self.size > 3 {
            ahead += RELAYED_SCATTER * bytes as f64;
            // A block that needs more than one turn stalls, in the scatter and in the allgather.
            if bytes as f64 / f64::from(self.size) > TURN_BYTES {
                ahead += 2.0 * STALLED_TURNS * TURN_BYTES;
            }
        }
        let hops = self.barrier() - self.spared_rounds() * self.hop(0.0);
        let scatter = hops + ahead / self.link.bytes_per_ns;
        scatter + self.all_gather(bytes as f64, 0.0) + 2.0 * self.edge(self.ragged_half(bytes, 1))
    }
}
