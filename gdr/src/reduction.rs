//! Chooses a kernel of `kernels/reduce.cu`, and lays out its argument.

use ringspan_element::{Dtype, Form, Op, Reduction};

/// The kernels, as text that the driver compiles for whatever GPU it has.
pub(crate) const PTX: &str = concat!(include_str!("../kernels/reduce.ptx"), "\0");

/// Where each family of kernels starts in [`kernel_names`].
const FIRST_WIDE: usize = Dtype::ALL.len();
const FIRST_MEAN: usize = FIRST_WIDE + HALVES.len();
const HALVES: [Dtype; 2] = [Dtype::F16, Dtype::Bf16];
const FLOATS: [Dtype; 4] = [Dtype::F16, Dtype::Bf16, Dtype::F32, Dtype::F64];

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
    /// One bit for each operand, set if its form is `Partial`.
    forms: u32,
    contributions: u32,
    /// The largest power of two that is at most `1 / contributions`.
    shrink: f32,
}

/// The kernels' names, each ending in a NUL: one for every type, then those that sum 16-bit floats
/// in `f32`, then those for means.
pub(crate) fn kernel_names() -> impl Iterator<Item = String> {
    let plain = Dtype::ALL.map(|dtype| format!("reduce_{}\0", dtype.name()));
    let wide = HALVES.map(|dtype| format!("reduce_wide_{}\0", dtype.name()));
    let mean = FLOATS.map(|dtype| format!("reduce_mean_{}\0", dtype.name()));
    plain.into_iter().chain(wide).chain(mean)
}

/// The index in [`kernel_names`] of the kernel for a reduction.
pub(crate) fn kernel_index(reduction: &Reduction) -> usize {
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
        // The numbers are those of the kernels' `enum`. Operator 7 just takes its first operand, and
        // so converts it.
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
