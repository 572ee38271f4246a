//! The one loop from which every kernel is made.
//!
//! Its blocks become vectors only at `opt-level = 3`, and only without debug assertions, which
//! check every pointer offset. Other builds give the same bits at a fraction of the speed.

use std::marker::PhantomData;

use super::format::Format;
use super::isa::{Body, Isa, keep_loop_as_written};
use super::operator::Operator;

/// Applies `O` to sources in formats `A` and `B`, and stores in format `D`, `N` elements at a time.
pub(super) struct Sweep<O, D, A, B, const N: usize>(PhantomData<(O, D, A, B)>);

impl<O, D, A, B, const N: usize> Sweep<O, D, A, B, N>
where
    O: Operator<D::Lane>,
    D: Format,
    A: Format<Lane = D::Lane>,
    B: Format<Lane = D::Lane>,
{
    /// Does the `M` elements from `first` on.
    ///
    /// All loads precede all stores, so the compiler needs no proof that the operands are disjoint.
    /// A loop over single elements would fall back to scalar code when it works in place.
    ///
    /// # Safety
    ///
    /// As for [`Kernel`], with `first + M` elements.
    #[inline(always)]
    unsafe fn block<I: Isa, const M: usize>(
        (into, a, b): (*mut u8, *const u8, *const u8),
        first: usize,
        ranks: u32,
    ) {
        // SAFETY: the caller vouches for `I` and for these elements.
        unsafe {
            let mut lanes = A::load::<I, M>(a.add(first * A::BYTES), ranks);
            let others = B::load::<I, M>(b.add(first * B::BYTES), ranks);
            for i in 0..M {
                lanes[i] = O::combine(lanes[i], others[i]);
            }
            D::store::<I, M>(into.add(first * D::BYTES), lanes, ranks);
        }
    }
}

impl<O, D, A, B, const N: usize> Body for Sweep<O, D, A, B, N>
where
    O: Operator<D::Lane>,
    D: Format,
    A: Format<Lane = D::Lane>,
    B: Format<Lane = D::Lane>,
{
    #[inline(always)]
    unsafe fn run<I: Isa>(into: *mut u8, a: *const u8, b: *const u8, elems: usize, ranks: u32) {
        let mut done = 0;
        while elems - done >= N {
            // SAFETY: `N` more elements remain.
            unsafe { Self::block::<I, N>((into, a, b), done, ranks) };
            done += N;
            keep_loop_as_written();
        }
        while done < elems {
            // SAFETY: one more element remains.
            unsafe { Self::block::<I, 1>((into, a, b), done, ranks) };
            done += 1;
            keep_loop_as_written();
        }
    }
}
