//! The model for groups in which every rank is a node of its own.
//!
//! There the NIC moves the bytes while the rank reduces, and grants go out at the start of a call,
//! so a round costs one latency, or its bytes if those take longer. What the schedules lose beyond
//! that is in the factors below, which are fitted to `ringspan sim` for 2 to 100 ranks.
//!
//! Like `cost`, this uses only operations that IEEE 754 defines to the bit. Times are nanoseconds.

use super::algorithm::Algorithm::{self, *};
use super::group::{depth, rounds};
use super::shape::Collective::{self, *};
use super::topology::{LinkCost, Topology};

/// What must arrive before any of it can be reduced or forwarded.
const CHUNK_BYTES: f64 = 131_072.0;
/// Only recursive doubling reduces more bytes than the others do, and only the excess is charged.
/// The table may not know who reduces, so this lies between a CPU core's rate and a GPU's.
const REDUCE_BYTES_PER_NS: f64 = 128.0;

// How much longer a message takes after its first two chunks, where rounds that overlap share the
// link and the slots. A ring has one peer each way, and loses nothing.
const CIRCULANT_PHASE: f64 = 1.15;
const CIRCULANT_ALL_REDUCE: f64 = 1.25;
const HALVING: f64 = 1.3;
/// The loss of a circulant allreduce in several passes whose blocks are not whole chunks.
const RAGGED_PASSES: f64 = 1.15;
/// The loss of a tree, once a half is long enough to wait for room in scratch.
const LONG_TREE: (f64, f64) = (4_194_304.0, 0.1);
/// A parent's children share its link, so its largest one can relay little until the end.
const RELAYED_SCATTER: f64 = 1.8;
/// For the same reason, each inner level of a broadcast tree adds the time of this many chunks.
const SHARED_CHUNKS: f64 = 1.75;

