//! The operators, on one pair of accumulators. None branches, so that all of them vectorise.

use bytemuck::Pod;

/// A type that kernels compute in.
pub(super) trait Lane: Pod {
    const IS_FLOAT: bool;

    /// Replaces any NaN by the positive quiet one with an empty payload.
    ///
    /// CPUs differ in which NaN an operation yields, and on x86 it depends on the operands' order.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

/// Combines two values. Apart from [`First`], the order matters only to the payload of a NaN.
pub(super) trait Operator<L> {
    fn combine(a: L, b: L) -> L;
}

pub(super) struct Sum;
pub(super) struct Prod;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct And;
pub(super) struct Or;
pub(super) struct Xor;

/// Ignores its second operand, which turns a kernel into a conversion.
pub(super) struct First;

impl<L> Operator<L> for First {
    #[inline(always)]
    fn combine(a: L, _: L) -> L {
        a
    }
}

macro_rules! operators {
    ($lane:ty, |$a:ident, $b:ident| $($operator:ident => $result:expr),* $(,)?) => {$(
        impl Operator<$lane> for $operator {
            #[inline(always)]
            fn combine($a: $lane, $b: $lane) -> $lane {
                $result
            }
        }
    )*};
}

macro_rules! integers {
    ($($lane:ty),*) => {$(
        impl Lane for $lane {
            const IS_FLOAT: bool = false;
        }

        operators! { $lane, |a, b|
            Sum => a.wrapping_add(b),
            Prod => a.wrapping_mul(b),
            Min => if a < b { a } else { b },
            Max => if a > b { a } else { b },
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);

macro_rules! floats {
    ($($lane:ident: $nan:literal),*) => {$(
        impl Lane for $lane {
            const IS_FLOAT: bool = true;

            #[inline(always)]
            fn canonical(self) -> Self {
                // Chosen as integers, since the compiler may take one float NaN for another.
                $lane::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }

        operators! { $lane, |a, b|
            Sum => a + b,
            Prod => a * b,
            // The two choices differ only for zeros of unlike sign and for NaN, when they are `b`
            // and `a`. Merging their bits then keeps the minus sign, or the NaN.
            Min => {
                let (one, other) = (if a < b { a } else { b }, if b < a { b } else { a });
                $lane::from_bits(one.to_bits() | other.to_bits())
            },
            Max => -Min::combine(-a, -b),
        }
    )*};
}

floats!(f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);

/// The accumulator of an `f64` mean: two sums that are kept apart.
pub(super) type Pair = [f64; 2];

impl Lane for Pair {
    const IS_FLOAT: bool = true;

    #[inline(always)]
    fn canonical(self) -> Self {
        [self[0].canonical(), self[1].canonical()]
    }
}

operators! { Pair, |a, b| Sum => [a[0] + b[0], a[1] + b[1]] }
