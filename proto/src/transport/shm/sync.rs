//! All that a ring uses to share memory between cores. The module `model` has its own
//! version of this one, to check every order in which two ends may see each other's accesses.

use std::cell::UnsafeCell;
pub(super) use std::sync::atomic::{AtomicU32, Ordering, fence};

/// A field that the two ends take turns to use.
#[repr(transparent)]
pub(super) struct Plain<T>(UnsafeCell<T>);

impl<T> Plain<T> {
    #[inline(always)]
    pub(super) fn for_reading(&self) -> *const T {
        self.0.get()
    }

    #[inline(always)]
    pub(super) fn for_writing(&self) -> *mut T {
        self.0.get()
    }
}
