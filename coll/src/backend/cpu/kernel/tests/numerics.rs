//! The promises of `docs/numerics.md`, as known answers.

use super::reference::{Bits, Case, decode, encode, infinity, sign_bit};
use super::{FLOATS, apply, case, supported_tables};
use crate::backend::cpu::kernel::table::Table;
use ringspan_element::Form::{Partial, Plain};
use ringspan_element::{Dtype, Op};

/// Reduces one contribution after another, as a ring does.
fn reduce_in_turn(table: &Table, case: Case, contribution: impl Fn(u32) -> Vec<Bits>) -> Vec<Bits> {
    let mut sum = apply(table, case, Partial, (&contribution(0), Plain), None);
    for rank in 1..case.ranks {
        sum = apply(table, case, Partial, (&sum, Partial), Some((&contribution(rank), Plain)));
    }
    apply(table, case, Plain, (&sum, Partial), None)
}

fn extremes(dtype: Dtype) -> Vec<Bits> {
    let values = [0, 1, infinity(dtype) - 1, infinity(dtype)];
    values.into_iter().flat_map(|value| [value, value | sign_bit(dtype)]).collect()
}

#[test]
fn the_mean_of_equal_extremes_is_that_extreme() {
    for table in supported_tables() {
        for dtype in FLOATS {
            let values = extremes(dtype);
            for ranks in (1..70).chain([1000, 10_001]) {
                let got = reduce_in_turn(table, case(dtype, Op::Avg, ranks), |_| values.clone());
                assert_eq!(got, values, "{} {dtype:?} on {ranks} ranks", table.name);
            }
            let steps = if dtype == Dtype::Bf16 { 16 } else { 20 };
            let case = case(dtype, Op::Avg, 1 << steps);
            let mut sum = apply(table, case, Partial, (&values, Plain), None);
            for _ in 0..steps {
                sum = apply(table, case, Partial, (&sum, Partial), Some((&sum, Partial)));
            }
            assert_eq!(apply(table, case, Plain, (&sum, Partial), None), values, "{case:?}");
        }
    }
}

#[test]
fn the_mean_of_small_integers_is_exact() {
    for table in supported_tables() {
        for (dtype, ranks) in FLOATS.into_iter().flat_map(|d| (1..100).map(move |n| (d, n))) {
            let odd = |rank| vec![encode(dtype, f64::from(2 * rank + 1))];
            let got = reduce_in_turn(table, case(dtype, Op::Avg, ranks), odd);
            assert_eq!(decode(dtype, got[0]), f64::from(ranks), "{} {dtype:?}", table.name);
        }
    }
}

#[test]
fn a_tiny_mean_survives_huge_values_that_cancel() {
    for table in supported_tables() {
        for dtype in FLOATS {
            let max = infinity(dtype) - 1;
            let values = [max, max, max | sign_bit(dtype), max | sign_bit(dtype), 15];
            let got = reduce_in_turn(table, case(dtype, Op::Avg, 5), |r| vec![values[r as usize]]);
            assert_eq!(got, [3], "{} {dtype:?}", table.name);
        }
    }
}

#[test]
fn reproducible_halves_round_once() {
    for table in supported_tables() {
        for (dtype, large) in [(Dtype::Bf16, 256.0), (Dtype::F16, 2048.0)] {
            for (reproducible, expected) in [(false, large), (true, large + 16.0)] {
                let case = Case { reproducible, ..case(dtype, Op::Sum, 16) };
                let value = |rank| vec![encode(dtype, if rank == 0 { large } else { 1.0 })];
                assert_eq!(decode(dtype, reduce_in_turn(table, case, value)[0]), expected);
            }
        }
    }
}

