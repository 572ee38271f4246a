//! Non-temporal output, which saves reading lines that are about to be overwritten.

use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

use super::format::Format;
use super::isa::Isa;
use super::operator::Operator;
use super::sweep::{Body, Sweep};
use super::{Form, Reduction};

/// The unit of a non-temporal write. A line that is only partly written is slow.
pub(super) const LINE_BYTES: usize = 64;

/// Small enough that the CPU overlaps one tile's stores with the next one's loads.
const TILE_BYTES: usize = 512;

/// How far ahead sources are asked for. Hardware prefetchers stop at the end of each page.
const PREFETCH_BYTES: usize = 768;

/// Copies whole lines past the cache.
///
/// # Safety
///
/// The CPU must have the function's instruction set. The ranges must be valid and disjoint, `to`
/// must be aligned to a line, and [`fence`] must come before any other access to the lines.
pub(super) type StreamLines = unsafe fn(to: *mut u8, from: *const u8, lines: usize);

#[repr(align(64))]
struct Lines<const BYTES: usize>([u8; BYTES]);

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

/// Asks for the lines that follow `bytes` at `at` by [`PREFETCH_BYTES`]. Any address will do.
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

/// Asks for the line that follows one of a range's, unless that lies beyond the range. If no page is
/// mapped there, each request costs a walk of the page tables, which is more than a short copy does.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn prefetch_within(from: *const u8, line: usize, lines: usize) {
    if line + PREFETCH_BYTES / LINE_BYTES < lines {
        prefetch(from.wrapping_add(line * LINE_BYTES), LINE_BYTES);
    }
}

/// A kernel that streams its own output, so that loads, arithmetic and stores all overlap.
///
/// Its operands have format `F`, of which `N` elements fill a line. Beyond what any kernel asks, it
/// must be given whole, aligned lines of output, and be followed by [`fence`].
pub(super) struct Fused<O, F, const N: usize>(PhantomData<(O, F)>);

impl<O: Operator<F::Lane>, F: Format, const N: usize> Body for Fused<O, F, N> {
    #[inline(always)]
    unsafe fn run<I: Isa>(into: *mut u8, a: *const u8, b: *const u8, elems: usize, ranks: u32) {
        const { assert!(N * F::BYTES == LINE_BYTES) };
        let mut line = MaybeUninit::<Lines<LINE_BYTES>>::uninit();
        let line = line.as_mut_ptr().cast::<u8>();
        // Kept in memory, because the compiler builds its vectors backwards from ordinary stores.
        let line = if F::stores_vectors::<I>() { line } else { black_box(line) };
        for at in (0..elems / N).map(|index| index * LINE_BYTES) {
            // SAFETY: one whole line of each operand, which the caller vouches for.
            unsafe {
                prefetch(a.add(at), LINE_BYTES);
                prefetch(b.add(at), LINE_BYTES);
                Sweep::<O, F, F, F, N>::run::<I>(line, a.add(at), b.add(at), N, ranks);
                I::stream_lines(into.add(at), line, 1);
            }
        }
    }
}

/// [`Reduction::apply`] with non-temporal stores.
///
/// Where no [`Fused`] kernel fits, the ordinary one fills a tile that stays in the first-level
/// cache, and the tile is streamed out. That is slower, but needs no second copy of every kernel.
///
/// # Safety
///
/// As for [`Reduction::apply`]. Of two sources in different forms, `from` must be the plain one.
#[inline(never)]
pub(super) unsafe fn apply(
    reduction: Reduction,
    into: (*mut u8, Form),
    from: (*const u8, Form),
    with: Option<(*const u8, Form)>,
    elems: usize,
) {
    let family = reduction.family;
    let kernel = family.kernel(into.1, from.1, with.map(|with| with.1));
    let fused = family.fused.filter(|_| with.is_some());
    let with = with.unwrap_or(from);
    let [into_bytes, a_bytes, b_bytes] = [into.1, from.1, with.1].map(|form| family.bytes(form));
    let (line_elems, tile_elems) = (LINE_BYTES / into_bytes, TILE_BYTES / into_bytes);
    let mut tile = MaybeUninit::<Lines<TILE_BYTES>>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();

    // A short first tile makes the rest start on a line, if the output is aligned to its elements.
    let mut step = bytes_to_next_line(into.0) / into_bytes;
    let mut done = 0;
    while done < elems {
        let left = elems - done;
        // SAFETY: each branch does at most the elements that are left. The fused kernel gets whole
        // lines, and the other fills what the copy reads. Nothing reads the output before the fence.
        unsafe {
            let to = into.0.add(done * into_bytes);
            let (a, b) = (from.0.add(done * a_bytes), with.0.add(done * b_bytes));
            if let Some(fused) = fused.filter(|_| bytes_to_next_line(to) == 0 && left >= line_elems)
            {
                step = left - left % line_elems;
                reduction.run(fused, to, a, b, step);
            } else {
                step = step.min(left);
                prefetch(a, step * a_bytes);
                prefetch(b, step * b_bytes);
                reduction.run(kernel, tile, a, b, step);
                copy(family.stream_lines, to, tile, step * into_bytes);
            }
        }
        done += step;
        step = tile_elems;
    }
    fence();
}
