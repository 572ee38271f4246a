//! Bounds a wait for a launcher, by the timeout and by the user's abort handle.

use std::time::{Duration, Instant};

use crate::driver::{ABORT_POLL, AbortHandle};

pub(super) struct Deadline {
    start: Instant,
    timeout: Duration,
    abort: AbortHandle,
}

impl Deadline {
    pub(super) fn new(timeout: Duration, abort: &AbortHandle) -> Deadline {
        Deadline { start: Instant::now(), timeout, abort: abort.clone() }
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// The time that is left, or `None` if the wait must end.
    pub(super) fn left(&self) -> Option<Duration> {
        let left = self.timeout.saturating_sub(self.elapsed());
        (!left.is_zero() && !self.abort.is_requested()).then_some(left)
    }

    /// How long to block before asking again, or `None` if the wait must end.
    pub(super) fn slice(&self) -> Option<Duration> {
        self.left().map(|left| left.min(ABORT_POLL))
    }
}
