//! Chooses a kernel of `kernels/reduce.cu`, and lays out its argument.

use std::ffi::CStr;

use ringspan_element::{Dtype, Form, Op, Reduction};

/// The kernels, as text that the driver compiles for whatever GPU it has.
pub(crate) const PTX: &str = concat!(include_str!("../kernels/reduce.ptx"), "\0");

/// One for each [`Dtype`] in its order, then those with wide accumulators.
pub(crate) const KERNELS: [&CStr; 18] = [
    c"reduce_i8",
    c"reduce_u8",
    c"reduce_i16",
    c"reduce_u16",
    c"reduce_i32",
    c"reduce_u32",
    c"reduce_i64",
    c"reduce_u64",
    c"reduce_f16",
    c"reduce_bf16",
    c"reduce_f32",
    c"reduce_f64",
    c"reduce_wide_f16",
    c"reduce_wide_bf16",
    c"reduce_mean_f16",
    c"reduce_mean_bf16",
    c"reduce_mean_f32",
    c"reduce_mean_f64",
];
const FIRST_WIDE: usize = 12;
const FIRST_MEAN: usize = 14;

/// The kernels' launch bound.
pub(crate) const BLOCK_THREADS: u32 = 256;
/// Enough to fill any GPU many times. Beyond it, threads loop.
const MAX_BLOCKS: u32 = 1 << 14;

/// The kernels' argument.
#[repr(C)]
pub(crate) struct Job {
    operands: [u64; 3],
    elems: u64,
    op: u32,
    forms: u32,
    contributions: u32,
    shrink: f32,
}

/// The index in [`KERNELS`] of the one for a reduction.
pub(crate) fn kernel(reduction: &Reduction) -> usize {
    let dtype = reduction.dtype() as usize;
    match reduction.op() {
        Op::Avg => FIRST_MEAN + dtype - Dtype::F16 as usize,
        _ if reduction.is_wide() => FIRST_WIDE + dtype - Dtype::F16 as usize,
        _ => dtype,
    }
}

/// The size of a grid with a thread for every 16 bytes of plain elements.
pub(crate) fn blocks(reduction: &Reduction, elems: u64) -> u32 {
    let blocks = elems.div_ceil(16 / reduction.dtype().bytes() * u64::from(BLOCK_THREADS));
    u32::try_from(blocks).unwrap_or(u32::MAX).clamp(1, MAX_BLOCKS)
}

impl Job {
    pub(crate) fn new(
        reduction: &Reduction,
        into: (u64, Form),
        from: (u64, Form),
        with: Option<(u64, Form)>,
        elems: u64,
    ) -> Job {
        // The numbers are those of the kernels' `enum`, whose last operator takes its first operand.
        let op = match reduction.op() {
            _ if with.is_none() => 7,
            Op::Sum | Op::Avg => 0,
            Op::Prod => 1,
            Op::Min => 2,
            Op::Max => 3,
            Op::BitAnd => 4,
            Op::BitOr => 5,
            Op::BitXor => 6,
            op => unreachable!("no kernel has the operator {op}"),
        };
        let with = with.unwrap_or(from);
        let contributions = reduction.contributions();
        let headroom = u32::BITS - (contributions - 1).leading_zeros();
        Job {
            operands: [into.0, from.0, with.0],
            elems,
            op,
            forms: into.1 as u32 | (from.1 as u32) << 1 | (with.1 as u32) << 2,
            contributions,
            shrink: f32::from_bits((127 - headroom) << 23),
        }
    }
}
