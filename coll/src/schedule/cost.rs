//! The latency and bandwidth model that ranks the algorithms. Groups with one rank on each node have
//! a closer one, in `network`. Each algorithm's formula is in its own file.
//!
//! Every rank must choose the same algorithm, so the formulas use only the floating-point
//! operations whose results IEEE 754 defines exactly. Times are in nanoseconds.

use super::group::{depth, rounds};
use super::shape::Collective;
use super::topology::{LinkCost, Topology};
use super::tree::TreeModel;

/// How fast a rank reduces, counting only the time that this adds to a plain receive.
const REDUCE_BYTES_PER_NS: f64 = 32.0;
/// The rate of a copy within one rank.
pub(super) const COPY_BYTES_PER_NS: f64 = 16.0;
/// The size of a typical chunk, all of which must arrive before any is reduced or forwarded.
pub(super) const CHUNK_BYTES: f64 = 65536.0;
/// The factor by which a transfer is slower if it goes to a rank other than a ring neighbour, or
/// does not stay in the cache.
const SCATTERED: f64 = 1.05;

/// A call whose cost is to be estimated.
#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub(super) topology: &'a Topology,
    pub(super) collective: Collective,
    /// The size of the whole vector.
    pub(super) bytes: u64,
    /// A partial result takes twice the bytes of a contribution.
    pub(super) wide: bool,
    /// The aggregation tree, if that can serve the call.
    pub(super) tree_model: Option<&'a TreeModel>,
    /// The bytes of scratch that one of the algorithm's pieces takes. `Method::estimate` sets it.
    pub(super) scratch_piece_bytes: u64,
}

impl<'a> Case<'a> {
    /// A call that no tree serves, and whose partial results are not wide.
    pub(super) fn new(topology: &'a Topology, collective: Collective, bytes: u64) -> Self {
        Case { topology, collective, bytes, wide: false, tree_model: None, scratch_piece_bytes: 0 }
    }

    /// The size of the whole vector, for use in formulas.
    pub(super) fn whole(&self) -> f64 {
        self.bytes as f64
    }

    pub(super) fn widening(&self) -> f64 {
        if self.wide { 2.0 } else { 1.0 }
    }

    /// The bytes of input that one of the algorithm's pieces covers.
    pub(super) fn piece_bytes(&self) -> u64 {
        self.scratch_piece_bytes >> u32::from(self.wide)
    }

    /// How many passes there are, if each holds this many pieces.
    pub(super) fn passes(&self, pieces: u32) -> f64 {
        let piece = self.scratch_piece_bytes as f64 / self.widening();
        (self.whole() / (piece * f64::from(pieces))).ceil().max(1.0)
    }

    /// The total time of those passes, where `cost` gives the time of one pass from its bytes. At
    /// the sizes that need several passes they overlap little, so each is charged in full.
    pub(super) fn in_passes(&self, pieces: u32, cost: impl Fn(f64) -> f64) -> f64 {
        let passes = self.passes(pieces);
        passes * cost(self.whole() / passes)
    }
}

/// A group of ranks that all send at once over one kind of link.
#[derive(Clone, Copy)]
pub(super) struct Net {
    pub(super) size: u32,
    pub(super) link: LinkCost,
    /// The CPU moves the bytes, so it cannot reduce one chunk while the next arrives.
    pub(super) shared_memory: bool,
    /// The bytes that a partial result takes for each byte of input.
    pub(super) widening: f64,
}

impl Net {
    /// The ranks of the largest node, over shared memory.
    pub(super) fn inside(case: &Case) -> Net {
        let (topology, widening) = (case.topology, case.widening());
        Net { size: topology.largest_node(), link: topology.local(), shared_memory: true, widening }
    }

    /// `size` ranks, of which `senders` on each node share its link.
    pub(super) fn across(case: &Case, size: u32, senders: u32) -> Net {
        let remote = case.topology.remote();
        let link = LinkCost { bytes_per_ns: remote.bytes_per_ns / f64::from(senders), ..remote };
        Net { size, link, shared_memory: false, widening: case.widening() }
    }

