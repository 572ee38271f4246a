//! The model for groups in which every rank is a node of its own.
//!
//! There the NIC moves the bytes while the rank reduces, and grants go out at the start of a call,
//! so a round costs one latency, or its bytes if those take longer. A rank's messages to different
//! peers take turns on its link. The broadcasts' formulas follow those turns; what the other
//! schedules lose to them is in their files' constants, fitted to `ringspan sim` for 2 to 100 ranks.
//!
//! Like `cost`, this uses only operations that IEEE 754 defines to the bit. Times are nanoseconds.

use super::cost::Case;
use super::group::{depth, rounds};
use super::topology::{LinkCost, Topology};

/// What must arrive before any of it can be reduced or forwarded.
pub(super) const CHUNK_BYTES: f64 = 131_072.0;
/// How much one message sends before the next that shares its link has a turn.
pub(super) const TURN_BYTES: f64 = 65_536.0;

/// Ranks that all send at once, each over a link of its own.
#[derive(Clone, Copy)]
pub(super) struct Network {
    pub(super) size: u32,
    pub(super) link: LinkCost,
    /// The bytes that a partial result takes for each byte of input.
    pub(super) widening: f64,
}

/// How a call falls into passes.
pub(super) struct Passes {
    pub(super) count: f64,
    /// The most of the vector that one can take.
    pub(super) window_bytes: u64,
    /// The bytes of each, as contributions and as partial results.
    pub(super) plain: f64,
    pub(super) partial: f64,
}

impl Network {
    /// Whether there are several nodes, with one rank each. The model then follows the schedules
    /// closely enough to say at which byte the best one changes.
    pub(super) fn models(topology: &Topology) -> bool {
        topology.size() > 1 && topology.largest_node == 1
    }

    pub(super) fn of(case: &Case) -> Option<Network> {
        let (size, link) = (case.topology.size(), case.topology.remote);
        // The first of two ranks' partial results is a plain contribution.
        let widening = if size > 2 { case.widening() } else { 1.0 };
        Network::models(case.topology).then_some(Network { size, link, widening })
    }

    /// The passes of a call, if each holds this many pieces.
    pub(super) fn passes(self, case: &Case, pieces: u32) -> Passes {
        let window_bytes = case.piece_bytes().saturating_mul(pieces.into());
        // Rounding up many passes would only make near ties change hands at each one.
        let windows = case.whole() / window_bytes as f64;
        let count = if windows > 2.0 { windows } else { windows.ceil().max(1.0) };
        let plain = case.whole() / count;
        let partial = if case.collective.reduces() { plain * self.widening } else { plain };
        Passes { count, window_bytes, plain, partial }
    }

    fn depth(self) -> f64 {
        depth(self.size).into()
    }

    /// One if two of the rounds do not wait for each other, as in a group of at most three quarters
    /// of a power of two, and otherwise zero.
    pub(super) fn spared_rounds(self) -> f64 {
        f64::from(u8::from(4 * u64::from(self.size) <= 3 << depth(self.size)))
    }

    /// The time for which a message occupies the link.
    pub(super) fn wire(self, bytes: f64) -> f64 {
        self.link.message_ns + bytes / self.link.bytes_per_ns
    }

    /// The time until the receiver can start to forward a message.
    pub(super) fn hop(self, bytes: f64) -> f64 {
        self.link.latency_ns + self.wire(bytes.min(CHUNK_BYTES))
    }

    /// The time of a message that the next one waits for, chunk by chunk.
    pub(super) fn round(self, bytes: f64, loss: f64) -> f64 {
        let lost = loss * (bytes - CHUNK_BYTES).max(0.0) / self.link.bytes_per_ns;
        self.hop(bytes).max(self.wire(bytes)) + lost
    }

    /// What a call's first message waits for its grant, or its last for its acknowledgement.
    pub(super) fn edge(self, bytes: f64) -> f64 {
        if bytes > self.link.eager_bytes as f64 { self.link.latency_ns } else { 0.0 }
    }

    pub(super) fn barrier(self) -> f64 {
        self.depth() * self.hop(0.0)
    }

    /// The messages of a reduce-scatter or allgather that has one in each round.
    pub(super) fn messages(self, bytes: f64) -> impl Iterator<Item = f64> {
        let block = bytes / f64::from(self.size);
        rounds(self.size).map(move |(skip, reach)| block * f64::from(reach - skip))
    }

    pub(super) fn log_phase(self, bytes: f64, loss: f64) -> f64 {
        self.messages(bytes).map(|message| self.round(message, loss)).sum()
    }
}
