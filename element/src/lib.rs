//! The element types and operators of Ringspan's reductions, which its CPU and GPU kernels share.
//!
//! ```
//! use ringspan_element::{Dtype, Form, Op, Reduction};
//!
//! let mean = Reduction::new(Dtype::F32, Op::Avg, 8, false).expect("floats have a mean");
//! assert_eq!((mean.bytes(Form::Plain), mean.bytes(Form::Partial)), (4, 8));
//! assert!(Reduction::new(Dtype::I32, Op::Avg, 8, false).is_none());
//! ```

use std::fmt;

/// How a reduction combines the ranks' elements.
///
/// Every rank gets the same bits, and a NaN result is always the positive quiet NaN with an empty
/// payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The least element, or NaN if any is NaN. -0 is below +0.
    Min,
    /// The greatest element, or NaN if any is NaN. +0 is above -0.
    Max,
    /// The mean, for floats only. It is summed in a wider type, and so does not overflow.
    Avg,
    /// Bitwise and, for integers only.
    BitAnd,
    /// Bitwise or, for integers only.
    BitOr,
    /// Bitwise exclusive or, for integers only.
    BitXor,
}

impl Op {
    /// Every operator, in the order of its discriminant.
    pub const ALL: &[Op] =
        &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg, Op::BitAnd, Op::BitOr, Op::BitXor];
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The type of an element, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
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

impl Dtype {
    /// Every type, in the order of its discriminant.
    pub const ALL: [Dtype; 12] = {
        use Dtype::*;
        [I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64]
    };

    /// The type as Rust spells it.
    pub const fn name(self) -> &'static str {
        let names =
            ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f16", "bf16", "f32", "f64"];
        names[self as usize]
    }

    /// The size of one element.
    #[inline]
    pub const fn size_of(self) -> usize {
        match self {
            Dtype::I8 | Dtype::U8 => 1,
            Dtype::I16 | Dtype::U16 | Dtype::F16 | Dtype::Bf16 => 2,
            Dtype::I32 | Dtype::U32 | Dtype::F32 => 4,
            Dtype::I64 | Dtype::U64 | Dtype::F64 => 8,
        }
    }

    /// The same, for lengths and offsets.
    #[inline]
    pub const fn bytes(self) -> u64 {
        self.size_of() as u64
    }

    /// Whether it is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Dtype::F16 | Dtype::Bf16 | Dtype::F32 | Dtype::F64)
    }

    /// Floats lack the bitwise operators, and integers lack [`Op::Avg`].
    #[inline]
    pub const fn supports(self, op: Op) -> bool {
        match op {
            Op::Avg => self.is_float(),
            Op::BitAnd | Op::BitOr | Op::BitXor => !self.is_float(),
            Op::Sum | Op::Prod | Op::Min | Op::Max => true,
        }
    }
}

/// How the elements of an operand are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// As the element type: a rank's contribution, or a finished result.
    Plain,
    /// As the accumulator type, in which unfinished results are kept and sent.
    Partial,
}

/// An operator on one element type, over some number of contributions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    dtype: Dtype,
    op: Op,
    contributions: u32,
    is_wide: bool,
}

impl Reduction {
    /// `None` if the type lacks the operator, or there are no contributions.
    ///
    /// [`Op::Avg`] divides by `contributions`. With `wide_halves`, sums and products of 16-bit floats
    /// accumulate in `f32`.
    #[inline]
    pub fn new(dtype: Dtype, op: Op, contributions: u32, wide_halves: bool) -> Option<Reduction> {
        let is_half = matches!(dtype, Dtype::F16 | Dtype::Bf16);
        let is_wide = op == Op::Avg || wide_halves && is_half && matches!(op, Op::Sum | Op::Prod);
        let exists = dtype.supports(op) && contributions > 0;
        exists.then_some(Reduction { dtype, op, contributions, is_wide })
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The operator.
    #[inline]
    pub fn op(&self) -> Op {
        self.op
    }

    /// How many elements make one result.
    #[inline]
    pub fn contributions(&self) -> u32 {
        self.contributions
    }

    /// Whether the accumulator is twice as wide as the element. If not, they are the same type.
    #[inline]
    pub fn is_wide(&self) -> bool {
        self.is_wide
    }

    /// The size of an element in this form.
    #[inline]
    pub fn bytes(&self, form: Form) -> u64 {
        self.dtype.bytes() << u32::from(form == Form::Partial && self.is_wide)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_are_listed_by_discriminant_and_named_in_that_order() {
        for (number, dtype) in Dtype::ALL.into_iter().enumerate() {
            assert_eq!(
                (dtype as usize, dtype.name()),
                (number, &*format!("{dtype:?}").to_lowercase())
            );
        }
    }

    #[test]
    fn operators_are_listed_by_discriminant_and_print_their_names() {
        assert_eq!(Vec::from_iter(Op::ALL.iter().map(|op| *op as u8)), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(format!("{} {}", Op::Sum, Op::BitXor), "Sum BitXor");
    }
}
