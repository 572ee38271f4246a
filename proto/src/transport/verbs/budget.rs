//! How much locked memory the link must keep free for connections, which are made on first use.
//!
//! Soft-RoCE pins only registered memory. mlx5 pins its queues too, so they are counted at its sizes.

use super::adapter::COMPLETIONS_PER_PAIR;
use super::pool::Pool;
use super::wire::box_bytes;
use crate::limits::verbs::{
    EAGER_SLOTS, INLINE_BYTES, MIN_SLOT_BYTES, PAIRS_PER_CQ, RECV_DEPTH, SEND_DEPTH,
};

/// A rank that has no room for this many connections does not use its NICs.
const LEAST_CONNECTIONS: usize = 4;
/// The pool and the regions give way to this many more.
const SPARE_CONNECTIONS: usize = 8;

const CQ_BYTES: usize = 64 * (PAIRS_PER_CQ * COMPLETIONS_PER_PAIR + 1).next_power_of_two() as usize;
/// A send request has 196 bytes besides its inline data, and a receive request takes 16.
const PAIR_BYTES: usize = (SEND_DEPTH * (196 + INLINE_BYTES).next_multiple_of(64))
    .next_power_of_two() as usize
    + 16 * RECV_DEPTH as usize;

/// What a rank needs to use this many NICs. Each is charged for the pool again.
pub(super) fn least_bytes(nics: usize) -> usize {
    nics * pages(Pool::bytes(MIN_SLOT_BYTES)) + connections_bytes(LEAST_CONNECTIONS, nics, nics)
}

/// What pinning anything else must leave free, if each connection has `queue_pairs` queue pairs.
pub(super) fn headroom_bytes(nics: usize, queue_pairs: usize) -> usize {
    connections_bytes(SPARE_CONNECTIONS, nics, queue_pairs)
}

fn connections_bytes(connections: usize, nics: usize, queue_pairs: usize) -> usize {
    let queues_per_nic = (connections * queue_pairs.div_ceil(nics)).div_ceil(PAIRS_PER_CQ as usize);
    // The doorbell records of a queue and its queue pairs fit one more page.
    nics * queues_per_nic * pages(CQ_BYTES + 1)
        + connections * (nics * pages(2 * box_bytes(EAGER_SLOTS)) + queue_pairs * pages(PAIR_BYTES))
}

/// Rounds up to whole pages, which have 64 KiB on some Arm hosts.
fn pages(bytes: usize) -> usize {
    // SAFETY: the call touches no memory.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    bytes.next_multiple_of(usize::try_from(page_bytes).unwrap_or(4096))
}
