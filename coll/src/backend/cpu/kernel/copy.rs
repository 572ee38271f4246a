//! Copies of whole lines with ordinary stores, in a loop of the widest vectors.

use std::ptr;

use super::isa::{Body, Isa, keep_loop_as_written};
use super::line::{LINE_BYTES, prefetch};

/// A [`CopyLines`](super::line::CopyLines) that may prefetch both of its ranges.
///
/// # Safety
///
/// As for that type.
pub(super) unsafe fn copy_lines<I: Isa, const PREFETCHES: bool>(
    to: *mut u8,
    from: *const u8,
    lines: usize,
) {
    // SAFETY: the caller's promise is passed on.
    unsafe { I::kernel::<CopyLoop<PREFETCHES>>(to, from, from, lines, 1) }
}

/// This is a kernel only so that it gets the widest vectors. Narrower ones are a tenth slower.
struct CopyLoop<const PREFETCHES: bool>;

impl<const PREFETCHES: bool> Body for CopyLoop<PREFETCHES> {
    #[inline(always)]
    unsafe fn run<I: Isa>(to: *mut u8, from: *const u8, _: *const u8, lines: usize, _: u32) {
        for at in (0..lines).map(|line| line * LINE_BYTES) {
            // SAFETY: this is one of the caller's lines.
            unsafe {
                if PREFETCHES {
                    prefetch(from.add(at), LINE_BYTES);
                    prefetch(to.add(at), LINE_BYTES);
                }
                ptr::copy_nonoverlapping(from.add(at), to.add(at), LINE_BYTES);
            }
            // Otherwise the compiler turns the loop back into a call of `memcpy`.
            keep_loop_as_written();
        }
    }
}
