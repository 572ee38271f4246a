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

/// Sets `into[i]` to `a[i] op b[i]` for `elems` elements.
///
/// It has the C calling convention so that assembly can call it.
///
/// # Safety
///
/// The CPU must have the kernel's instruction set. Each pointer must be valid for `elems` elements
/// of its format, and `into` must be disjoint from each source or cover the very same bytes.
pub(super) type Kernel =
    unsafe extern "C" fn(into: *mut u8, a: *const u8, b: *const u8, elems: usize, ranks: u32);

/// The body of a kernel, which [`Isa::kernel`] compiles for an instruction set.
pub(super) trait Body {
    /// # Safety
    ///
    /// As for [`Kernel`].
    unsafe fn run<I: Isa>(into: *mut u8, a: *const u8, b: *const u8, elems: usize, ranks: u32);
}

/// An instruction set. Its unsafe methods may be called only if [`Isa::is_supported`].
pub(super) trait Isa: Sized {
    const NAME: &str;
    /// Whether it has a [`Isa::store_bf16_zipped`] of its own.
    const ZIPS_BF16: bool = false;

    fn is_supported() -> bool;

    /// `B` as a [`Kernel`], compiled with this set's target features.
    unsafe extern "C" fn kernel<B: Body>(
        into: *mut u8,
        a: *const u8,
        b: *const u8,
        elems: usize,
        ranks: u32,
    );

    /// This set's non-temporal [`CopyLines`](super::line::CopyLines).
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

/// Stops the compiler from vectorising across iterations, and emits no instruction.
///
/// It would otherwise transpose several blocks into one, which is far slower than vectorising
/// each, and would put alias checks and a second vector loop before the last few elements.
#[inline(always)]
pub(super) fn keep_loop_as_written() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// `array::map`, but always inlined, so that it is compiled for the caller's instruction set.
#[inline(always)]
pub(super) fn map<A: Copy, B: bytemuck::Zeroable + Copy, const N: usize>(
    from: [A; N],
    convert: impl Fn(A) -> B,
) -> [B; N] {
    let mut into = [B::zeroed(); N];
    for i in 0..N {
        into[i] = convert(from[i]);
    }
    into
}
