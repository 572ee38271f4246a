//! The kernels that run on any CPU, with whatever vectors the build target has.

use super::Body;
use super::Isa;
use super::map;
use crate::backend::cpu::kernel::line::LINE_BYTES;

pub(in crate::backend::cpu::kernel) struct Portable;

/// How many more fraction bits `f32` has than `f16`.
const EXTRA_BITS: u32 = 13;
/// The difference between the two exponent biases, in an `f32`'s exponent field.
const REBIAS: u32 = (127 - 15) << 23;
/// The smallest normal `f16`, 2^-14, as `f32` bits.
const MIN_NORMAL: u32 = REBIAS + (1 << 23);

#[inline(always)]
fn widen(half: u16) -> f32 {
    let sign = u32::from(half & 0x8000) << 16;
    let magnitude = half & 0x7fff;
    let shifted = u32::from(magnitude) << EXTRA_BITS;
    // Gives a subnormal the leading one of the smallest normal, and then subtracts that again.
    let subnormal = f32::from_bits(shifted + MIN_NORMAL) - f32::from_bits(MIN_NORMAL);
    let normal = shifted + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
    f32::from_bits(sign | if magnitude < 0x0400 { subnormal.to_bits() } else { normal })
}

#[inline(always)]
fn narrow(value: f32) -> u16 {
    let magnitude = value.abs();
    let bits = magnitude.to_bits();
    // The last place of 0.5 is worth the smallest subnormal `f16`, so the addition rounds for us.
    let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let nearest_even = (1 << (EXTRA_BITS - 1)) - 1 + ((bits >> EXTRA_BITS) & 1);
    let normal = bits.wrapping_sub(REBIAS).wrapping_add(nearest_even) >> EXTRA_BITS;
    let finite = if magnitude < f32::from_bits(MIN_NORMAL) { subnormal } else { normal };
    let beyond = if value.is_nan() { 0x7e00 } else { 0x7c00 };
    let half = if magnitude < 65536.0 { finite } else { beyond };
    (((value.to_bits() & 0x8000_0000) | (half << 16)) >> 16) as u16
}

impl Isa for Portable {
    const NAME: &str = "portable";

    fn is_supported() -> bool {
        true
    }

    unsafe extern "C" fn kernel<B: Body>(
        into: *mut u8,
        a: *const u8,
        b: *const u8,
        elems: usize,
        ranks: u32,
    ) {
        // SAFETY: the contract is the same.
        unsafe { B::run::<Self>(into, a, b, elems, ranks) }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline]
    unsafe fn stream_lines(to: *mut u8, from: *const u8, lines: usize) {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
        for at in (0..lines * LINE_BYTES).step_by(16) {
            // SAFETY: within the caller's aligned lines, and every x86-64 CPU has SSE2.
            unsafe { _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast())) };
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    #[inline]
    unsafe fn stream_lines(to: *mut u8, from: *const u8, lines: usize) {
        // SAFETY: the caller's ranges are valid and disjoint.
        unsafe { std::ptr::copy_nonoverlapping(from, to, lines * LINE_BYTES) }
    }

    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        map(halves, widen)
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(floats: [f32; N]) -> [u16; N] {
        map(floats, narrow)
    }
}
