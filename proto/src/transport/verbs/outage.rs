//! The history of one connection's repairs: how long to go on trying, and what to tell the user.

use std::time::Duration;

use crate::Peer;

/// A queue pair that is owed a completion for this long is taken for lost. The NIC's own retries take
/// several seconds. A false alarm costs only a repair.
const SILENCE_TIME: Duration = Duration::from_millis(600);
/// How soon a path that is silent, though its ports are up, is tried again. Each try interrupts the
/// connection for a moment, so the time doubles, up to 128 s.
const RETRY_TIME: Duration = Duration::from_secs(1);
const MOST_RETRY_DOUBLINGS: u32 = 7;

#[derive(Default)]
pub(super) struct Outage {
    /// Why this end has begun a repair, until the user has been warned.
    cause: Option<String>,
    is_announced: bool,
    /// The latest attempt that has come to nothing, and whether `poll_expiry` has yet to see it.
    setback: Option<String>,
    has_news: bool,
    /// The time of the first such attempt.
    since: Option<Duration>,
    /// Where the unsent data began at the last repair, and how many repairs in a row found it there.
    backlog: Option<(u8, u64)>,
    fruitless_repairs: u32,
    retry_time: Option<Duration>,
    retries: u32,
    /// How many attempts have come to nothing since the connection was last ready.
    setbacks: u8,
    /// Whether the last epoch got as far as sending.
    was_ready: bool,
}

impl Outage {
    pub(super) fn begin(&mut self, cause: String) {
        self.cause.get_or_insert(cause);
    }

    /// Warns once the peer has answered. Requests to a peer that has finished and left fail too, and
    /// that is no news.
    pub(super) fn warn(&mut self, peer: Peer) {
        if let Some(cause) = self.cause.take().filter(|_| !self.is_announced) {
            tracing::warn!("the link to {peer} has failed, and is being repaired: {cause}");
            self.is_announced = true;
        }
    }

    /// Takes note of what the peer lacks at the start of an epoch.
    pub(super) fn note_backlog(&mut self, backlog: Option<(u8, u64)>) {
        if !std::mem::take(&mut self.was_ready) {
            self.backlog = backlog;
        } else if backlog.is_some() && std::mem::replace(&mut self.backlog, backlog) == backlog {
            self.fruitless_repairs += 1;
            self.setback = Some("its ports answer a probe, but no data gets through".to_owned());
            self.has_news = true;
        } else {
            self.backlog = backlog;
            self.fruitless_repairs = 0;
            self.since = None;
        }
    }

    pub(super) fn note_setback(&mut self, reason: String) {
        self.setback = Some(reason);
        self.has_news = true;
        self.setbacks = self.setbacks.checked_add(1).unwrap_or(1);
    }

    pub(super) fn setback(&self) -> Option<&str> {
        self.setback.as_deref()
    }

    pub(super) fn setbacks(&self) -> u8 {
        self.setbacks
    }

    pub(super) fn has_news(&self) -> bool {
        self.has_news
    }

    /// The reason to give up, once attempts have come to nothing for `timeout`. The time that a peer
    /// takes to answer is not judged here: a rank that is stopped or gone is no failure of a link.
    pub(super) fn poll_expiry(&mut self, now: Duration, timeout: Duration) -> Option<String> {
        let setback = self.setback.as_ref().filter(|_| std::mem::take(&mut self.has_news))?;
        let waited = now.saturating_sub(*self.since.get_or_insert(now));
        (waited >= timeout).then(|| {
            format!("{setback}; it has not come back in {timeout:?} (RINGSPAN_LINK_TIMEOUT)")
        })
    }

    /// Takes note that the connection is ready, on the paths that `describe` names. It `is_whole` if
    /// it lacks none.
    pub(super) fn end(&mut self, peer: Peer, is_whole: bool, describe: impl FnOnce() -> String) {
        if std::mem::take(&mut self.is_announced) {
            tracing::warn!("the link to {peer} is repaired, and goes from {}", describe());
        }
        if self.fruitless_repairs == 0 {
            self.setback = None;
            self.since = None;
        }
        self.setbacks = 0;
        self.was_ready = true;
        self.retry_time = None;
        if is_whole {
            self.retries = 0;
        }
    }

    /// A link that is merely very slow must get its chunk through in the end, so this grows with each
    /// repair that has not helped.
    pub(super) fn silence_time(&self) -> Duration {
        SILENCE_TIME * (1 << self.fruitless_repairs.min(4))
    }

    pub(super) fn note_port_back(&mut self) {
        self.retries = 0;
    }

    /// When a connection that lacks some of its paths should look for them again.
    pub(super) fn retry_time(&mut self, now: Duration) -> Duration {
        *self.retry_time.get_or_insert_with(|| {
            self.retries += 1;
            now + RETRY_TIME * (1 << (self.retries - 1).min(MOST_RETRY_DOUBLINGS))
        })
    }
}
