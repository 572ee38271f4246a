//! Lets one Python thread at a time use a communicator.
//!
//! Nothing may wait for the library with the GIL held. The library's own threads log while they hold
//! its locks, and logging needs the GIL. So even a method that only reads a counter detaches.

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;
use ringspan::Communicator;

use crate::error::raise;

pub(crate) struct Guarded {
    /// `None` once it is closed.
    comm: Mutex<Option<Communicator>>,
    /// Held around `comm` by [`Guarded::briefly`], which tells such a use from a call.
    brief_use: Mutex<()>,
}

fn busy() -> PyErr {
    raise("Error", "this communicator is in another call; give each thread its own, from split")
}

pub(crate) fn closed() -> PyErr {
    raise("Error", "this communicator has been closed or shrunk")
}

impl Guarded {
    pub(crate) fn new(comm: Communicator) -> Guarded {
        Guarded { comm: Mutex::new(Some(comm)), brief_use: Mutex::new(()) }
    }

    /// Never waits for another call: the ranks could not agree on the order of two calls that race.
    #[inline]
    pub(crate) fn lock(&self) -> PyResult<MutexGuard<'_, Option<Communicator>>> {
        self.comm.try_lock().map_or_else(|| self.lock_after_brief_use(), Ok)
    }

    /// A thread that polls `stats` must not make another thread's call fail.
    #[cold]
    fn lock_after_brief_use(&self) -> PyResult<MutexGuard<'_, Option<Communicator>>> {
        loop {
            if let Some(guard) = self.brief_use.try_lock().map(|_held| self.comm.try_lock()) {
                return guard.ok_or_else(busy);
            }
            Python::attach(|py| py.detach(|| drop(self.brief_use.lock())));
        }
    }

    #[inline]
    pub(crate) fn open(&self) -> PyResult<MappedMutexGuard<'_, Communicator>> {
        MutexGuard::try_map(self.lock()?, Option::as_mut).map_err(|_| closed())
    }

    /// Runs something that waits for no peer, without the GIL.
    pub(crate) fn briefly<T: Send>(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&mut Communicator) -> T + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(|| {
            let _held = self.brief_use.lock();
            self.comm.try_lock().map(|mut comm| comm.as_mut().map(action))
        });
        outcome.ok_or_else(busy)?.ok_or_else(closed)
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let comm = self.comm.get_mut();
        Python::try_attach(|py| py.detach(|| *comm = None));
    }
}