/// The size that stands for the class that ends at `limit`. Among long vectors the ring's time is
/// flat while its rivals' grows, so the middle is the fairer place to compare them. Among short ones
/// the end matters more, since it decides which messages are eager.
pub(super) fn typical_bytes(limit: u64) -> u64 {
    if limit > 1 << 20 { limit - (1 << (limit - 1).ilog2()) / 8 } else { limit }
}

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
        bytes: f64,
        piece: f64,
    ) -> Option<f64> {
        let ranks = f64::from(self.size);
        let passes = match (algorithm, collective) {
            (RecursiveDoubling | HalvingDoubling, _) => (bytes / piece).ceil(),
            (Circulant, AllGather | AllGatherV) => 1.0,
            _ => (bytes / (piece * ranks)).ceil(),
        }
        .max(1.0);
        let (whole, plain) = (bytes, bytes / passes);
        let partial = if collective.reduces() { plain * self.widening } else { plain };
        Some(match (algorithm, collective) {
            (RecursiveDoubling, _) => passes * self.doubling(partial),
            (HalvingDoubling, _) => passes * self.halving(partial, plain),
            (Ring, Broadcast) => self.barrier().max(self.chain(whole)),
            (Ring, Reduce) => self.barrier().max(self.chain(whole * self.widening)),
            (Ring, _) => {
                let back =
                    if collective == AllReduce { self.round(plain / ranks, 1.0) } else { 0.0 };
                let block = partial / ranks;
                passes * (ranks - 1.0) * (self.round(block, 1.0) + back) + 2.0 * self.edge(block)
            }
            (Circulant, AllReduce) => {
                let is_ragged = passes > 1.0 && !self.size.is_power_of_two();
                let pass = self.circulant(partial, CIRCULANT_ALL_REDUCE)
                    + self.circulant(plain, CIRCULANT_ALL_REDUCE)
                    + 2.0 * self.edge(self.half(plain));
                passes * pass * if is_ragged { RAGGED_PASSES } else { 1.0 }
            }
            (Circulant, _) => {
                // The pieces of several passes lie apart, and each is a message in the first round.
                let apart = if passes > 1.0 { ranks / 2.0 * self.link.message_ns } else { 0.0 };
                let edges = self.edge(self.half(plain)) + self.edge(partial / ranks);
                passes * (self.circulant(partial, CIRCULANT_PHASE) + edges + apart)
            }
            (DoubleTree, _) => self.tree(whole * self.widening / 2.0) + self.tree(whole / 2.0),
            (Knomial, Broadcast) => self.barrier().max(self.knomial(whole)),
            (ScatterAllGather, _) => self.scatter_all_gather(whole),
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
    fn round(self, bytes: f64, factor: f64) -> f64 {
        let lost = (factor - 1.0) * (bytes - 2.0 * CHUNK_BYTES).max(0.0);
        self.hop(bytes).max(self.wire(bytes + lost))
    }

    /// What a call's first message waits for its grant, or its last for its acknowledgement.
    fn edge(self, bytes: f64) -> f64 {
        if bytes > self.link.eager_bytes as f64 { self.link.latency_ns } else { 0.0 }
    }

    /// The longest message of a circulant phase.
    fn half(self, bytes: f64) -> f64 {
        (bytes / f64::from(self.size)).ceil() * f64::from(self.size / 2)
    }

    fn barrier(self) -> f64 {
        self.depth() * self.hop(0.0)
    }

    /// What the pairs of the fixed tree add when the size is not a power of two.
    fn pairing(self, bytes: f64) -> f64 {
        let both_ways = 2.0 * self.round(bytes, CIRCULANT_PHASE);
        match self.size.is_power_of_two() {
            true => 0.0,
            false => both_ways - self.spared_rounds() * self.link.latency_ns,
        }
    }

    fn doubling(self, bytes: f64) -> f64 {
        let rounds = f64::from(self.size.ilog2());
        let excess = (rounds - 1.0) * bytes / REDUCE_BYTES_PER_NS;
        let exchanges = rounds * self.round(bytes, CIRCULANT_PHASE);
        exchanges + excess + self.pairing(bytes) + 2.0 * self.edge(bytes)
    }

    fn halving(self, partial: f64, plain: f64) -> f64 {
        let seated = Network { size: 1 << self.size.ilog2(), ..self };
        let first = if self.size.is_power_of_two() { plain / 2.0 } else { plain };
        let phases = seated.log_phase(partial, HALVING) + seated.log_phase(plain, HALVING);
        phases + self.pairing(plain) + 2.0 * self.edge(first)
    }

    /// A reduce-scatter or allgather with one message in each round.
    fn log_phase(self, bytes: f64, factor: f64) -> f64 {
        let block = bytes / f64::from(self.size);
        let round = |(skip, reach): (u32, u32)| self.round(block * f64::from(reach - skip), factor);
        rounds(self.size).map(round).sum()
    }

    fn circulant(self, bytes: f64, factor: f64) -> f64 {
        let wrapped = if self.size > 3 { self.link.message_ns } else { 0.0 };
        self.log_phase(bytes, factor) + wrapped - self.spared_rounds() * self.link.latency_ns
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

    fn knomial(self, bytes: f64) -> f64 {
        let (latency, wire, rounds) = (self.link.latency_ns, self.wire(bytes), depth(self.size));
        let radix_four = f64::from(rounds / 2) * (latency + 3.0 * wire)
            + f64::from(rounds % 2) * (latency + wire);
        // A short message leaves before the next one starts.
        let chunk = if bytes > CHUNK_BYTES / 2.0 { bytes.min(CHUNK_BYTES) } else { 0.0 };
        let inner = f64::from(self.size.ilog2().saturating_sub(2));
        let shared = SHARED_CHUNKS * inner * chunk / self.link.bytes_per_ns;
        let tree = radix_four.min(self.depth() * (latency + wire));
        tree + shared - self.spared_rounds() * latency + 2.0 * self.edge(bytes)
    }

    fn scatter_all_gather(self, bytes: f64) -> f64 {
        let ranks = f64::from(self.size);
        let share = if self.size > 3 { RELAYED_SCATTER } else { (ranks - 1.0) / ranks };
        // The scatter's first messages queue behind the barrier's last.
        let hops = (self.depth() - 2.0).max(0.0) * self.hop(0.0) + self.barrier();
        let scatter = hops + share * bytes / self.link.bytes_per_ns
            - self.spared_rounds() * self.link.latency_ns;
        scatter + self.circulant(bytes, CIRCULANT_PHASE) + 2.0 * self.edge(self.half(bytes))
    }
}
