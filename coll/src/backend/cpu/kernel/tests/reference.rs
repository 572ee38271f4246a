//! A slow scalar model that shares no code with the kernels.
//!
//! Integers are computed in `i128`. Floats are decoded field by field into `f64`, and rounded back
//! by searching for the nearest bit pattern.

use ringspan_element::Form;
use ringspan_element::{Dtype, Op};

/// A stored element, in the low bits.
pub(super) type Bits = u128;

/// The widths of a float type's exponent and fraction.
fn fields(dtype: Dtype) -> Option<(u32, u32)> {
    match dtype {
        Dtype::F16 => Some((5, 10)),
        Dtype::Bf16 => Some((8, 7)),
        Dtype::F32 => Some((8, 23)),
        Dtype::F64 => Some((11, 52)),
        _ => None,
    }
}

pub(super) fn is_float(dtype: Dtype) -> bool {
    fields(dtype).is_some()
}

pub(super) fn sign_bit(dtype: Dtype) -> Bits {
    1 << (8 * dtype.bytes() - 1)
}

/// The bits of +∞, which follow those of the largest finite value.
pub(super) fn infinity(dtype: Dtype) -> Bits {
    let (exponent, fraction) = fields(dtype).unwrap();
    ((1 << exponent) - 1) << fraction
}

fn magnitude(dtype: Dtype, bits: Bits) -> f64 {
    let (exponent_bits, fraction_bits) = fields(dtype).unwrap();
    let exponent = i32::try_from(bits >> fraction_bits).unwrap();
    let fraction = (bits % (1 << fraction_bits)) as f64 / f64::from(1 << fraction_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    (fraction + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) - bias)
}

pub(super) fn decode(dtype: Dtype, bits: Bits) -> f64 {
    let rest = bits & (sign_bit(dtype) - 1);
    let value = match dtype {
        Dtype::F64 => f64::from_bits(rest.try_into().unwrap()),
        _ if rest > infinity(dtype) => f64::NAN,
        _ if rest == infinity(dtype) => f64::INFINITY,
        _ => magnitude(dtype, rest),
    };
    if bits == rest { value } else { -value }
}

pub(super) fn encode(dtype: Dtype, value: f64) -> Bits {
    if value.is_nan() {
        return infinity(dtype) | 1 << (fields(dtype).unwrap().1 - 1);
    }
    if dtype == Dtype::F64 {
        return value.to_bits().into();
    }
    let (mut low, mut high) = (0, infinity(dtype));
    while high - low > 1 {
        let middle = (low + high) / 2;
        *if magnitude(dtype, middle) <= value.abs() { &mut low } else { &mut high } = middle;
    }
    let tie = (magnitude(dtype, low) + magnitude(dtype, high)) / 2.0;
    let nearest =
        if value.abs() < tie || (value.abs() == tie && low % 2 == 0) { low } else { high };
    nearest | if value.is_sign_negative() { sign_bit(dtype) } else { 0 }
}

/// What a reduction is made from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) dtype: Dtype,
    pub(super) op: Op,
    pub(super) ranks: u32,
    pub(super) reproducible: bool,
}

impl Case {
    pub(super) fn exists(self) -> bool {
        match self.op {
            Op::Avg => is_float(self.dtype),
            Op::BitAnd | Op::BitOr | Op::BitXor => !is_float(self.dtype),
            _ => true,
        }
    }

    pub(super) fn is_wide(self) -> bool {
        let half = matches!(self.dtype, Dtype::F16 | Dtype::Bf16);
        self.op == Op::Avg || (self.reproducible && half && matches!(self.op, Op::Sum | Op::Prod))
    }

    pub(super) fn bytes(self, form: Form) -> usize {
        let wide = self.is_wide() && form == Form::Partial;
        usize::try_from(self.dtype.bytes() << u32::from(wide)).unwrap()
    }

