//! Blocks without the GIL, and yet runs Python's signal handlers, so that Ctrl-C works.

use std::cell::Cell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::{convert, raise};

/// How long a signal may wait for its handler.
const PERIOD: Duration = Duration::from_millis(50);

thread_local! {
    /// What a handler has raised during this thread's call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Makes the communicator's calls run the handlers while they wait, and abort if one raises.
pub(crate) fn listen(comm: &mut ringspan::Communicator) {
    let (abort, mut next) = (comm.abort_handle(), Instant::now());
    comm.set_idle_hook(PERIOD, move || {
        let now = Instant::now();
        if now < next {
            return;
        }
        next = now + PERIOD;
        // Python runs handlers on its main thread alone, so others need not queue for the GIL.
        // SAFETY: neither function has preconditions.
        if unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) }
            && let Some(Err(error)) = Python::try_attach(|py| py.check_signals())
        {
            RAISED.set(Some(error));
            abort.abort();
        }
    });
}

/// Runs a call of a communicator that `listen`s.
#[inline]
pub(crate) fn during_call<T: Send, E: Into<ringspan_raw::Error> + Send>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    let outcome = py.detach(call);
    let Some(raised) = RAISED.take() else { return outcome.map_err(convert) };
    // It may be a new communicator, whose drop waits for threads that log.
    py.detach(|| drop(outcome));
    Err(raised)
}

/// Runs what blocks outside any call. If a handler raises, the work is left to end by itself.
pub(crate) fn beside<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> ringspan::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    let spawned = std::thread::Builder::new().spawn(move || _ = sender.send(work()));
    spawned.map_err(|error| raise("Error", format_args!("cannot start a thread: {error}")))?;
    loop {
        let waiting = &mut receiver;
        match py.detach(move || waiting.recv_timeout(PERIOD)) {
            Ok(outcome) => return outcome.map_err(convert),
            Err(RecvTimeoutError::Timeout) => {
                if let Err(raised) = py.check_signals() {
                    // A communicator may have arrived meanwhile, as in `during_call`.
                    py.detach(|| drop(receiver));
                    return Err(raised);
                }
            }
            Err(RecvTimeoutError::Disconnected) => return Err(raise("Error", "Ringspan panicked")),
        }
    }
}