#[test]
fn every_half_widens_exactly_and_narrows_to_nearest_even() {
    let tables = supported_tables();
    for dtype in [Dtype::F16, Dtype::Bf16] {
        let case = Case { reproducible: true, ..case(dtype, Op::Sum, 1) };
        let halves: Vec<Bits> = (0..1 << 16).collect();
        let exact: Vec<Bits> =
            halves.iter().map(|&h| encode(Dtype::F32, decode(dtype, h))).collect();

        // Each half, the tie between it and the next, and the floats on either side of both.
        let mut floats = Vec::new();
        for (i, &float) in exact.iter().enumerate() {
            let next = exact[(i + 1) % exact.len()];
            let tie = (decode(Dtype::F32, float) + decode(Dtype::F32, next)) / 2.0;
            floats.extend([float, encode(Dtype::F32, tie)]);
        }
        floats.extend([encode(Dtype::F32, 65520.0), 0x7f7f_8000, 0xffff_fffe]);
        let floats: Vec<Bits> = floats.iter().flat_map(|&f| [f.max(1) - 1, f, f + 1]).collect();
        let rounded: Vec<Bits> =
            floats.iter().map(|&float| encode(dtype, decode(Dtype::F32, float))).collect();

        // Runs of 7 take the scalar path.
        for (table, run) in tables.iter().flat_map(|table| [(table, 4096), (table, 7)]) {
            for (from, expected) in halves.chunks(run).zip(exact.chunks(run)) {
                let got = apply(table, case, Partial, (from, Plain), None);
                assert_eq!(got, expected, "{} {dtype:?}", table.name);
            }
            for (from, expected) in floats.chunks(run).zip(rounded.chunks(run)) {
                let got = apply(table, case, Plain, (from, Partial), None);
                assert_eq!(got, expected, "{} {dtype:?}", table.name);
            }
        }
    }
}

/// These have a rounding of their own, which a block with a NaN in it does not use.
#[test]
fn plain_bf16_sums_and_products_round_to_nearest_even() {
    let (dtype, all) = (Dtype::Bf16, Vec::from_iter(0..1 << 16));
    // Ties, near ties, underflow, overflow and new NaNs all come of these.
    for other in [0x0001, 0x3f80, 0x3f81, 0xbfc0, 0x3fff, 0x7b00, 0xff80] {
        for op in [Op::Sum, Op::Prod] {
            let (case, others) = (case(dtype, op, 2), vec![other; all.len()]);
            let reference = |&it| case.apply(Plain, (it, Plain), Some((other, Plain)));
            let expected = Vec::from_iter(all.iter().map(reference));
            for table in supported_tables() {
                let got = apply(table, case, Plain, (&all, Plain), Some((&others, Plain)));
                let wrong = got.iter().zip(&expected).position(|(got, expected)| got != expected);
                assert_eq!(wrong, None, "{} {op:?} with {other:#x}", table.name);
            }
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod foreign_environment {
    use std::arch::asm;

    use super::*;

    /// Flush to zero, round up, and (on x86) trap on everything.
    #[cfg(target_arch = "x86_64")]
    const MODES: [u64; 3] = [0x9fc0, 0x5f80, 0];
    #[cfg(target_arch = "aarch64")]
    const MODES: [u64; 3] = [1 << 24, 1 << 22, 1 << 26];

    /// Sets the control word, and returns its old value without the exception flags.
    ///
    /// # Safety
    ///
    /// No float arithmetic may run until the old value is set again.
    #[inline(never)]
    unsafe fn swap_mode(mode: u64) -> u64 {
        let mut old = 0u64;
        // SAFETY: the caller restores the word, and both operands are live locals.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const mode);
            #[cfg(target_arch = "aarch64")]
            asm!("mrs {0}, fpcr", "msr fpcr, {1}", inout(reg) old, in(reg) mode);
        }
        old & !0x3f
    }

    #[test]
    fn the_callers_float_mode_neither_matters_nor_changes() {
        for table in supported_tables() {
            for (dtype, op) in FLOATS.into_iter().flat_map(|d| [(d, Op::Sum), (d, Op::Avg)]) {
                let case = case(dtype, op, 2);
                let a = [1, encode(dtype, 1.0), infinity(dtype)].repeat(15);
                let b = vec![3; a.len()];
                let expected: Vec<Bits> =
                    a.iter().map(|&a| case.apply(Plain, (a, Plain), Some((3, Plain)))).collect();
                for mode in MODES {
                    // SAFETY: `apply` computes with floats only in the kernel, which is under test.
                    let (got, after) = unsafe {
                        let before = swap_mode(mode);
                        (
                            apply(table, case, Plain, (&a, Plain), Some((&b, Plain))),
                            swap_mode(before),
                        )
                    };
                    assert_eq!(got, expected, "{} {case:?} in mode {mode:#x}", table.name);
                    assert_eq!(after, mode);
                }
            }
        }
    }
}
