//! An event for each chunk, at the trace level, from which a subscriber can draw a timeline.

use std::time::Instant;

use ringspan_proto::Peer;
use tracing::level_filters::LevelFilter;

/// When some work on a chunk began, if anybody may want to know.
#[derive(Clone, Copy)]
pub(super) struct Began(Option<Instant>);

pub(super) fn is_wanted() -> bool {
    LevelFilter::TRACE <= tracing::level_filters::STATIC_MAX_LEVEL
        && LevelFilter::TRACE <= LevelFilter::current()
}

impl Began {
    #[inline(always)]
    pub(super) fn now(is_wanted: bool) -> Began {
        Began(is_wanted.then(Instant::now))
    }

    /// `work` is `send`, `receive`, `reduce` or `local`; the last has no peer, and a tree is not named.
    #[inline(always)]
    pub(super) fn end(self, work: &'static str, peer: Option<Peer>, bytes: u64) {
        if let Some(began) = self.0 {
            emit(began, work, peer, bytes);
        }
    }
}

#[cold]
fn emit(began: Instant, work: &'static str, peer: Option<Peer>, bytes: u64) {
    let nanos = u64::try_from(began.elapsed().as_nanos()).unwrap_or(u64::MAX);
    let peer = peer.and_then(Peer::rank);
    tracing::trace!(target: "ringspan::chunk", work, peer, bytes, nanos);
}
