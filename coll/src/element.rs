//! The element types and operators of a reduction.

use std::any::TypeId;
use std::fmt;

use half::{bf16, f16};

/// How a reduction combines the ranks' elements.
///
/// Every rank gets the same bits, and a NaN result is always the positive quiet NaN with an empty
/// payload. `docs/numerics.md` describes the rounding.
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

impl Dtype {
    pub(crate) fn is_float(self) -> bool {
        matches!(self, Dtype::F16 | Dtype::Bf16 | Dtype::F32 | Dtype::F64)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A type that can be reduced: `i8` to `i64`, `u8` to `u64`, [`f16`](struct@f16), [`bf16`], `f32`
/// or `f64`.
///
/// The trait is sealed, since each of these types has its own kernels.
pub trait Number: bytemuck::Pod + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! numbers {
    ($($variant:ident: $type:ident),*) => {
        /// The run-time name of a [`Number`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        #[allow(missing_docs, reason = "the names are those of the types")]
        pub enum Dtype {
            $($variant),*
        }

        impl Dtype {
            /// Every type, in the order of its discriminant.
            pub(crate) const ALL: [Dtype; 12] = [$(Dtype::$variant),*];

            /// The size of one element.
            #[inline]
            pub const fn size_of(self) -> usize {
                match self {
                    $(Dtype::$variant => size_of::<$type>()),*
                }
            }

            /// The same, for lengths and offsets.
            #[inline]
            pub(crate) const fn bytes(self) -> u64 {
                self.size_of() as u64
            }

            /// The type as Rust spells it.
            pub(crate) const fn name(self) -> &'static str {
                match self {
                    $(Dtype::$variant => stringify!($type)),*
                }
            }

            /// The name of `T`, if it is a [`Number`]. The comparisons fold to a constant.
            #[inline]
            pub(crate) fn of<T: 'static>() -> Option<Dtype> {
                $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                    return Some(Dtype::$variant);
                })*
                None
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Number for $type {}
        )*
    };
}

numbers! {
    I8: i8, U8: u8, I16: i16, U16: u16, I32: i32, U32: u32, I64: i64, U64: u64,
    F16: f16, Bf16: bf16, F32: f32, F64: f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_finds_its_name_and_size() {
        assert_eq!(Dtype::of::<bf16>(), Some(Dtype::Bf16));
        assert_eq!(Dtype::of::<f16>(), Some(Dtype::F16));
        assert_eq!(Dtype::of::<[u8; 4]>(), None);
        assert_eq!((Dtype::Bf16.name(), Dtype::Bf16.bytes()), ("bf16", 2));
        assert_eq!((Dtype::U64.name(), Dtype::U64.bytes()), ("u64", 8));
    }

    #[test]
    fn operators_are_listed_by_discriminant_and_print_their_names() {
        assert_eq!(Vec::from_iter(Op::ALL.iter().map(|op| *op as u8)), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(format!("{} {}", Op::Sum, Op::BitXor), "Sum BitXor");
    }
}
