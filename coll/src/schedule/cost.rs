//! The latency and bandwidth model that ranks the algorithms. Groups with one rank on each node have
//! a closer one, in `network`.
//!
//! Every rank must reach the same verdict, so this uses only the floating-point operations that
//! IEEE 754 defines to the bit. Times are in nanoseconds.

use super::algorithm::Algorithm::{self, *};
use super::group::{depth, rounds};
use super::hierarchy;
use super::network::Network;
use super::plan::piece_elems;
use super::shape::Collective::{self, *};
use super::step::SCRATCH_BYTES;
use super::topology::{LinkCost, Topology};

/// The rate of the work that reducing adds to receiving.
const REDUCE_BYTES_PER_NS: f64 = 32.0;
/// The rate of a copy within one rank.
const COPY_BYTES_PER_NS: f64 = 16.0;
/// A typical chunk: what must arrive before anything can be reduced or forwarded.
const CHUNK_BYTES: f64 = 65536.0;
/// How much longer bytes take when they go beyond a neighbour, or outgrow the cache on their way.
const SCATTERED: f64 = 1.05;

/// The rate at which a core reduces what it has just taken from a socket, and stores the result.
const SOCKET_REDUCE_BYTES_PER_NS: f64 = 4.0;
/// A gathered vector of this size does not stay in a typical cache.
const CACHE_BYTES: f64 = (4 << 20) as f64;
/// How much less time its bytes then take if none is forwarded, and so all can bypass the cache.
const STREAMED: f64 = 0.8;

/// A group of ranks that all send at once over one kind of link.
#[derive(Clone, Copy)]
struct Net {
    size: u32,
    link: LinkCost,
    /// The CPU moves the bytes, so it cannot reduce one chunk while the next arrives.
    shared_memory: bool,
    /// The bytes that a partial result takes for each byte of input.
    widening: f64,
}

impl Net {
    fn inside(topology: &Topology, widening: f64) -> Net {
        Net { size: topology.largest_node, link: topology.local, shared_memory: true, widening }
    }

    /// `size` ranks, of which `senders` on each node share its link.
    fn across(topology: &Topology, size: u32, senders: u32, widening: f64) -> Net {
        let bytes_per_ns = topology.remote.bytes_per_ns / f64::from(senders);
        Net {
            size,
            link: LinkCost { bytes_per_ns, ..topology.remote },
            shared_memory: false,
            widening,
        }
    }

    fn flat(topology: &Topology, widening: f64) -> Net {
        match topology.nodes() {
            1 => Net::inside(topology, widening),
            _ => Net::across(topology, topology.size(), topology.largest_node, widening),
        }
    }

    /// A ring in node order has its average hop's latency and its slowest hop's rate.
    fn ring(topology: &Topology, widening: f64) -> Net {
        if topology.nodes() == 1 {
            return Net::inside(topology, widening);
        }
        let mut net = Net::across(topology, topology.size(), 1, widening);
        if topology.largest_node > 1 {
            let remote = f64::from(topology.nodes()) / net.ranks();
            let local = topology.local;
            net.link.latency_ns = remote * net.link.latency_ns + (1.0 - remote) * local.latency_ns;
            net.link.bytes_per_ns = net.link.bytes_per_ns.min(local.bytes_per_ns);
        }
        net
    }

    fn ranks(self) -> f64 {
        self.size.into()
    }

    fn depth(self) -> f64 {
        depth(self.size).into()
    }

    /// The wait for a message that does not grow with its length.
    fn delay(self, bytes: f64) -> f64 {
        self.link.latency_ns * if bytes > self.link.eager_bytes as f64 { 2.0 } else { 1.0 }
    }

    /// The time for which a message keeps the link or the CPU busy.
    fn busy(self, bytes: f64, reduced: bool) -> f64 {
        let exposed = if self.shared_memory { bytes } else { bytes.min(CHUNK_BYTES) };
        let reducing = if reduced { exposed / REDUCE_BYTES_PER_NS } else { 0.0 };
        self.link.message_ns + bytes * SCATTERED / self.link.bytes_per_ns + reducing
    }

