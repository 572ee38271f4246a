//! A model of docs/numerics.md, one element at a time. It computes in `i128` and `f64` and then
//! narrows, where the kernels work in the accumulator's own type.

#![allow(clippy::cast_possible_truncation, reason = "the casts are the roundings")]

use half::{bf16, f16};
use ringspan_gdr::Dtype::{self, *};
use ringspan_gdr::{Form, Op};

/// An element's bits, and their form.
pub(crate) type Value = (u128, Form);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Model {
    pub(crate) dtype: Dtype,
    pub(crate) op: Op,
    pub(crate) ranks: u32,
    pub(crate) wide_halves: bool,
}

pub(crate) fn is_float(dtype: Dtype) -> bool {
    matches!(dtype, F16 | Bf16 | F32 | F64)
}

pub(crate) fn width(dtype: Dtype) -> usize {
    match dtype {
        I8 | U8 => 1,
        I16 | U16 | F16 | Bf16 => 2,
        I32 | U32 | F32 => 4,
        I64 | U64 | F64 => 8,
    }
}

pub(crate) fn largest(dtype: Dtype) -> f64 {
    match dtype {
        F16 => f16::MAX.into(),
        Bf16 => bf16::MAX.into(),
        F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}

fn decode(dtype: Dtype, bits: u128) -> f64 {
    match dtype {
        F16 => f16::from_bits(bits as u16).into(),
        Bf16 => bf16::from_bits(bits as u16).into(),
        F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits as u64),
    }
}

pub(crate) fn encode(dtype: Dtype, value: f64) -> u128 {
    match (dtype, value.is_nan()) {
        (F16, true) => 0x7e00,
        (Bf16, true) => 0x7fc0,
        (F32, true) => 0x7fc0_0000,
        (_, true) => 0x7ff8 << 48,
        (F16, _) => f16::from_f32(value as f32).to_bits().into(),
        (Bf16, _) => bf16::from_f32(value as f32).to_bits().into(),
        (F32, _) => (value as f32).to_bits().into(),
        _ => value.to_bits().into(),
    }
}

impl Model {
    pub(crate) fn exists(&self) -> bool {
        match self.op {
            Op::Avg => is_float(self.dtype),
            Op::BitAnd | Op::BitOr | Op::BitXor => !is_float(self.dtype),
            _ => true,
        }
    }

    /// The type of a form's words, and how many make an element.
    pub(crate) fn layout(&self, form: Form) -> (Dtype, usize) {
        match (form, self.dtype, self.op) {
            (Form::Partial, F16 | Bf16, Op::Avg) => (F32, 1),
            (Form::Partial, F16 | Bf16, Op::Sum | Op::Prod) if self.wide_halves => (F32, 1),
            (Form::Partial, F32, Op::Avg) => (F64, 1),
            (Form::Partial, F64, Op::Avg) => (F64, 2),
            _ => (self.dtype, 1),
        }
    }

    pub(crate) fn bytes(&self, form: Form) -> usize {
        let (dtype, words) = self.layout(form);
        width(dtype) * words
    }

    pub(crate) fn apply(&self, into: Form, from: Value, with: Option<Value>) -> u128 {
        if !is_float(self.dtype) {
            return with.map_or(from.0, |with| self.integer(from.0, with.0));
        }
        let mut result = self.load(from);
        if let Some(with) = with.map(|with| self.load(with)) {
            result = [0, 1].map(|i| self.round(self.float(result[i], with[i])));
        }
        match (self.layout(into), into, self.op) {
            ((_, 2), ..) => encode(F64, result[0]) | encode(F64, result[1]) << 64,
            ((dtype, _), Form::Plain, Op::Avg) => encode(dtype, self.mean(result)),
            ((dtype, _), ..) => encode(dtype, result[0]),
        }
    }

    fn integer(&self, a: u128, b: u128) -> u128 {
        let spare = 128 - 8 * width(self.dtype);
        let signed = matches!(self.dtype, I8 | I16 | I32 | I64);
        let [a, b] = [a, b].map(|x| if signed { (x << spare) as i128 >> spare } else { x as i128 });
        let result = match self.op {
            Op::Sum | Op::Avg => a + b,
            Op::Prod => a.wrapping_mul(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            Op::BitAnd => a & b,
            Op::BitOr => a | b,
            Op::BitXor => a ^ b,
            op => unimplemented!("{op}"),
        };
        (result as u128) << spare >> spare
    }

    fn float(&self, a: f64, b: f64) -> f64 {
        match self.op {
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            Op::Prod => a * b,
            Op::Min => std::cmp::min_by(a, b, f64::total_cmp),
            Op::Max => std::cmp::max_by(a, b, f64::total_cmp),
            _ => a + b,
        }
    }

    /// To the accumulator's precision.
    fn round(&self, value: f64) -> f64 {
        if self.layout(Form::Partial).0 == F64 { value } else { f64::from(value as f32) }
    }

    fn power(&self) -> f64 {
        u64::from(self.ranks).next_power_of_two() as f64
    }

    fn load(&self, (bits, form): Value) -> [f64; 2] {
        let value = decode(self.layout(form).0, bits);
        match (form, self.op, self.dtype) {
            (Form::Plain, Op::Avg, Bf16) => [self.round(value / self.power()), 0.0],
            (Form::Plain, Op::Avg, F64) if value.abs() < 2f64.powi(-900) => [-0.0, value],
            (Form::Plain, Op::Avg, F64) => [value / self.power(), -0.0],
            _ => [value, decode(F64, bits >> 64)],
        }
    }

    fn mean(&self, [sum, tiny]: [f64; 2]) -> f64 {
        let count = self.round(self.ranks.into());
        let (sum, divisor) = match self.dtype {
            F64 if sum.abs() < 2f64.powi(900) => (sum * self.power() + tiny, count),
            F64 | Bf16 => (sum, count / self.power()),
            _ => (sum, count),
        };
        let limit = largest(self.dtype);
        match sum.is_finite() && sum.abs() >= self.round(limit * divisor) {
            true => limit.copysign(sum),
            false => sum / divisor,
        }
    }
}
