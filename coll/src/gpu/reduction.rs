//! Names a call's reduction in the terms of `ringspan-gdr`, which knows nothing of this crate.

use ringspan_gdr::{self as gdr, Reduction};

use crate::Op;
use crate::call::{Call, Seat};
use crate::element::Dtype;

pub(super) fn of(call: &Call, seat: Seat) -> Option<Reduction> {
    let dtype = match Dtype::ALL.get(usize::from(call.digest.dtype))? {
        Dtype::I8 => gdr::Dtype::I8,
        Dtype::U8 => gdr::Dtype::U8,
        Dtype::I16 => gdr::Dtype::I16,
        Dtype::U16 => gdr::Dtype::U16,
        Dtype::I32 => gdr::Dtype::I32,
        Dtype::U32 => gdr::Dtype::U32,
        Dtype::I64 => gdr::Dtype::I64,
        Dtype::U64 => gdr::Dtype::U64,
        Dtype::F16 => gdr::Dtype::F16,
        Dtype::Bf16 => gdr::Dtype::Bf16,
        Dtype::F32 => gdr::Dtype::F32,
        Dtype::F64 => gdr::Dtype::F64,
    };
    let op = match Op::ALL.get(usize::from(call.digest.op))? {
        Op::Sum => gdr::Op::Sum,
        Op::Prod => gdr::Op::Prod,
        Op::Min => gdr::Op::Min,
        Op::Max => gdr::Op::Max,
        Op::Avg => gdr::Op::Avg,
        Op::BitAnd => gdr::Op::BitAnd,
        Op::BitOr => gdr::Op::BitOr,
        Op::BitXor => gdr::Op::BitXor,
    };
    Reduction::new(dtype, op, seat.size, seat.reproducible)
}
