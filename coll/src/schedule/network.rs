//! The close cost model, for groups that have one rank on each node.
//!
//! In such a group the NIC moves the bytes while the rank reduces, and grants go out at the start
//! of a call. A round therefore costs one latency, or the time of its bytes on the wire if that is
//! longer. A rank's messages to different peers take turns on its link. The formulas for broadcasts
//! model those turns one by one. The other algorithms account for them with constants in their own
//! files, which were fitted to `ringspan sim` for 2 to 100 ranks.
//!
//! Like `cost`, this uses only operations that IEEE 754 defines to the bit. Times are nanoseconds.

use super::cost::Case;
use super::group::{depth, rounds};
use super::topology::{LinkCost, Topology};

/// This many bytes of a message must arrive before any can be reduced or forwarded.
pub(super) const NETWORK_CHUNK_BYTES: f64 = 131_072.0;
/// When messages share a link, each sends this many bytes before the next has its turn.
pub(super) const TURN_BYTES: f64 = 65_536.0;

/// Ranks that all send at once, each over a link of its own.
#[derive(Clone, Copy)]
pub(super) struct Network {
    pub(super) size: u32,
    pub(super) link: LinkCost,
    /// The bytes that a partial result takes for each byte of input.
    pub(super) widening: f64,
}

/// How a call is divided into passes.
pub(super) struct Passes {
    pub(super) count: f64,
    /// The most bytes of the vector that one pass can cover.
    pub(super) window_bytes: u64,
    /// The bytes in each pass, counted as input elements.
    pub(super) plain: f64,
    /// The bytes in each pass, counted as partial results, which may be wider.
    pub(super) partial: f64,
}

impl Network {
    /// Whether this model applies, which needs several nodes with one rank each. It is then
    /// accurate enough to say at which byte the best algorithm changes.
    pub(super) fn models(topology: &Topology) -> bool {
        topology.size() > 1 && topology.largest_node() == 1
    }

    pub(super) fn of(case: &Case) -> Option<Network> {
        let (size, link) = (case.topology.size(), case.topology.remote());
        // With two ranks, only input elements are sent, and never a partial result.
        let widening = if size > 2 { case.widening() } else { 1.0 };
        Network::models(case.topology).then_some(Network { size, link, widening })
    }

    /// Divides a call into passes that each hold `pieces` pieces.
    pub(super) fn passes(self, case: &Case, pieces: u32) -> Passes {
        let window_bytes = case.piece_bytes().saturating_mul(pieces.into());
        // Beyond two passes the count stays fractional. If it were rounded up, two algorithms of
        // nearly equal cost would swap places at every additional pass.
        let windows = case.whole() / window_bytes as f64;
        let count = if windows > 2.0 { windows } else { windows.ceil().max(1.0) };
        let plain = case.whole() / count;
        let partial = if case.collective.reduces() { plain * self.widening } else { plain };
        Passes { count, window_bytes, plain, partial }
    }

    fn depth(self) -> f64 {
        depth(self.size).into()
    }

    /// The number of rounds whose latency is hidden. It is one in a group of at most three quarters
    /// of a power of two, where two of the rounds do not wait for each other, and otherwise zero.
    pub(super) fn spared_rounds(self) -> f64 {
        f64::from(u8::from(4 * u64::from(self.size) <= 3 << depth(self.size)))
    }

    /// The time for which a message occupies the link.
    pub(super) fn wire(self, bytes: f64) -> f64 {
        self.link.message_ns + bytes / self.link.bytes_per_ns
    }

    /// The time until the receiver can start to forward a message.
    pub(super) fn hop(self, bytes: f64) -> f64 {
        self.link.latency_ns + self.wire(bytes.min(NETWORK_CHUNK_BYTES))
    }

    /// The time of a round, whose message the next round forwards chunk by chunk. `loss` is the
    /// fraction by which contention slows the bytes after the first chunk.
    pub(super) fn round(self, bytes: f64, loss: f64) -> f64 {
        let lost = loss * (bytes - NETWORK_CHUNK_BYTES).max(0.0) / self.link.bytes_per_ns;
        self.hop(bytes).max(self.wire(bytes)) + lost
    }

    /// The extra latency at either end of a call whose messages are too long to be eager: the first
    /// message waits for its grant, and the last for its acknowledgement.
    pub(super) fn edge(self, bytes: f64) -> f64 {
        if bytes > self.link.eager_bytes as f64 { self.link.latency_ns } else { 0.0 }
    }

    pub(super) fn barrier(self) -> f64 {
        self.depth() * self.hop(0.0)
    }

    /// The message sizes of a reduce-scatter or an allgather that sends one message in each round.
    pub(super) fn messages(self, bytes: f64) -> impl Iterator<Item = f64> {
        let block = bytes / f64::from(self.size);
        rounds(self.size).map(move |(skip, reach)| block * f64::from(reach - skip))
    }

    /// The time of such a reduce-scatter or allgather.
    pub(super) fn log_phase(self, bytes: f64, loss: f64) -> f64 {
        self.messages(bytes).map(|message| self.round(message, loss)).sum()
    }
}
