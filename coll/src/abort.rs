//! Ends a blocked call from another thread.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ringspan_proto::control::Doorbell;

/// Ends a communicator's calls from any thread, from [`crate::Communicator::abort_handle`].
#[derive(Clone)]
pub struct AbortHandle {
    requested: Arc<AtomicBool>,
    /// A group of one never waits.
    bell: Option<Doorbell>,
}

impl AbortHandle {
    pub(crate) fn new(bell: Option<Doorbell>) -> AbortHandle {
        AbortHandle { requested: Arc::default(), bell }
    }

    /// Makes the call that is under way, or else the next one, end with [`crate::Error::Aborted`].
    /// The other ranks then get that error too, and all may go on with
    /// [`shrink`](crate::Communicator::shrink).
    ///
    /// It also ends a drop or a `shrink` that is under way, but does not touch the communicator that one has
    /// returned. It does not wait, and may be called from a signal handler.
    pub fn abort(&self) {
        self.requested.store(true, Ordering::Relaxed);
        self.bell.iter().for_each(Doorbell::ring);
    }

    pub(crate) fn is_requested(&self) -> bool {
        self.requested.load(Ordering::Relaxed)
    }

    /// Says whether an abort has been asked for since this was last called.
    pub(crate) fn take(&self) -> bool {
        self.requested.swap(false, Ordering::Relaxed)
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle").finish_non_exhaustive()
    }
}