    fn message(self, bytes: f64, reduced: bool) -> f64 {
        self.delay(bytes) + self.busy(bytes, reduced)
    }

    /// The same for a message of a steady stream, in which each chunk overlaps the next.
    fn streamed(self, bytes: f64, reduced: bool) -> f64 {
        let reducing =
            if reduced && self.shared_memory { bytes / REDUCE_BYTES_PER_NS } else { 0.0 };
        self.link.message_ns + bytes / self.link.bytes_per_ns + reducing
    }

    /// The time until the receiver can start to forward a message.
    fn hop(self, bytes: f64, reduced: bool) -> f64 {
        self.delay(bytes) + self.busy(bytes.min(CHUNK_BYTES), reduced)
    }

    /// The size of a message of partial results. The first of two ranks' is a plain contribution.
    fn on_wire(self, bytes: f64, reduced: bool) -> f64 {
        if reduced && self.size > 2 { bytes * self.widening } else { bytes }
    }

    fn barrier(self) -> f64 {
        self.binomial(0.0, false)
    }

    fn binomial(self, bytes: f64, reduced: bool) -> f64 {
        self.depth() * self.message(self.on_wire(bytes, reduced), reduced)
    }

    fn radix_four(self, bytes: f64) -> f64 {
        let rounds = depth(self.size);
        f64::from(rounds / 2) * (self.delay(bytes) + 3.0 * self.busy(bytes, false))
            + f64::from(rounds % 2) * self.message(bytes, false)
    }

    /// What the pairs of the fixed tree add when the size is not a power of two.
    fn pairing(self, bytes: f64) -> f64 {
        let both_ways = self.message(bytes, true) + self.message(bytes, false);
        if self.size.is_power_of_two() { 0.0 } else { both_ways }
    }

    fn doubling(self, bytes: f64) -> f64 {
        let round = self.message(self.on_wire(bytes, true), true);
        f64::from(self.size.ilog2()) * round + self.pairing(bytes)
    }

    fn halving(self, bytes: f64) -> f64 {
        let seated = Net { size: 1 << self.size.ilog2(), ..self };
        seated.log_phase(bytes, true) + seated.log_phase(bytes, false) + self.pairing(bytes)
    }

    /// A reduce-scatter or allgather with one message in each round.
    fn log_phase(self, bytes: f64, reduced: bool) -> f64 {
        let block = self.on_wire(bytes, reduced) / self.ranks();
        rounds(self.size)
            .map(|(skip, reach)| self.message(block * f64::from(reach - skip), reduced))
            .sum()
    }

    fn circulant(self, bytes: f64, reduced: bool) -> f64 {
        let wrapped = if self.size > 3 { self.link.message_ns } else { 0.0 };
        let odd_block = if reduced { f64::from(self.size % 2) * bytes / self.ranks() } else { 0.0 };
        self.log_phase(bytes, reduced) + wrapped + odd_block / COPY_BYTES_PER_NS
    }

    /// A reduce-scatter or allgather round the ring.
    fn ring_phase(self, bytes: f64, reduced: bool) -> f64 {
        let block = self.on_wire(bytes, reduced) / self.ranks();
        (self.ranks() - 1.0) * self.streamed(block, reduced).max(self.hop(block, reduced))
    }

    fn chain(self, bytes: f64, reduced: bool) -> f64 {
        let bytes = self.on_wire(bytes, reduced);
        let rest = self.streamed((bytes - CHUNK_BYTES).max(0.0), reduced);
        (self.ranks() - 1.0) * self.hop(bytes, reduced) + rest
    }

    fn tree_phase(self, bytes: f64, reduced: bool) -> f64 {
        let half = self.on_wire(bytes, reduced) / 2.0;
        let level = self.hop(half, reduced) + self.busy(half.min(CHUNK_BYTES), reduced);
        self.depth() * level + 2.0 * self.busy((half - CHUNK_BYTES).max(0.0), reduced)
    }

