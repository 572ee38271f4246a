//! AVX2 with F16C, and AVX-512.

use std::arch::x86_64::*;

use super::Body;
use super::Isa;
use crate::backend::cpu::kernel::line::{LINE_BYTES, prefetch_within};

pub(in crate::backend::cpu::kernel) struct Avx2;

impl Isa for Avx2 {
    const NAME: &str = "avx2";
    const ZIPS_BF16: bool = true;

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

    /// Interleaves first, so that each instruction rounds sixteen values and not eight. Without that,
    /// and the branch for NaN, a narrow core cannot keep up with memory.
    #[inline(always)]
    unsafe fn store_bf16_zipped<const N: usize>(at: *mut u8, floats: &[f32; N]) -> bool {
        if !N.is_multiple_of(16) {
            return false;
        }
        // SAFETY: the CPU has AVX2, and each access is to eight floats or sixteen of the caller's
        // elements.
        unsafe {
            let pair = |i: usize| {
                let even = floats.as_ptr().add(8 * i);
                (_mm256_loadu_ps(even), _mm256_loadu_ps(even.add(N / 2)))
            };
            let mut nans = _mm256_setzero_ps();
            for (even, odd) in (0..N / 16).map(pair) {
                nans = _mm256_or_ps(nans, _mm256_cmp_ps::<_CMP_UNORD_Q>(even, odd));
            }
            if _mm256_movemask_ps(nans) != 0 {
                return false;
            }
            for i in 0..N / 16 {
                let (even, odd) = pair(i);
                let (even, odd) = (_mm256_castps_si256(even), _mm256_castps_si256(odd));
                let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
                let lost = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
                // The top bit is set if more than a half is lost, or a half of an odd value.
                let is_even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
                let excess = _mm256_subs_epu16(lost, is_even);
                let minus_carry = _mm256_cmpgt_epi16(_mm256_setzero_si256(), excess);
                _mm256_storeu_si256(at.add(32 * i).cast(), _mm256_sub_epi16(kept, minus_carry));
            }
        }
        true
    }
}

pub(in crate::backend::cpu::kernel) struct Avx512;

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
