//! Runs a rank's flush, on the thread that drops it or on whichever holds it at the exit.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ringspan_proto::control::{Command, Departure};

use super::Driver;

/// Why a rank makes no more calls.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Drop,
    Panic,
    Exit,
}

/// What the exiting thread shares with a driver that it cannot lock.
#[derive(Default)]
pub(super) struct FlushProgress {
    is_requested: AtomicBool,
    steps: AtomicU64,
    is_done: AtomicBool,
}

impl FlushProgress {
    pub(super) fn request(&self) {
        self.is_requested.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_requested(&self) -> bool {
        self.is_requested.load(Ordering::Relaxed)
    }

    pub(super) fn steps(&self) -> u64 {
        self.steps.load(Ordering::Relaxed)
    }

    pub(super) fn is_done(&self) -> bool {
        self.is_done.load(Ordering::Relaxed)
    }
}

impl Driver {
    fn departure(&self, ending: Ending) -> Departure {
        let next = self.rank.next_collective();
        match ending {
            Ending::Drop => Departure::Left(Some(next)),
            Ending::Panic => Departure::Panicked(next),
            Ending::Exit => Departure::Exited(next),
        }
    }

    /// Takes one step of the flush without blocking, and says whether it is over.
    pub(super) fn poll_flush(&mut self, ending: Ending) -> bool {
        let is_aborted = self.abort.is_requested();
        self.exchange();
        let how = self.departure(ending);
        let is_done = self.rank.poll_flush(self.origin.elapsed(), &how) || is_aborted;
        self.send_commands();
        self.flush_progress.steps.fetch_add(1, Ordering::Relaxed);
        self.flush_progress.is_done.fetch_or(is_done, Ordering::Relaxed);
        is_done
    }

    /// Ends a driver that never became a communicator.
    pub(crate) fn close(mut self) {
        self.leave(Ending::Drop);
    }

    /// Flushes, and says goodbye.
    pub(super) fn leave(&mut self, ending: Ending) {
        while !self.poll_flush(ending) {
            self.nap();
        }
        if let Some(service) = &self.service {
            service.command(Command::Leave(self.departure(ending)));
        }
    }
}
