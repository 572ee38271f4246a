//! Hands the library's warnings to the program.

use std::ffi::{c_char, c_void};
use std::fmt::{self, Write};

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::communicator::Context;
use crate::ringspanResult_t;
use crate::status::{c_string, guard, invalid};

/// Takes one warning, which has no final newline and lasts until this returns.
pub type ringspanLogger_t =
    Option<unsafe extern "C" fn(message: *const c_char, context: *mut c_void)>;

struct Logger {
    log: unsafe extern "C" fn(message: *const c_char, context: *mut c_void),
    context: Mutex<Context>,
}

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    /// Without this, the engine would read the clock for every chunk, in case it is traced.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let context = self.context.lock();
        // SAFETY: the program has offered this function for this context.
        unsafe { (self.log)(c_string(&text).as_ptr(), context.0) };
    }

    // No span is enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Has warnings, such as that of a fallback to TCP, go to `logger`; without one they are dropped. It
/// runs on any thread, one warning at a time, and must not call the library. A process has one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanSetLogger(
    logger: ringspanLogger_t,
    context: *mut c_void,
) -> ringspanResult_t {
    let call = "ringspanSetLogger";
    guard(|| {
        let log = logger.ok_or_else(|| invalid(call, "logger is a null pointer"))?;
        tracing::subscriber::set_global_default(Logger {
            log,
            context: Mutex::new(Context(context)),
        })
        .map_err(|_| invalid(call, "this process has a logger already"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_logger_leaves_tracing_off() {
        extern "C" fn ignore(_: *const c_char, _: *mut c_void) {}
        // SAFETY: the logger uses neither argument.
        let result = unsafe { ringspanSetLogger(Some(ignore), std::ptr::null_mut()) };
        assert_eq!(result, ringspanResult_t::ringspanSuccess);
        assert_eq!(LevelFilter::current(), LevelFilter::WARN);
    }
}