    /// A message of `bytes` to or from every peer.
    fn direct(self, bytes: f64, reduced: bool) -> f64 {
        // In the fixed tree, every other operand waits in scratch for its sibling.
        let parked = if reduced { f64::from((self.size / 2).saturating_sub(1)) } else { 0.0 };
        self.delay(bytes)
            + (self.ranks() - 1.0) * self.busy(bytes, reduced)
            + parked * bytes / COPY_BYTES_PER_NS
    }
}

/// Whether a k-nomial broadcast of `bytes` is faster with radix 4 than with 2.
pub(super) fn prefers_radix_four(topology: &Topology, bytes: u64) -> bool {
    if let Some(network) = Network::of(topology, 1.0) {
        return network.prefers_radix_four(bytes as f64);
    }
    let net = Net::flat(topology, 1.0);
    net.radix_four(bytes as f64) < net.binomial(bytes as f64, false)
}

/// Whether the model follows the schedules closely enough to say at which byte the best one changes.
pub(super) fn is_close(topology: &Topology) -> bool {
    Network::of(topology, 1.0).is_some()
}

/// The modelled time of a call on a whole vector of `bytes`, by an algorithm that serves it.
pub(super) fn estimate(
    topology: &Topology,
    algorithm: Algorithm,
    collective: Collective,
    bytes: u64,
    wide: bool,
) -> f64 {
    // Recursive doubling reduces the whole vector in each round, and the others under once in all.
    let ranks = f64::from(topology.size());
    let is_exposed =
        algorithm == RecursiveDoubling && topology.nodes() > 1 && topology.remote.is_driven_by_cpu;
    let surplus =
        if is_exposed { f64::from(topology.size().ilog2()) - 1.0 + 1.0 / ranks } else { 0.0 };
    transfers(topology, algorithm, collective, bytes, wide)
        + surplus * bytes as f64 / SOCKET_REDUCE_BYTES_PER_NS
}

