//! Non-temporal output, which saves reading lines that are about to be overwritten.

use std::mem::MaybeUninit;
use std::ptr;

use super::sweep::Kernel;
use super::{Form, Reduction};

/// The unit of a non-temporal write. A line that is only partly written is slow.
pub(super) const LINE_BYTES: usize = 64;

/// Small enough that the CPU overlaps one tile's stores with the next one's loads.
const TILE_BYTES: usize = 512;

/// Copies whole lines past the cache.
///
/// # Safety
///
/// The CPU must have the function's instruction set. The ranges must be valid and disjoint, `to`
/// must be aligned to a line, and [`fence`] must come before any other access to the lines.
pub(super) type StreamLines = unsafe fn(to: *mut u8, from: *const u8, lines: usize);

#[repr(align(64))]
struct Tile(MaybeUninit<[u8; TILE_BYTES]>);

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

fn bytes_to_next_line(at: *mut u8) -> usize {
    at.addr().wrapping_neg() % LINE_BYTES
}

/// Streams the whole lines of `to`, and copies its ragged ends as usual.
///
/// # Safety
///
/// As for [`StreamLines`], but with any alignment.
#[inline]
pub(super) unsafe fn copy(stream_lines: StreamLines, to: *mut u8, from: *const u8, bytes: usize) {
    let head = bytes_to_next_line(to).min(bytes);
    let lines = (bytes - head) / LINE_BYTES;
    let done = head + lines * LINE_BYTES;
    // SAFETY: the three parts make up the caller's ranges, and the middle one starts on a line.
    unsafe {
        if head > 0 {
            ptr::copy_nonoverlapping(from, to, head);
        }
        if lines > 0 {
            stream_lines(to.add(head), from.add(head), lines);
        }
        if done < bytes {
            ptr::copy_nonoverlapping(from.add(done), to.add(done), bytes - done);
        }
    }
}

/// Runs `kernel` into a tile that stays in the first-level cache, and streams each tile out.
///
/// Memory is the limit here, so the extra copy is hidden, and no kernel is needed twice.
///
/// # Safety
///
/// As for [`Reduction::apply`]. `kernel` must be the reduction's one for these forms.
pub(super) unsafe fn apply(
    reduction: &Reduction,
    kernel: Kernel,
    into: (*mut u8, Form),
    a: (*const u8, Form),
    b: (*const u8, Form),
    elems: usize,
) {
    let family = reduction.family;
    let [into_bytes, a_bytes, b_bytes] = [into.1, a.1, b.1].map(|form| family.bytes(form));
    let mut tile = Tile(MaybeUninit::uninit());
    let tile = tile.0.as_mut_ptr().cast::<u8>();
    let tile_elems = TILE_BYTES / into_bytes;

    // A short first tile makes the others start on a line.
    let mut step = bytes_to_next_line(into.0) / into_bytes;
    let mut done = 0;
    while done < elems {
        step = step.min(elems - done);
        // SAFETY: `step` elements remain and fit the tile. The kernel fills what the copy reads,
        // and has read its sources by then. Nothing reads the output before the fence.
        unsafe {
            reduction.run(kernel, tile, a.0.add(done * a_bytes), b.0.add(done * b_bytes), step);
            copy(family.stream_lines, into.0.add(done * into_bytes), tile, step * into_bytes);
        }
        done += step;
        step = tile_elems;
    }
    fence();
}
