//! Test data, and the sequential reference for reductions.

use std::fmt::{Debug, Display};

use bytemuck::Pod;
use ringspan::{Number, Op, bf16, f16};

/// A well-mixed function of two numbers.
#[inline]
pub fn mix(key: u64, index: usize) -> u64 {
    let bits = key.wrapping_add(index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ (bits >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    bits ^ (bits >> 32)
}

/// `len` elements of arbitrary bits, which depend on `key` and on their position.
pub fn pattern<T: Pod>(key: u64, len: usize) -> Vec<T> {
    let (bytes, key) = (len * size_of::<T>(), mix(key, 0));
    let words: Vec<u64> = (0..bytes.div_ceil(8)).map(|index| mix(key, index)).collect();
    let mut elements = vec![T::zeroed(); len];
    bytemuck::cast_slice_mut(&mut elements)
        .copy_from_slice(&bytemuck::cast_slice::<_, u8>(&words)[..bytes]);
    elements
}

/// Asserts equal bits, and shows the first element that differs.
#[track_caller]
pub fn assert_same<T: Pod>(actual: &[T], expected: &[T], what: impl Display) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    if bytemuck::cast_slice::<_, u8>(actual) == bytemuck::cast_slice::<_, u8>(expected) {
        return;
    }
    let bytes = |index| (bytemuck::bytes_of(&actual[index]), bytemuck::bytes_of(&expected[index]));
    let mut wrong = (0..actual.len()).filter(|index| bytes(*index).0 != bytes(*index).1);
    let first = wrong.next().unwrap();
    let ((got, wanted), more, len) = (bytes(first), wrong.count(), actual.len());
    panic!("{what}: element {first} of {len} is {got:02x?}, not {wanted:02x?}; {more} more differ");
}

/// A number with a reference for its reductions.
pub trait Value: Number + Debug {
    /// The operators that the type has.
    const OPS: &[Op];

    /// An operand made from random bits, such that up to 14 give one result in any order.
    fn operand(op: Op, bits: u64) -> Self;

    /// Combines the ranks' operands one after another.
    fn reduce(op: Op, operands: impl ExactSizeIterator<Item = Self>) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            const OPS: &[Op] =
                &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor];

            #[allow(clippy::cast_possible_truncation)]
            fn operand(op: Op, bits: u64) -> Self {
                // Uniform bits would give the same result nearly everywhere for these three.
                let bits = match op {
                    Op::Prod => bits | 1,
                    Op::BitAnd => bits | bits.rotate_left(23) | bits.rotate_left(47),
                    Op::BitOr => bits & bits.rotate_left(23) & bits.rotate_left(47),
                    _ => bits,
                };
                bits as $type
            }

            fn reduce(op: Op, operands: impl ExactSizeIterator<Item = Self>) -> Self {
                let combine = |a: Self, b: Self| match op {
                    Op::Sum => a.wrapping_add(b),
                    Op::Prod => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::BitAnd => a & b,
                    Op::BitOr => a | b,
                    Op::BitXor => a ^ b,
                    _ => unreachable!("integers have no {op}"),
                };
                operands.reduce(combine).unwrap()
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);

/// A floating-point type.
pub trait Float: Value {
    /// The largest finite value.
    const MAX: Self;
    /// The least value above zero, which is subnormal.
    const TINY: Self;
    /// The positive quiet NaN with an empty payload.
    const NAN: Self;
    /// A negative signalling NaN with a payload.
    const ODD_NAN: Self;

    /// The nearest value.
    fn narrow(value: f64) -> Self;

    /// The same value.
    fn widen(self) -> f64;
}

macro_rules! floats {
    ($($type:ident: $nan:literal, $odd_nan:literal, $narrow:expr;)*) => {$(
        impl Float for $type {
            const MAX: Self = $type::MAX;
            const TINY: Self = $type::from_bits(1);
            const NAN: Self = $type::from_bits($nan);
            const ODD_NAN: Self = $type::from_bits($odd_nan);

            #[allow(clippy::cast_possible_truncation)]
            fn narrow(value: f64) -> Self {
                $narrow(value)
            }

            fn widen(self) -> f64 {
                self.into()
            }
        }

        impl Value for $type {
            const OPS: &[Op] = &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg];

            fn operand(op: Op, bits: u64) -> Self {
                Self::narrow(exact_operand(op, bits))
            }

            fn reduce(op: Op, operands: impl ExactSizeIterator<Item = Self>) -> Self {
                Self::narrow(reduce_floats(op, operands.map(Self::widen)))
            }
        }
    )*};
}

floats! {
    f16: 0x7e00, 0xfc01, f16::from_f64;
    bf16: 0x7fc0, 0xff81, bf16::from_f64;
    f32: 0x7fc0_0000, 0xff80_0001, |value| value as f32;
    f64: 0x7ff8_0000_0000_0000, 0xfff0_0000_0000_0001, |value| value;
}

#[inline]
fn exact_operand(op: Op, bits: u64) -> f64 {
    match op {
        Op::Prod => [0.5, 1.0, 2.0, 2.0, -0.5, -0.5, -1.0, -2.0][(bits & 7) as usize],
        _ => f64::from((bits & 31) as u8) - 15.0,
    }
}

#[inline]
fn reduce_floats(op: Op, operands: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = operands.len() as f64;
    let combine = |a: f64, b: f64| match op {
        Op::Sum | Op::Avg => a + b,
        Op::Prod => a * b,
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        _ => unreachable!("floats have no {op}"),
    };
    let result = operands.reduce(combine).unwrap();
    if op == Op::Avg { result / count } else { result }
}