    /// The accumulator's type, or that of each half of a pair.
    pub(super) fn accumulator(self) -> Dtype {
        match self.dtype {
            Dtype::F16 | Dtype::Bf16 if self.is_wide() => Dtype::F32,
            Dtype::F32 if self.is_wide() => Dtype::F64,
            dtype => dtype,
        }
    }

    pub(super) fn is_pair(self) -> bool {
        self.dtype == Dtype::F64 && self.op == Op::Avg
    }

    /// One element of `Kernels::apply`.
    pub(super) fn apply(self, into: Form, from: (Bits, Form), with: Option<(Bits, Form)>) -> Bits {
        if !is_float(self.dtype) {
            return with.map_or(from.0, |with| self.combine_integers(from.0, with.0));
        }
        let mut sums = self.enter(from);
        if let Some(with) = with.map(|with| self.enter(with)) {
            sums = [0, 1].map(|half| self.round(self.combine_floats(sums[half], with[half])));
        }
        match into {
            Form::Plain if self.op == Op::Avg => encode(self.dtype, self.mean(sums)),
            Form::Plain => encode(self.dtype, sums[0]),
            Form::Partial if self.is_pair() => {
                encode(Dtype::F64, sums[0]) | encode(Dtype::F64, sums[1]) << 64
            }
            Form::Partial => encode(self.accumulator(), sums[0]),
        }
    }

    fn combine_integers(self, a: Bits, b: Bits) -> Bits {
        let sign = sign_bit(self.dtype);
        let signed = self.dtype.name().starts_with('i');
        let value = |bits: Bits| bits as i128 - if signed { 2 * (bits & sign) as i128 } else { 0 };
        let (a, b) = (value(a), value(b));
        let result = match self.op {
            Op::Sum => a + b,
            Op::Prod => a.wrapping_mul(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            Op::BitAnd => a & b,
            Op::BitOr => a | b,
            Op::BitXor => a ^ b,
            op => unreachable!("integers have no {op}"),
        };
        result as Bits & (2 * sign - 1)
    }

    fn combine_floats(self, a: f64, b: f64) -> f64 {
        match self.op {
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            Op::Sum | Op::Avg => a + b,
            Op::Prod => a * b,
            Op::Min => std::cmp::min_by(a, b, f64::total_cmp),
            Op::Max => std::cmp::max_by(a, b, f64::total_cmp),
            _ => unreachable!(),
        }
    }

    fn round(self, value: f64) -> f64 {
        decode(self.accumulator(), encode(self.accumulator(), value))
    }

    /// What contributions are divided by as they enter the accumulator.
    fn scale(self) -> f64 {
        let scaled = self.op == Op::Avg && matches!(self.dtype, Dtype::Bf16 | Dtype::F64);
        if scaled { u64::from(self.ranks).next_power_of_two() as f64 } else { 1.0 }
    }

    fn enter(self, (bits, form): (Bits, Form)) -> [f64; 2] {
        match form {
            Form::Partial if self.is_pair() => {
                [bits % (1 << 64), bits >> 64].map(|half| decode(Dtype::F64, half))
            }
            Form::Partial => [decode(self.accumulator(), bits), -0.0],
            Form::Plain => match decode(self.dtype, bits) {
                value if self.is_pair() && value.abs() < 2f64.powi(-900) => [-0.0, value],
                value => [self.round(value / self.scale()), -0.0],
            },
        }
    }

    fn mean(self, [sum, tiny]: [f64; 2]) -> f64 {
        let count = self.round(self.ranks.into());
        let (sum, divisor) = if self.is_pair() && sum.abs() < 2f64.powi(900) {
            (sum * self.scale() + tiny, count)
        } else {
            (sum, count / self.scale())
        };
        let max = decode(self.dtype, infinity(self.dtype) - 1);
        if sum.is_finite() && sum.abs() >= self.round(max * divisor) {
            return max.copysign(sum);
        }
        self.round(sum / divisor)
    }
}
