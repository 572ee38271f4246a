//! Cache lines: prefetching them, copying them whole, and fencing non-temporal stores to them.

use std::ptr;

/// The unit of a non-temporal write. A line that is only partly written is slow.
pub(crate) const LINE_BYTES: usize = 64;

/// How far ahead sources are prefetched. Hardware prefetchers stop at the end of each page.
const PREFETCH_BYTES: usize = 768;

/// Copies whole lines, in one of several ways.
///
/// # Safety
///
/// The CPU must have the function's instruction set. The ranges must be valid and disjoint, `to`
/// must be aligned to a line, and after non-temporal stores [`fence`] must come before any
/// other access to the lines.
pub(super) type CopyLines = unsafe fn(to: *mut u8, from: *const u8, lines: usize);

#[repr(align(64))]
pub(super) struct Lines<const BYTES: usize>([u8; BYTES]);

/// Orders earlier non-temporal stores before all later stores.
#[inline]
pub(super) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
    std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
}

pub(super) fn bytes_to_next_line(at: *mut u8) -> usize {
    at.addr().wrapping_neg() % LINE_BYTES
}

/// Copies the whole lines of `to` with `copy_lines`, and its ragged ends as usual.
///
/// # Safety
///
/// As for [`CopyLines`], but with any alignment.
#[inline]
pub(super) unsafe fn copy(copy_lines: CopyLines, to: *mut u8, from: *const u8, bytes: usize) {
    let head = bytes_to_next_line(to).min(bytes);
    let lines = (bytes - head) / LINE_BYTES;
    let done = head + lines * LINE_BYTES;
    // SAFETY: the three parts make up the caller's ranges, and the middle one starts on a line.
    unsafe {
        if head > 0 {
            ptr::copy_nonoverlapping(from, to, head);
        }
        if lines > 0 {
            copy_lines(to.add(head), from.add(head), lines);
        }
        if done < bytes {
            ptr::copy_nonoverlapping(from.add(done), to.add(done), bytes - done);
        }
    }
}

/// Prefetches the lines that follow `bytes` at `at` by [`PREFETCH_BYTES`]. Any address will do.
#[inline(always)]
pub(super) fn prefetch(at: *const u8, bytes: usize) {
    for offset in (0..bytes).step_by(LINE_BYTES) {
        let line = at.wrapping_add(PREFETCH_BYTES + offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 CPU has SSE.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}

/// Prefetches ahead of one line of a range, but not beyond the range. If no page is
/// mapped there, each request costs a walk of the page tables, which is more than a short copy does.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn prefetch_within(from: *const u8, line: usize, lines: usize) {
    if line + PREFETCH_BYTES / LINE_BYTES < lines {
        prefetch(from.wrapping_add(line * LINE_BYTES), LINE_BYTES);
    }
}
