//! The values that ranks contribute, and the result that they must get.
//!
//! A value is a hash of its position, its rank and a salt, so data that is misplaced, comes from
//! the wrong rank or is left from an earlier call does not match. Values repeat with a prime
//! period, which lets a buffer be filled with `memcpy` and checked with `memcmp`.
//!
//! Results are compared bit for bit, so every partial result must be exact, in any order and for
//! any number of ranks. To that end only a *window* of ranks contributes at each position, with
//! small integers, and the other ranks give a value that changes nothing. The window moves with
//! the position, so that each rank has its turn.
//!
//! | Operator | Window | Values in it |
//! |---|---|---|
//! | integer sum, product, xor | 256 | Odd, and wrapping |
//! | float sum, mean | 16 to 256 | Positive, with a sum that fits the significand |
//! | float product | 8 | One of up to 7 bits, times -1, 2 or -2 |
//! | min, max, and, or | 1 | The result itself |
//!
//! A mean is that exact sum over the number of ranks, rounded to nearest.

use ringspan::{Op, bf16, f16};

use crate::sweep::{Case, Dtype};

const MAX_WINDOW: usize = 256;

/// An element as it lies in memory, in the first bytes of the array.
pub(super) type Element = [u8; 8];

/// The data of one call.
pub(super) struct Pattern {
    dtype: Dtype,
    op: Op,
    ranks: usize,
    window: usize,
    period: usize,
    salt: u32,
}

impl Pattern {
    pub(super) fn new(case: &Case, salt: u32) -> Self {
        let window = match (case.op, precision(case.dtype)) {
            (Op::Min | Op::Max | Op::BitAnd | Op::BitOr, _) => 1,
            (Op::Prod, Some(_)) => 8,
            (_, Some(precision)) => MAX_WINDOW.min(1 << (precision - 4).min(16)),
            (_, None) => MAX_WINDOW,
        };
        // If the period divided a shard's length, all the shards of an input would be alike.
        let period = if case.count.is_multiple_of(1021) { 1019 } else { 1021 };
        let Case { dtype, op, ranks, .. } = *case;
        Self { dtype, op, ranks, window: window.min(ranks), period, salt }
    }

    /// The number of elements after which the values repeat.
    pub(super) fn period(&self) -> usize {
        self.period
    }

    /// What `rank` holds at `position` in a collective that only moves data: any bits.
    pub(super) fn payload(&self, rank: usize, position: usize) -> Element {
        self.hash(rank, position).to_ne_bytes()
    }

    /// What `rank` contributes at `position` to a reduction.
    pub(super) fn contribution(&self, rank: usize, position: usize) -> Element {
        let place = (rank + self.ranks - self.window_start(position)) % self.ranks;
        let value = if place < self.window {
            self.term(place, position)
        } else {
            self.neutral(rank, position)
        };
        encode(self.dtype, value)
    }

    /// The result of the reduction at `position`.
    pub(super) fn reduced(&self, position: usize) -> Element {
        let combine = match self.op {
            Op::Prod => i64::wrapping_mul,
            Op::BitXor => |a, b| a ^ b,
            _ => i64::wrapping_add,
        };
        let terms = (1..self.window).map(|place| self.term(place, position));
        let total = terms.fold(self.term(0, position), combine);
        match self.op {
            Op::Avg => encode_float(self.dtype, total as f64 / self.ranks as f64),
            _ => encode(self.dtype, total),
        }
    }

    fn window_start(&self, position: usize) -> usize {
        (position % self.period + self.salt as usize) * self.window % self.ranks
    }

    /// The value of the rank at `place` in the window. Leaving it out changes the result.
    fn term(&self, place: usize, position: usize) -> i64 {
        let hash = self.hash(place, position);
        match (self.op, precision(self.dtype)) {
            (Op::Min, _) => self.below_middle(hash),
            (Op::Max, _) => self.above_middle(hash),
            (Op::BitAnd, _) => hash & !1,
            (Op::Prod, None) => hash | 3,
            (_, None) => hash | 1,
            (Op::Prod, Some(_)) if place == 0 => 2 + hash.rem_euclid(126),
            (Op::Prod, Some(_)) => match hash.rem_euclid(3) {
                0 => -1,
                1 => 2,
                _ => -2,
            },
            (op, Some(precision)) => {
                // A mean keeps a bit spare, or two sums could round to the same quotient.
                let largest_sum = 1 << (precision - u32::from(op == Op::Avg));
                1 + hash.rem_euclid(largest_sum >> self.window.next_power_of_two().ilog2())
            }
        }
    }

    /// The value of a rank outside the window.
    fn neutral(&self, rank: usize, position: usize) -> i64 {
        let hash = self.hash(MAX_WINDOW + rank, position);
        match self.op {
            Op::Prod => 1,
            Op::Min => self.above_middle(hash),
            Op::Max => self.below_middle(hash),
            Op::BitAnd => self.term(0, position) | hash | 1,
            Op::BitOr => self.term(0, position) & hash & !1,
            _ => 0,
        }
    }

    /// A value from the middle of the type's range up, where its top bit changes. So a comparison
    /// with the wrong signedness picks the wrong one of this and `below_middle`.
    fn above_middle(&self, hash: i64) -> i64 {
        self.middle().wrapping_add(hash.rem_euclid(127))
    }

    fn below_middle(&self, hash: i64) -> i64 {
        self.middle().wrapping_sub(1 + hash.rem_euclid(127))
    }

    fn middle(&self) -> i64 {
        let unsigned = matches!(self.dtype, Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64);
        i64::from(unsigned) << (8 * self.dtype.size_of() - 1)
    }

    fn hash(&self, stream: usize, position: usize) -> i64 {
        let key = scramble(u64::from(self.salt) << 32 | (position % self.period) as u64);
        scramble(key.wrapping_add(stream as u64)).cast_signed()
    }
}

/// The output function of SplitMix64.
fn scramble(key: u64) -> u64 {
    let mut bits = key.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// `value` in `dtype`.
#[expect(clippy::cast_possible_truncation, reason = "integers wrap")]
pub(super) fn encode(dtype: Dtype, value: i64) -> Element {
    match (precision(dtype), dtype.size_of()) {
        (Some(_), _) => encode_float(dtype, value as f64),
        (None, 1) => element(value as i8),
        (None, 2) => element(value as i16),
        (None, 4) => element(value as i32),
        (None, _) => element(value),
    }
}

/// The significant bits of a float; `None` for an integer.
fn precision(dtype: Dtype) -> Option<u32> {
    match dtype {
        Dtype::F16 => Some(ringspan::f16::MANTISSA_DIGITS),
        Dtype::Bf16 => Some(ringspan::bf16::MANTISSA_DIGITS),
        Dtype::F32 => Some(f32::MANTISSA_DIGITS),
        Dtype::F64 => Some(f64::MANTISSA_DIGITS),
        _ => None,
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the cast rounds a mean")]
fn encode_float(dtype: Dtype, value: f64) -> Element {
    match dtype {
        Dtype::F16 => element(f16::from_f32(value as f32)),
        Dtype::Bf16 => element(bf16::from_f32(value as f32)),
        Dtype::F32 => element(value as f32),
        _ => element(value),
    }
}

fn element<T: bytemuck::Pod>(value: T) -> Element {
    let mut element = Element::default();
    element[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    element
}
