//! Hands the library's warnings to the program.

use std::ffi::{c_char, c_void};

use parking_lot::Mutex;
use ringspan_raw::forward_log;
use tracing::Level;

use crate::communicator::Context;
use crate::ringspanResult_t;
use crate::status::{c_string, guard, invalid};

/// Takes one warning, which has no final newline and lasts until this returns.
pub type ringspanLogger_t =
    Option<unsafe extern "C" fn(message: *const c_char, context: *mut c_void)>;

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
        let context = Mutex::new(Context(context));
        let sink = move |_, text: &str| {
            let context = context.lock();
            // SAFETY: the program has offered this function for this context.
            unsafe { log(c_string(text).as_ptr(), context.0) };
        };
        forward_log(Level::WARN, sink)
            .map_err(|_| invalid(call, "this process has a logger already"))
    })
}
