//! One row of a benchmark: a collective with its type, operator, root and length.

use std::fmt;

use clap::ValueEnum;
use ringspan::Op;

/// A call that can be benchmarked. The aliases are the names of nccl-tests and of the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Collective {
    #[value(name = "allreduce", aliases = ["all_reduce", "all-reduce"])]
    AllReduce,
    #[value(name = "reduce_scatter", aliases = ["reducescatter", "reduce-scatter"])]
    ReduceScatter,
    #[value(name = "allgather", aliases = ["all_gather", "all-gather"])]
    AllGather,
    #[value(alias = "bcast")]
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    #[value(name = "alltoall", aliases = ["all_to_all", "all-to-all"])]
    AllToAll,
    #[value(name = "sendrecv", aliases = ["send_recv", "send-recv"])]
    SendRecv,
    Barrier,
}

impl Collective {
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    pub(crate) fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether the library has a form of the call that takes a single buffer.
    pub(crate) fn has_in_place(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::AllGather | Self::Broadcast)
    }

    /// Whether the vector is cut into one shard for each rank.
    fn is_sharded(self) -> bool {
        use Collective::{AllGather, AllToAll, Gather, ReduceScatter, Scatter};
        matches!(self, ReduceScatter | AllGather | Gather | Scatter | AllToAll)
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it: the share of the vector
    /// that a rank's link must carry.
    pub(crate) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            _ if self.is_sharded() => others,
            _ => 1.0,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&name_of(self))
    }
}

/// An element type. The names are those of nccl-tests, and the aliases Rust's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Dtype {
    #[value(name = "int8", alias = "i8")]
    I8,
    #[value(name = "uint8", alias = "u8")]
    U8,
    #[value(name = "int16", alias = "i16")]
    I16,
    #[value(name = "uint16", alias = "u16")]
    U16,
    #[value(name = "int32", alias = "i32")]
    I32,
    #[value(name = "uint32", alias = "u32")]
    U32,
    #[value(name = "int64", alias = "i64")]
    I64,
    #[value(name = "uint64", alias = "u64")]
    U64,
    #[value(name = "half", aliases = ["f16", "float16"])]
    F16,
    #[value(name = "bfloat16", alias = "bf16")]
    Bf16,
    #[value(name = "float", aliases = ["f32", "float32"])]
    F32,
    #[value(name = "double", aliases = ["f64", "float64"])]
    F64,
}

impl Dtype {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The significant bits of a float; `None` for an integer.
    pub(crate) fn precision(self) -> Option<u32> {
        match self {
            Self::F16 => Some(ringspan::f16::MANTISSA_DIGITS),
            Self::Bf16 => Some(ringspan::bf16::MANTISSA_DIGITS),
            Self::F32 => Some(f32::MANTISSA_DIGITS),
            Self::F64 => Some(f64::MANTISSA_DIGITS),
            _ => None,
        }
    }

    pub(crate) fn supports(self, op: Op) -> bool {
        match op {
            Op::Avg => self.precision().is_some(),
            Op::BitAnd | Op::BitOr | Op::BitXor => self.precision().is_none(),
            _ => true,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&name_of(self))
    }
}

/// How the command line spells `value`.
pub(crate) fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// How the command line spells `op`.
pub(crate) fn op_name(op: Op) -> String {
    op.to_string().to_lowercase()
}

/// One call, with everything that all ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Case {
    pub(crate) collective: Collective,
    pub(crate) ranks: usize,
    pub(crate) dtype: Dtype,
    /// Matters only if the collective reduces.
    pub(crate) op: Op,
    /// Matters only if the collective has a root.
    pub(crate) root: usize,
    /// The elements of one shard if the vector is sharded, and otherwise of the whole vector.
    pub(crate) count: u64,
}

impl Case {
    /// The same call at the largest size within `bytes`, but with at least one element a rank.
    pub(crate) fn resized(self, bytes: u64) -> Self {
        let count = (bytes / self.dtype.bytes() as u64 / self.shards()).max(1);
        Self { count: if self.collective == Collective::Barrier { 0 } else { count }, ..self }
    }

    /// The size of the whole vector.
    pub(crate) fn bytes(&self) -> u64 {
        self.count * self.shards() * self.dtype.bytes() as u64
    }

    /// The sizes in bytes of the input and the output of `rank`, out of place.
    pub(crate) fn buffer_bytes(&self, rank: usize) -> (u64, u64) {
        let whole = self.bytes();
        let shard = whole / self.shards();
        let at_root = if rank == self.root { whole } else { 0 };
        match self.collective {
            Collective::AllReduce | Collective::AllToAll | Collective::SendRecv => (whole, whole),
            Collective::ReduceScatter => (whole, shard),
            Collective::AllGather => (shard, whole),
            Collective::Broadcast => (at_root, whole - at_root),
            Collective::Reduce | Collective::Gather => (shard, at_root),
            Collective::Scatter => (at_root, shard),
            Collective::Barrier => (0, 0),
        }
    }

    fn shards(&self) -> u64 {
        if self.collective.is_sharded() { self.ranks as u64 } else { 1 }
    }
}
