//! What differs between instruction sets: the target features, 16-bit floats and streaming.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub(super) use neon::Neon;
pub(super) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512};

use super::sweep::Body;

/// An instruction set. Its unsafe methods may be called only if [`Isa::is_supported`].
pub(super) trait Isa: Sized {
    const NAME: &str;
    /// Whether it has a [`Isa::store_bf16_zipped`] of its own.
    const ZIPS_BF16: bool = false;

    fn is_supported() -> bool;

    /// `B` as a [`Kernel`](super::sweep::Kernel), compiled with this set's target features.
    unsafe extern "C" fn kernel<B: Body>(
        into: *mut u8,
        a: *const u8,
        b: *const u8,
        elems: usize,
        ranks: u32,
    );

    /// This set's [`StreamLines`](super::streaming::StreamLines).
    unsafe fn stream_lines(to: *mut u8, from: *const u8, lines: usize);

    /// Converts exactly, except that a NaN may become any NaN.
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N];

    /// Rounds to nearest even. The only NaN that it is given is the canonical one, which stays so.
    unsafe fn narrow_f16<const N: usize>(floats: [f32; N]) -> [u16; N];

    /// Rounds the two halves of `floats` to `bf16`, and stores them interleaved in the `N` elements
    /// at `at`. A set that has no faster way than the common one for them does nothing, and says so.
    #[inline(always)]
    unsafe fn store_bf16_zipped<const N: usize>(_at: *mut u8, _floats: &[f32; N]) -> bool {
        false
    }
}
