//! Turns an error or a panic into a code, and keeps its message.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringspan_raw::{Error, Result};

use crate::types::number;

/// How a call ended. `ringspanGetLastError` gives the whole story. Once a collective, a send or a
/// receive has failed with any code but `ringspanInvalidArgument`, the communicator can only be
/// shrunk or destroyed.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ringspanResult_t {
    /// All ranks made the same call, and this rank holds the right bytes.
    ringspanSuccess = 0,
    /// The host, a link or a device has failed, or the group could not be formed.
    ringspanSystemError = 2,
    /// A fault in the library.
    ringspanInternalError = 3,
    /// This rank's arguments or settings are wrong.
    ringspanInvalidArgument = 4,
    /// Ranks made different calls, or another rank's arguments are wrong.
    ringspanInvalidUsage = 5,
    /// A rank is lost, or the others have gone on without this one.
    ringspanRemoteError = 6,
    /// A call or the start-up made no progress until its deadline.
    ringspanTimeout = 8,
    /// A rank has aborted or shrunk the communicator.
    ringspanAborted = 9,
}
use ringspanResult_t::*;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> ringspanResult_t {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => ringspanSuccess,
        Ok(Err(error)) => failed(error),
        Err(panic) => panicked(panic),
    }
}

#[cold]
fn failed(error: Error) -> ringspanResult_t {
    use ringspan::Error::*;
    remember(&error.to_string());
    match error {
        Error::Argument { .. } | Error::Library(Argument { .. } | Setting { .. }) => {
            ringspanInvalidArgument
        }
        Error::Library(Disagreement { .. } | Rejected { .. }) => ringspanInvalidUsage,
        Error::Library(Lost { .. } | Excluded { .. } | NoMajority { .. }) => ringspanRemoteError,
        Error::Library(Timeout { .. } | Missing { .. }) => ringspanTimeout,
        Error::Library(Aborted { .. }) => ringspanAborted,
        _ => ringspanSystemError,
    }
}

#[cold]
fn panicked(panic: Box<dyn Any + Send>) -> ringspanResult_t {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    let text = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it gave no message");
    remember(&format!("Ringspan panicked, which is a bug: {text}"));
    ringspanInternalError
}

fn remember(message: &str) {
    // The message is dropped if the thread's storage is gone, as in an `atexit` handler.
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(message)));
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

pub(crate) fn invalid(call: &'static str, reason: impl ToString) -> Error {
    Error::Argument { call, reason: reason.to_string() }
}

/// The place for a function's result.
///
/// # Safety
///
/// The pointer is null, or can be written during `'a`.
pub(crate) unsafe fn place<'a, T>(
    call: &'static str,
    name: &str,
    pointer: *mut T,
) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    let place = unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() };
    place.ok_or_else(|| invalid(call, format_args!("{name} is a null pointer")))
}

/// The full message of the last call that failed on this thread, or "". It lasts until the next one
/// fails there.
#[unsafe(no_mangle)]
pub extern "C" fn ringspanGetLastError() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// A few words for a code.
#[unsafe(no_mangle)]
pub extern "C" fn ringspanGetErrorString(result: MaybeUninit<ringspanResult_t>) -> *const c_char {
    let words = [
        (ringspanSuccess, c"success"),
        (ringspanSystemError, c"system error"),
        (ringspanInternalError, c"internal error"),
        (ringspanInvalidArgument, c"invalid argument"),
        (ringspanInvalidUsage, c"invalid usage"),
        (ringspanRemoteError, c"remote error"),
        (ringspanTimeout, c"timeout"),
        (ringspanAborted, c"aborted"),
    ];
    // SAFETY: C passes an enumeration as an `int`.
    let result = unsafe { number(result) };
    let found = words.into_iter().find(|(code, _)| *code as c_int == result);
    found.map_or(c"unknown result code", |(_, words)| words).as_ptr()
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        let index = 7;
        assert_eq!(guard(|| panic!("index {index}\0")), ringspanInternalError);
        // SAFETY: the message is a C string until the next failure.
        let message = unsafe { CStr::from_ptr(ringspanGetLastError()) };
        assert_eq!(message, c"Ringspan panicked, which is a bug: index 7\\0");
    }
}
