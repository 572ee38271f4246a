//! AVX2 with F16C, and AVX-512.

use std::arch::x86_64::*;

use super::Isa;
use crate::kernel::streaming::{LINE_BYTES, prefetch_within};
use crate::kernel::sweep::Body;

pub(in crate::kernel) struct Avx2;

impl Isa for Avx2 {
    const NAME: &str = "avx2";

    fn is_supported() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "avx2,f16c")]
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

    #[target_feature(enable = "avx2")]
    #[inline]
    unsafe fn stream_lines(to: *mut u8, from: *const u8, lines: usize) {
        for line in 0..lines {
            prefetch_within(from, line, lines);
            // SAFETY: one of the caller's lines, which are aligned in `to`.
            unsafe {
                let from = from.add(line * LINE_BYTES).cast::<__m256i>();
                let to = to.add(line * LINE_BYTES).cast::<__m256i>();
                let (low, high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                _mm256_stream_si256(to, low);
                _mm256_stream_si256(to.add(1), high);
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        let mut floats = [0.0; N];
        // SAFETY: the CPU has F16C, and each access is to a whole chunk.
        unsafe {
            for (to, from) in floats.chunks_exact_mut(8).zip(halves.chunks_exact(8)) {
                let wide = _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().cast()));
                _mm256_storeu_ps(to.as_mut_ptr(), wide);
            }
            for i in N - N % 8..N {
                floats[i] = _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(halves[i].into())));
            }
        }
        floats
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(floats: [f32; N]) -> [u16; N] {
        let mut halves = [0; N];
        // SAFETY: the CPU has F16C, and each access is to a whole chunk.
        unsafe {
            for (to, from) in halves.chunks_exact_mut(8).zip(floats.chunks_exact(8)) {
                let wide = _mm256_loadu_ps(from.as_ptr());
                let narrow = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                _mm_storeu_si128(to.as_mut_ptr().cast(), narrow);
            }
            for i in N - N % 8..N {
                let narrow = _mm_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm_set_ss(floats[i]));
                halves[i] = bytemuck::cast::<__m128i, [u16; 8]>(narrow)[0];
            }
        }
        halves
    }
}

pub(in crate::kernel) struct Avx512;

impl Isa for Avx512 {
    const NAME: &str = "avx512";

    fn is_supported() -> bool {
        Avx2::is_supported()
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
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

    #[target_feature(enable = "avx512f")]
    #[inline]
    unsafe fn stream_lines(to: *mut u8, from: *const u8, lines: usize) {
        for line in 0..lines {
            let at = line * LINE_BYTES;
            prefetch_within(from, line, lines);
            // SAFETY: one of the caller's lines, which are aligned in `to`.
            unsafe {
                _mm512_stream_si512(to.add(at).cast(), _mm512_loadu_si512(from.add(at).cast()));
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        // SAFETY: the CPU has AVX-512 and AVX2, and each access is to a whole chunk.
        unsafe {
            if !N.is_multiple_of(16) {
                return Avx2::widen_f16(halves);
            }
            let mut floats = [0.0; N];
            for (to, from) in floats.chunks_exact_mut(16).zip(halves.chunks_exact(16)) {
                let wide = _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast()));
                _mm512_storeu_ps(to.as_mut_ptr(), wide);
            }
            floats
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(floats: [f32; N]) -> [u16; N] {
        // SAFETY: the CPU has AVX-512 and AVX2, and each access is to a whole chunk.
        unsafe {
            if !N.is_multiple_of(16) {
                return Avx2::narrow_f16(floats);
            }
            let mut halves = [0; N];
            for (to, from) in halves.chunks_exact_mut(16).zip(floats.chunks_exact(16)) {
                let wide = _mm512_loadu_ps(from.as_ptr());
                let narrow = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                _mm256_storeu_si256(to.as_mut_ptr().cast(), narrow);
            }
            halves
        }
    }
}