fn transfers(
    topology: &Topology,
    algorithm: Algorithm,
    collective: Collective,
    bytes: u64,
    wide: bool,
) -> f64 {
    let widening = if wide { 2.0 } else { 1.0 };
    let (flat, ring) = (Net::flat(topology, widening), Net::ring(topology, widening));
    let piece = piece_elems(algorithm, topology, SCRATCH_BYTES);
    let network = Network::of(topology, widening);
    let exact =
        network.and_then(|it| it.estimate(algorithm, collective, bytes, piece >> u32::from(wide)));
    if let Some(time) = exact {
        return time;
    }
    let (bytes, ranks, reduced) = (bytes as f64, flat.ranks(), collective.reduces());
    let piece = piece as f64 / widening;
    // Passes overlap little where they are worth taking, so each is charged in full.
    let passes = |pieces: f64| (bytes / (piece * pieces)).ceil().max(1.0);
    let in_passes =
        |pieces, cost: &dyn Fn(f64) -> f64| passes(pieces) * cost(bytes / passes(pieces));
    let kept = match collective {
        Reduce => bytes / COPY_BYTES_PER_NS,
        ReduceScatter | ReduceScatterV => bytes / ranks / COPY_BYTES_PER_NS,
        _ => 0.0,
    };

    match (algorithm, collective) {
        (Hierarchical, _) => hierarchical(topology, collective, bytes, passes(1.0), widening),
        (HierarchicalSliced, _) => {
            let lanes = hierarchy::lanes(topology);
            let node = Net::inside(topology, widening);
            let lane = Net::across(topology, topology.nodes(), lanes, widening);
            // The ranks beyond the smallest node's add whole slices to the lanes' work.
            let crowding = node.depth() / f64::from(depth(lanes).max(1));
            in_passes(lanes.into(), &|bytes| {
                let phase = |reduced| {
                    node.circulant(bytes * crowding, reduced)
                        + lane.circulant(bytes / f64::from(lanes), reduced)
                };
                phase(true) + phase(false)
            })
        }
        (RecursiveDoubling, _) => in_passes(1.0, &|bytes| flat.doubling(bytes)) + kept,
        (HalvingDoubling, _) => in_passes(1.0, &|bytes| flat.halving(bytes)) + kept,
        (Ring, Broadcast | Reduce) => flat.barrier().max(ring.chain(bytes, reduced)),
        (Ring, AllReduce) => {
            let both = |bytes| ring.ring_phase(bytes, true) + ring.ring_phase(bytes, false);
            in_passes(ranks, &both)
        }
        (Ring, _) => in_passes(ranks, &|bytes| ring.ring_phase(bytes, reduced)),
        (Circulant, AllReduce) => {
            in_passes(ranks, &|bytes| flat.circulant(bytes, true) + flat.circulant(bytes, false))
        }
        (Circulant, AllGather | AllGatherV) => flat.circulant(bytes, false),
        (Circulant, _) => {
            // The pieces of several passes lie apart, and each is a message in the first round.
            let apart = if passes(ranks) > 1.0 { ranks / 2.0 * flat.link.message_ns } else { 0.0 };
            in_passes(ranks, &|bytes| flat.circulant(bytes, true) + apart)
        }
        (DoubleTree, _) => flat.tree_phase(bytes, true) + flat.tree_phase(bytes, false),
        (OneShot, AllReduce) => in_passes(1.0, &|bytes| flat.direct(bytes, true)),
        (OneShot, Broadcast) => flat.barrier().max(flat.direct(bytes, false)),
        (OneShot, Gather | Scatter) => flat.barrier().max(flat.direct(bytes / ranks, false)),
        (OneShot, AllGather | AllGatherV) if bytes >= CACHE_BYTES && ranks > 2.0 => {
            STREAMED * in_passes(ranks, &|bytes| flat.direct(bytes / ranks, false))
        }
        (OneShot, _) => in_passes(ranks, &|bytes| flat.direct(bytes / ranks, reduced)),
        (TwoShot, _) => in_passes(ranks, &|bytes| {
            flat.direct(bytes / ranks, true) + flat.direct(bytes / ranks, false)
        }),
        (Knomial, Broadcast) => {
            flat.barrier().max(flat.binomial(bytes, false).min(flat.radix_four(bytes)))
        }
        (Knomial, _) => {
            // Relays overlap the root's own transfers, unless the same cores must do both.
            let relayed =
                if flat.shared_memory { (flat.depth() - 1.0).max(0.0) / 2.0 } else { 0.0 };
            flat.barrier() + flat.log_phase(bytes, false) + relayed * bytes / COPY_BYTES_PER_NS
        }
        (ScatterAllGather, _) => flat.log_phase(bytes, false) + flat.circulant(bytes, false),
        (Pairwise, _) => flat.direct(bytes / ranks, false),
        (Dissemination, _) => flat.barrier(),
        // A tree's time is in its offer.
        (Aggregation, _) => f64::INFINITY,
    }
}

/// The time of a call that uses a single lane.
fn hierarchical(
    topology: &Topology,
    collective: Collective,
    bytes: f64,
    passes: f64,
    widening: f64,
) -> f64 {
    let node = Net::inside(topology, widening);
    let lane = Net::across(topology, topology.nodes(), 1, widening);
    let barrier = 2.0 * node.barrier() + lane.barrier();
    let shards = node.direct(bytes / f64::from(topology.size()), false);
    // Shards that are neighbours on a node but not in the vector travel as separate messages.
    let apart = f64::from(topology.runs - 1) * lane.link.message_ns;
    match collective {
        AllReduce => {
            let bytes = bytes / passes;
            passes
                * (node.binomial(bytes, true) + lane.doubling(bytes) + node.binomial(bytes, false))
        }
        ReduceScatter | ReduceScatterV => {
            node.binomial(bytes, true) + lane.circulant(bytes, true) + apart / 2.0 + shards
        }
        AllGather | AllGatherV => {
            shards + lane.circulant(bytes, false) + apart + node.binomial(bytes, false)
        }
        Broadcast => node.barrier() + lane.binomial(bytes, false) + node.binomial(bytes, false),
        _ => barrier,
    }
}
