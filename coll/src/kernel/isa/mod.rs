//! What differs between instruction sets: the target features, `f16` conversion and streaming.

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
}