    /// All ranks, for an algorithm that ignores their placement.
    pub(super) fn flat(case: &Case) -> Net {
        match case.topology.nodes() {
            1 => Net::inside(case),
            _ => Net::across(case, case.topology.size(), case.topology.largest_node()),
        }
    }

    /// All ranks in a ring that goes node by node. It has the average latency of its hops, and the
    /// bandwidth of the slowest.
    pub(super) fn ring(case: &Case) -> Net {
        let topology = case.topology;
        if topology.nodes() == 1 {
            return Net::inside(case);
        }
        let mut net = Net::across(case, topology.size(), 1);
        if topology.largest_node() > 1 {
            let remote = f64::from(topology.nodes()) / net.ranks();
            let local = topology.local();
            net.link.latency_ns = remote * net.link.latency_ns + (1.0 - remote) * local.latency_ns;
            net.link.bytes_per_ns = net.link.bytes_per_ns.min(local.bytes_per_ns);
        }
        net
    }

    pub(super) fn ranks(self) -> f64 {
        self.size.into()
    }

    pub(super) fn depth(self) -> f64 {
        depth(self.size).into()
    }

    /// The latency of a message, including the wait for a grant if it is too long to be eager.
    pub(super) fn delay(self, bytes: f64) -> f64 {
        self.link.latency_ns * if bytes > self.link.eager_bytes as f64 { 2.0 } else { 1.0 }
    }

    /// The time for which a message keeps the link or the CPU busy.
    pub(super) fn busy(self, bytes: f64, reduced: bool) -> f64 {
        let exposed = if self.shared_memory { bytes } else { bytes.min(CHUNK_BYTES) };
        let reducing = if reduced { exposed / REDUCE_BYTES_PER_NS } else { 0.0 };
        self.link.message_ns + bytes * SCATTERED / self.link.bytes_per_ns + reducing
    }

    pub(super) fn message(self, bytes: f64, reduced: bool) -> f64 {
        self.delay(bytes) + self.busy(bytes, reduced)
    }

    /// Like `busy`, for a message in a steady stream, in which each chunk overlaps the next.
    pub(super) fn streamed(self, bytes: f64, reduced: bool) -> f64 {
        let reducing =
            if reduced && self.shared_memory { bytes / REDUCE_BYTES_PER_NS } else { 0.0 };
        self.link.message_ns + bytes / self.link.bytes_per_ns + reducing
    }

    /// The time until the receiver can start to forward a message.
    pub(super) fn hop(self, bytes: f64, reduced: bool) -> f64 {
        self.delay(bytes) + self.busy(bytes.min(CHUNK_BYTES), reduced)
    }

    /// The size of a message once its elements have been widened to partial results. With two ranks
    /// only input elements are sent, so nothing is widened.
    pub(super) fn on_wire(self, bytes: f64, reduced: bool) -> f64 {
        if reduced && self.size > 2 { bytes * self.widening } else { bytes }
    }

    pub(super) fn barrier(self) -> f64 {
        self.binomial(0.0, false)
    }

    pub(super) fn binomial(self, bytes: f64, reduced: bool) -> f64 {
        self.depth() * self.message(self.on_wire(bytes, reduced), reduced)
    }

    /// The time of a reduce-scatter or an allgather that sends one message in each round.
    pub(super) fn log_phase(self, bytes: f64, reduced: bool) -> f64 {
        let block = self.on_wire(bytes, reduced) / self.ranks();
        rounds(self.size)
            .map(|(skip, reach)| self.message(block * f64::from(reach - skip), reduced))
            .sum()
    }

    /// The time to exchange a message of `bytes` with every peer.
    pub(super) fn direct(self, bytes: f64, reduced: bool) -> f64 {
        // In the fixed tree, every second operand is first copied to scratch, where it waits for
        // the one that it is added to.
        let parked = if reduced { f64::from((self.size / 2).saturating_sub(1)) } else { 0.0 };
        self.delay(bytes)
            + (self.ranks() - 1.0) * self.busy(bytes, reduced)
            + parked * bytes / COPY_BYTES_PER_NS
    }
}
