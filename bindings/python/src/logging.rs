//! Passes the library's `tracing` events to Python's logger `ringspan`.

use std::fmt::{Debug, Write};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

struct Forward;

pub(crate) fn install() {
    // This module has its own copy of `tracing`, so only its own earlier import can have set one.
    let _ = tracing::subscriber::set_global_default(Forward);
    debug_assert_eq!(LevelFilter::current(), LevelFilter::INFO);
}

impl Subscriber for Forward {
    /// Debug events are left out, since each event waits for the GIL.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    /// Without this, the engine would read the clock for every chunk, in case it is traced.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(message, "{value:?}"));
        let method = match *event.metadata().level() {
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

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
