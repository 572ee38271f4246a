//! How the command line and the reports spell collectives, element types and operators.

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use ringspan::Op;
use ringspan::untyped::{Collective, Dtype};

/// A value of the library's that users can name.
pub(crate) trait Named: Copy + PartialEq + Send + Sync + 'static {
    /// Each value with the name that reports use, and then its aliases.
    const NAMES: &[(Self, &[&str])];

    fn spelling(self) -> &'static str {
        Self::NAMES.iter().find(|(value, _)| *value == self).map_or("", |(_, names)| names[0])
    }

    /// Ignores case.
    fn from_spelling(text: &str) -> Option<Self> {
        let is_spelled = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(text));
        Self::NAMES.iter().find(|(_, names)| is_spelled(names)).map(|(value, _)| *value)
    }

    /// Also lists the names in help texts and completions.
    fn parser() -> impl TypedValueParser<Value = Self> {
        let values =
            Self::NAMES.iter().map(|(_, names)| PossibleValue::new(names[0]).aliases(&names[1..]));
        PossibleValuesParser::new(values)
            .try_map(|text| Self::from_spelling(&text).ok_or("no such name"))
    }
}

/// Those that can be benchmarked. The aliases are the names of nccl-tests and of the library.
impl Named for Collective {
    const NAMES: &[(Self, &[&str])] = &[
        (Self::AllReduce, &["allreduce", "all_reduce", "all-reduce"]),
        (Self::ReduceScatter, &["reduce_scatter", "reducescatter", "reduce-scatter"]),
        (Self::AllGather, &["allgather", "all_gather", "all-gather"]),
        (Self::Broadcast, &["broadcast", "bcast"]),
        (Self::Reduce, &["reduce"]),
        (Self::Gather, &["gather"]),
        (Self::Scatter, &["scatter"]),
        (Self::AllToAll, &["alltoall", "all_to_all", "all-to-all"]),
        (Self::SendRecv, &["sendrecv", "send_recv", "send-recv"]),
        (Self::Barrier, &["barrier"]),
    ];
}

/// The names are those of nccl-tests, and the aliases Rust's.
impl Named for Dtype {
    const NAMES: &[(Self, &[&str])] = &[
        (Self::I8, &["int8", "i8"]),
        (Self::U8, &["uint8", "u8"]),
        (Self::I16, &["int16", "i16"]),
        (Self::U16, &["uint16", "u16"]),
        (Self::I32, &["int32", "i32"]),
        (Self::U32, &["uint32", "u32"]),
        (Self::I64, &["int64", "i64"]),
        (Self::U64, &["uint64", "u64"]),
        (Self::F16, &["half", "f16", "float16"]),
        (Self::Bf16, &["bfloat16", "bf16"]),
        (Self::F32, &["float", "f32", "float32"]),
        (Self::F64, &["double", "f64", "float64"]),
    ];
}

/// How the command line spells one of this program's own values.
pub(crate) fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// How the command line spells `op`.
pub(crate) fn op_name(op: Op) -> String {
    op.to_string().to_lowercase()
}
