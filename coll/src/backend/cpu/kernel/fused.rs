//! A kernel with non-temporal stores, which save reading lines that are about to be overwritten.

use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::format::Format;
use super::isa::{Body, Isa};
use super::line::{LINE_BYTES, Lines, prefetch};
use super::operator::Operator;
use super::sweep::Sweep;

/// A kernel that streams its own output, so that loads, arithmetic and stores all overlap.
///
/// Its operands have format `F`, of which `N` elements fill a line. Beyond what any kernel asks, it
/// must be given whole, aligned lines of output, and be followed by [`fence`](super::line::fence).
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
