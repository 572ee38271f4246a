//! Chooses a kernel of `kernels/reduce.cu`, and lays out its argument.

use std::ffi::CStr;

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

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of the types")]
pub enum Dtype {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

/// An operator. Floats lack the bitwise ones, and integers lack `Avg`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "docs/numerics.md defines them")]
pub enum Op {
    Sum,
    Prod,
    Min,
    Max,
    Avg,
    BitAnd,
    BitOr,
    BitXor,
}

/// How the elements of an operand are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// As the element type: a contribution, or a finished result.
    Plain,
    /// As the accumulator type: an unfinished result.
    Partial,
}

/// An operator on one element type.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub(crate) kernel: usize,
    op: u32,
    elem_bytes: u64,
    contributions: u32,
}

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

impl Reduction {
    /// `None` if the type lacks the operator, or there are no contributions.
    ///
    /// `Avg` divides by `contributions`. With `wide_halves`, sums and products of 16-bit floats
    /// accumulate in `f32`.
    pub fn new(dtype: Dtype, op: Op, contributions: u32, wide_halves: bool) -> Option<Reduction> {
        use Dtype::*;
        let float = (dtype as usize).checked_sub(F16 as usize);
        let kernel = match (op, float) {
            (Op::Avg, None) | (Op::BitAnd | Op::BitOr | Op::BitXor, Some(_)) => return None,
            (Op::Avg, Some(float)) => FIRST_MEAN + float,
            (Op::Sum | Op::Prod, Some(half @ ..2)) if wide_halves => FIRST_WIDE + half,
            _ => dtype as usize,
        };
        let op = match op {
            Op::Sum | Op::Avg => 0,
            Op::Prod => 1,
            Op::Min => 2,
            Op::Max => 3,
            Op::BitAnd => 4,
            Op::BitOr => 5,
            Op::BitXor => 6,
        };
        let elem_bytes = match dtype {
            I8 | U8 => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 => 8,
        };
        (contributions > 0).then_some(Reduction { kernel, op, elem_bytes, contributions })
    }

    /// The size of an element in that form.
    pub fn bytes(&self, form: Form) -> u64 {
        self.elem_bytes << u32::from(form == Form::Partial && self.kernel >= FIRST_WIDE)
    }

    pub(crate) fn job(
        &self,
        into: (u64, Form),
        from: (u64, Form),
        with: Option<(u64, Form)>,
        elems: u64,
    ) -> Job {
        const FIRST: u32 = 7;
        let op = if with.is_some() { self.op } else { FIRST };
        let with = with.unwrap_or(from);
        let headroom = u32::BITS - (self.contributions - 1).leading_zeros();
        Job {
            operands: [into.0, from.0, with.0],
            elems,
            op,
            forms: into.1 as u32 | (from.1 as u32) << 1 | (with.1 as u32) << 2,
            contributions: self.contributions,
            shrink: f32::from_bits((127 - headroom) << 23),
        }
    }

    /// The size of a grid with a thread for every 16 bytes of plain elements.
    pub(crate) fn blocks(&self, elems: u64) -> u32 {
        let blocks = elems.div_ceil(16 / self.elem_bytes * u64::from(BLOCK_THREADS));
        u32::try_from(blocks).unwrap_or(u32::MAX).clamp(1, MAX_BLOCKS)
    }
}
