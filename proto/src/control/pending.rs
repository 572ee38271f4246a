//! Limits the accepted connections that have yet to prove that they know the secret, so that
//! strangers cannot use up a process's file descriptors.

use std::time::Duration;

/// How long an accepted connection may stay pending.
pub(crate) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// One that has greeted may be a member's, so it has at least this long before it gives way to another.
pub(crate) const GRACE_TIME: Duration = Duration::from_secs(1);

/// Whether a pending connection of this age may be closed to make room for a new one.
pub(crate) fn may_evict(is_greeted: bool, age: Duration) -> bool {
    !is_greeted || age >= GRACE_TIME
}

/// The most that a listener keeps if this many processes may dial it at once. Further ones wait in the
/// kernel's backlog, which costs no descriptor.
pub(crate) fn most_pending(diallers: u32) -> usize {
    32 + diallers.min(512) as usize
}
