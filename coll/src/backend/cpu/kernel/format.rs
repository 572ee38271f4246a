//! How elements in memory become accumulators, and back.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::isa::{Isa, map};
use super::operator::Lane;

/// A way to store accumulators. `ranks` matters only to the formats of a mean.
///
/// # Safety of the methods
///
/// The CPU must have `I`, and `at`, of any alignment, must be valid for `N` elements.
pub(super) trait Format {
    type Lane: Lane;
    /// The size of a stored element.
    const BYTES: usize;

    unsafe fn load<I: Isa, const N: usize>(at: *const u8, ranks: u32) -> [Self::Lane; N];

    /// Rounds to nearest even, and makes NaN canonical.
    unsafe fn store<I: Isa, const N: usize>(at: *mut u8, lanes: [Self::Lane; N], ranks: u32);

    /// Whether `store` names its vectors, so that the compiler need not find them.
    fn stores_vectors<I: Isa>() -> bool {
        false
    }
}

/// Reads element by element: that is the shape in which the compiler finds vectors.
///
/// # Safety
///
/// `at` must be valid for `N` elements.
#[inline(always)]
unsafe fn read<T: Pod, const N: usize>(at: *const u8) -> [T; N] {
    let mut block = [T::zeroed(); N];
    for (i, value) in block.iter_mut().enumerate() {
        // SAFETY: in bounds, and any bits are a `T`.
        *value = unsafe { at.cast::<T>().add(i).read_unaligned() };
    }
    block
}

/// # Safety
///
/// `at` must be valid for `N` elements.
#[inline(always)]
unsafe fn write<T: Pod, const N: usize>(at: *mut u8, block: [T; N]) {
    for (i, &value) in block.iter().enumerate() {
        // SAFETY: in bounds.
        unsafe { at.cast::<T>().add(i).write_unaligned(value) };
    }
}

/// The accumulator as it is.
pub(super) struct Native<L>(PhantomData<L>);

impl<L: Lane> Format for Native<L> {
    type Lane = L;
    const BYTES: usize = size_of::<L>();

    #[inline(always)]
    unsafe fn load<I: Isa, const N: usize>(at: *const u8, _: u32) -> [L; N] {
        // SAFETY: the caller vouches for `at`.
        unsafe { read(at) }
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const N: usize>(at: *mut u8, lanes: [L; N], _: u32) {
        // SAFETY: the caller vouches for `at`.
        unsafe { write(at, map(lanes, L::canonical)) }
    }
}

/// IEEE half precision, computed in `f32`.
///
/// `f32` has more than twice the digits of `f16` and of `bf16`, so rounding a sum or product of
/// two such values first to `f32` and then back gives the correctly rounded result.
pub(super) struct F16;

impl Format for F16 {
    type Lane = f32;
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<I: Isa, const N: usize>(at: *const u8, _: u32) -> [f32; N] {
        // SAFETY: the caller vouches for `I` and `at`.
        unsafe { I::widen_f16(at.cast::<[u16; N]>().read_unaligned()) }
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const N: usize>(at: *mut u8, lanes: [f32; N], _: u32) {
        // SAFETY: the caller vouches for `I` and `at`.
        unsafe { at.cast::<[u16; N]>().write_unaligned(I::narrow_f16(map(lanes, f32::canonical))) }
    }
}

/// The upper half of an `f32`.
///
/// It is rounded with integer arithmetic, as the AVX512-BF16 instructions flush subnormals.
pub(super) struct Bf16;

/// Leaves the nearest `bf16` in the upper half of the word, and junk in the lower.
#[inline(always)]
fn round_to_bf16(value: f32) -> u32 {
    let bits = value.canonical().to_bits();
    bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
}

impl Format for Bf16 {
    type Lane = f32;
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<I: Isa, const N: usize>(at: *const u8, _: u32) -> [f32; N] {
        // SAFETY: the caller vouches for `at`.
        map(unsafe { read::<u16, N>(at) }, |bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const N: usize>(at: *mut u8, lanes: [f32; N], _: u32) {
        // SAFETY: the caller vouches for `at`.
        unsafe { write(at, map(lanes, |value| (round_to_bf16(value) >> 16) as u16)) }
    }
}

/// [`Bf16`] with a block's even and odd elements in separate halves.
///
/// That takes shifts and masks in place of shuffles, but mixes with no other format.
pub(super) struct Bf16Unzipped;

impl Format for Bf16Unzipped {
    type Lane = f32;
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<I: Isa, const N: usize>(at: *const u8, ranks: u32) -> [f32; N] {
        if N % 2 == 1 {
            // SAFETY: the contract is the same.
            return unsafe { Bf16::load::<I, N>(at, ranks) };
        }
        let mut lanes = [0.0; N];
        for i in 0..N / 2 {
            // SAFETY: two of the `N` elements that the caller vouches for.
            let both = unsafe { at.cast::<u32>().add(i).read_unaligned() };
            lanes[i] = f32::from_bits(both << 16);
            lanes[N / 2 + i] = f32::from_bits(both & 0xffff_0000);
        }
        lanes
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const N: usize>(at: *mut u8, lanes: [f32; N], ranks: u32) {
        if N % 2 == 1 {
            // SAFETY: the contract is the same.
            return unsafe { Bf16::store::<I, N>(at, lanes, ranks) };
        }
        // SAFETY: the caller vouches for `I` and `at`.
        if unsafe { I::store_bf16_zipped(at, &lanes) } {
            return;
        }
        for i in 0..N / 2 {
            let (low, high) = (round_to_bf16(lanes[i]), round_to_bf16(lanes[N / 2 + i]));
            // SAFETY: two of the `N` elements that the caller vouches for.
            unsafe { at.cast::<u32>().add(i).write_unaligned((low >> 16) | (high & 0xffff_0000)) };
        }
    }

    fn stores_vectors<I: Isa>() -> bool {
        I::ZIPS_BF16
    }
}
