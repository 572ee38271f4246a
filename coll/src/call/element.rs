//! Gives a Rust type its name as a value.

use std::any::TypeId;

use bytemuck::Pod;
use half::{bf16, f16};
use ringspan_element::Dtype;

/// A type that can be reduced: an integer of up to 64 bits, [`f16`](struct@f16), [`bf16`], `f32` or
/// `f64`. Between ranks, `usize` and `isize` are the same as `u64` and `i64`.
///
/// The trait is sealed, since each of these types has its own kernels.
pub trait Number: Pod + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

/// The type of a call's elements. Ranks always compare lengths in bytes, and also the types of those
/// that pass numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    pub(crate) dtype: Option<Dtype>,
    pub(crate) bytes: usize,
}

impl Element {
    /// Elements of this size that can be moved, but not reduced.
    #[inline]
    pub const fn opaque(bytes: usize) -> Element {
        Element { dtype: None, bytes }
    }
}

impl From<Dtype> for Element {
    #[inline]
    fn from(dtype: Dtype) -> Element {
        Element { dtype: Some(dtype), bytes: dtype.size_of() }
    }
}

macro_rules! numbers {
    ($($type:ident: $dtype:ident),*) => {
        impl Element {
            /// The comparisons fold to a constant.
            #[inline]
            pub(crate) fn of<T: Pod>() -> Element {
                $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                    return Dtype::$dtype.into();
                })*
                Element::opaque(size_of::<T>())
            }
        }

        $(
            const _: () = assert!(size_of::<$type>() == Dtype::$dtype.size_of());
            impl sealed::Sealed for $type {}
            impl Number for $type {}
        )*
    };
}

numbers! {
    i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64, isize: I64,
    usize: U64, f16: F16, bf16: Bf16, f32: F32, f64: F64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_finds_its_name_and_size() {
        assert_eq!(Element::of::<bf16>(), Dtype::Bf16.into());
        assert_eq!(Element::of::<f16>(), Dtype::F16.into());
        assert_eq!(Element::of::<usize>(), Element::of::<u64>());
        assert_eq!(Element::of::<[u8; 4]>(), Element::opaque(4));
        assert_eq!((Dtype::Bf16.name(), Dtype::Bf16.bytes()), ("bf16", 2));
        assert_eq!((Dtype::U64.name(), Dtype::U64.bytes()), ("u64", 8));
    }
}
