//! NEON. It uses assembly because our oldest Rust has no intrinsics for `f16` or for `stnp`.

use std::arch::aarch64::{float32x4_t, uint16x4_t, vld1_u16, vld1q_f32, vst1_u16, vst1q_f32};
use std::arch::{asm, is_aarch64_feature_detected};

use super::Body;
use super::{Isa, Portable};
use crate::backend::cpu::kernel::line::LINE_BYTES;

pub(in crate::backend::cpu::kernel) struct Neon;

impl Isa for Neon {
    const NAME: &str = "neon";

    fn is_supported() -> bool {
        is_aarch64_feature_detected!("neon")
    }

    #[target_feature(enable = "neon")]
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

    #[target_feature(enable = "neon")]
    #[inline]
    unsafe fn stream_lines(to: *mut u8, from: *const u8, lines: usize) {
        for line in 0..lines {
            // SAFETY: copies one of the caller's lines.
            unsafe {
                asm!(
                    "ldp {0:q}, {1:q}, [{from}]",
                    "ldp {2:q}, {3:q}, [{from}, #32]",
                    "stnp {0:q}, {1:q}, [{to}]",
                    "stnp {2:q}, {3:q}, [{to}, #32]",
                    out(vreg) _,
                    out(vreg) _,
                    out(vreg) _,
                    out(vreg) _,
                    from = in(reg) from.add(line * LINE_BYTES),
                    to = in(reg) to.add(line * LINE_BYTES),
                    options(nostack, preserves_flags),
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        if !N.is_multiple_of(4) {
            // SAFETY: it runs on any CPU.
            return unsafe { Portable::widen_f16(halves) };
        }
        let mut floats = [0.0; N];
        for (to, from) in floats.chunks_exact_mut(4).zip(halves.chunks_exact(4)) {
            // SAFETY: the CPU has NEON, and each access is to a whole chunk.
            unsafe {
                let wide: float32x4_t;
                asm!(
                    "fcvtl {:v}.4s, {:v}.4h",
                    lateout(vreg) wide,
                    in(vreg) vld1_u16(from.as_ptr()),
                    options(pure, nomem, nostack),
                );
                vst1q_f32(to.as_mut_ptr(), wide);
            }
        }
        floats
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(floats: [f32; N]) -> [u16; N] {
        if !N.is_multiple_of(4) {
            // SAFETY: it runs on any CPU.
            return unsafe { Portable::narrow_f16(floats) };
        }
        let mut halves = [0; N];
        for (to, from) in halves.chunks_exact_mut(4).zip(floats.chunks_exact(4)) {
            // SAFETY: the CPU has NEON, and each access is to a whole chunk.
            unsafe {
                let narrow: uint16x4_t;
                asm!(
                    "fcvtn {:v}.4h, {:v}.4s",
                    lateout(vreg) narrow,
                    in(vreg) vld1q_f32(from.as_ptr()),
                    options(pure, nomem, nostack),
                );
                vst1_u16(to.as_mut_ptr(), narrow);
            }
        }
        halves
    }
}
