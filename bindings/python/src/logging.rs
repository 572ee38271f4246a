//! Passes the library's `tracing` events to Python's logger `ringspan`.

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tracing::Level;

/// Debug events are left out, since each event waits for the GIL.
pub(crate) fn install() {
    // This module has its own copy of `tracing`, so only its own earlier import can have set one.
    let _ = ringspan_raw::forward_log(Level::INFO, forward);
}

fn forward(level: Level, message: &str) {
    let method = match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        _ => "info",
    };
    Python::try_attach(|py| {
        let log = || {
            let logger = py.import("logging")?.call_method1("getLogger", ("ringspan",))?;
            logger.call_method1(method, (message,))
        };
        match log() {
            Ok(_) => {}
            // SAFETY: it has no preconditions. The call that logs will find the signal again.
            Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => unsafe {
                pyo3::ffi::PyErr_SetInterrupt();
            },
            Err(error) => error.write_unraisable(py, None),
        }
    });
}
