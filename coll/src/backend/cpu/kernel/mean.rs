//! The plain formats of a mean, which widen a contribution and divide a finished sum.
//!
//! A mean is a sum in an accumulator with room above and below the element's range:
//!
//! | Element | Accumulator | A contribution `x` enters as |
//! |---|---|---|
//! | `f16` | `f32` | `x` |
//! | `bf16` | `f32` | `x / P` |
//! | `f32` | `f64` | `x` |
//! | `f64` | two `f64` | `(x / P, -0)`, or `(-0, x)` if `x` is tiny |
//!
//! `P` is the number of ranks, rounded up to a power of two, so dividing by it changes no digit.

use std::marker::PhantomData;

use super::format::{Bf16, F16, Format, Native};
use super::isa::{Isa, map};
use super::operator::Pair;

/// The mean of elements that are stored as `F`.
pub(super) struct Mean<F>(PhantomData<F>);

/// The exponent of `P`, from 0 to 32.
#[inline(always)]
fn headroom(ranks: u32) -> u32 {
    u32::BITS - ranks.saturating_sub(1).leading_zeros()
}

/// `1 / P`.
#[inline(always)]
fn shrink(ranks: u32) -> f32 {
    f32::from_bits((127 - headroom(ranks)) << 23)
}

/// `sum / divisor`, limited to `max` if the sum is finite.
///
/// A mean of finite elements cannot exceed the largest one, but a rounded sum can suggest so.
macro_rules! divide {
    ($sum:expr, $divisor:expr, $max:expr) => {{
        let (sum, divisor, max) = ($sum, $divisor, $max);
        let quotient = sum / divisor;
        if (sum.abs() >= max * divisor) & sum.is_finite() { max.copysign(sum) } else { quotient }
    }};
}

impl Format for Mean<F16> {
    type Lane = f32;
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<I: Isa, const N: usize>(at: *const u8, ranks: u32) -> [f32; N] {
        // SAFETY: the contract is the same.
        unsafe { F16::load::<I, N>(at, ranks) }
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const N: usize>(at: *mut u8, sums: [f32; N], ranks: u32) {
        const MAX: f32 = half::f16::MAX.to_f32_const();
        let means = map(sums, |sum| divide!(sum, ranks as f32, MAX));
        // SAFETY: the contract is the same.
        unsafe { F16::store::<I, N>(at, means, ranks) }
    }
}

impl Format for Mean<Bf16> {
    type Lane = f32;
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<I: Isa, const N: usize>(at: *const u8, ranks: u32) -> [f32; N] {
        let shrink = shrink(ranks);
        // SAFETY: the contract is the same.
        map(unsafe { Bf16::load::<I, N>(at, ranks) }, |value| value * shrink)
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const N: usize>(at: *mut u8, sums: [f32; N], ranks: u32) {
        const MAX: f32 = half::bf16::MAX.to_f32_const();
        let divisor = ranks as f32 * shrink(ranks);
        let means = map(sums, |sum| divide!(sum, divisor, MAX));
        // SAFETY: the contract is the same.
        unsafe { Bf16::store::<I, N>(at, means, ranks) }
    }
}

impl Format for Mean<f32> {
    type Lane = f64;
    const BYTES: usize = 4;

    #[inline(always)]
    unsafe fn load<I: Isa, const N: usize>(at: *const u8, ranks: u32) -> [f64; N] {
        // SAFETY: the contract is the same.
        map(unsafe { Native::<f32>::load::<I, N>(at, ranks) }, f64::from)
    }

    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "the cast is the final rounding")]
    unsafe fn store<I: Isa, const N: usize>(at: *mut u8, sums: [f64; N], ranks: u32) {
        let means = map(sums, |sum| divide!(sum, f64::from(ranks), f64::from(f32::MAX)) as f32);
        // SAFETY: the contract is the same.
        unsafe { Native::<f32>::store::<I, N>(at, means, ranks) }
    }
}

/// 2^-900. From here up, a value stays normal when it is divided by any `P`.
const TINY: f64 = f64::from_bits((1023 - 900) << 52);
/// 2^900. Below this a sum can be multiplied by any `P`; above, tiny values cannot affect it.
const HUGE: f64 = f64::from_bits((1023 + 900) << 52);

impl Format for Mean<f64> {
    type Lane = Pair;
    const BYTES: usize = 8;

    #[inline(always)]
    unsafe fn load<I: Isa, const N: usize>(at: *const u8, ranks: u32) -> [Pair; N] {
        let shrink = f64::from(shrink(ranks));
        // SAFETY: the contract is the same.
        let values = unsafe { Native::<f64>::load::<I, N>(at, ranks) };
        // The unused half holds -0, which unlike +0 leaves every sum as it is.
        map(values, |value| {
            let tiny = value.abs() < TINY;
            [if tiny { -0.0 } else { value } * shrink, if tiny { value } else { -0.0 }]
        })
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const N: usize>(at: *mut u8, sums: [Pair; N], ranks: u32) {
        let grow = f64::from_bits(u64::from(1023 + headroom(ranks)) << 52);
        let count = f64::from(ranks);
        let shrunk_count = count * f64::from(shrink(ranks));
        let means = map(sums, |[shrunk, tiny]| {
            let huge = shrunk.abs() >= HUGE;
            let whole = shrunk * grow + tiny;
            let sum = if huge { shrunk } else { whole };
            divide!(sum, if huge { shrunk_count } else { count }, f64::MAX)
        });
        // SAFETY: the contract is the same.
        unsafe { Native::<f64>::store::<I, N>(at, means, ranks) }
    }
}
