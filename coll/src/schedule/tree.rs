//! What an aggregation back end serves, and what that costs. All ranks agree on it.

use ringspan_proto::Signature;

use super::shape::Collective;
use super::stream::{Framing, Stream};
use ringspan_element::{Dtype, Op};

/// What each further message adds to a tree's time, as a share of its latency.
const MESSAGE_SHARE: f64 = 0.02;

#[derive(Clone, Debug)]
pub(crate) struct TreeModel {
    pub(crate) capabilities: Capabilities,
    pub(crate) framing: Framing,
    /// The time of an allreduce, in the table's own nanoseconds: for no data, and for each byte.
    pub(crate) latency_ns: f64,
    pub(crate) ns_per_byte: f64,
    /// How many times a piece is stored whole before it goes on, where that is known.
    pub(crate) stages: f64,
}

/// The calls that a tree serves, as sets with a bit for each discriminant. Ranks agree on them by a
/// bitwise and.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Capabilities {
    pub(crate) collectives: u16,
    /// For each type, its operators.
    pub(crate) ops: [u8; Dtype::ALL.len()],
}

impl Capabilities {
    /// Serves the collectives that a tree can and that pass one test, and the reductions that exist
    /// and pass another.
    pub(crate) fn new(
        has: impl Fn(Collective) -> bool,
        reduces: impl Fn(Dtype, Op) -> bool,
    ) -> Capabilities {
        let collectives = Stream::COLLECTIVES.into_iter().filter(|it| has(*it));
        let ops = Dtype::ALL.map(|dtype| {
            let ops =
                Op::ALL.iter().copied().filter(|op| dtype.supports(*op) && reduces(dtype, *op));
            ops.fold(0, |set, op| set | 1 << op as u8)
        });
        Capabilities { collectives: collectives.fold(0, |set, it| set | 1 << it as u8), ops }
    }

    pub(crate) fn has(&self, collective: Collective) -> bool {
        self.collectives >> collective as u8 & 1 == 1
    }

    pub(crate) fn reduces(&self, dtype: Dtype, op: Op) -> bool {
        self.ops[dtype as usize] >> op as u8 & 1 == 1
    }

    /// Whether it serves the type and operator of a call, which it does if there is no operator.
    pub(super) fn computes(&self, signature: &Signature) -> bool {
        match (Dtype::ALL.get(usize::from(signature.dtype)), Op::ALL.get(usize::from(signature.op)))
        {
            (Some(dtype), Some(op)) => self.reduces(*dtype, *op),
            _ => true,
        }
    }
}

impl TreeModel {
    /// The time of a call on a whole vector of `bytes`. Each is an allreduce in one direction at
    /// least, and a call with shards has a message for each.
    pub(super) fn estimate(
        &self,
        collective: Collective,
        bytes: u64,
        size: u32,
        wide: bool,
    ) -> f64 {
        let messages = match collective {
            _ if self.framing.is_batched => 0,
            Collective::ReduceScatter | Collective::AllGather => size,
            _ => 0,
        };
        let is_bracketed = !matches!(collective, Collective::AllReduce | Collective::Barrier);
        let rounds = 1.0 + f64::from(u8::from(is_bracketed)) + MESSAGE_SHARE * f64::from(messages);
        let stored = self.stages * bytes.min(self.framing.piece_bytes) as f64;
        rounds * self.latency_ns
            + self.ns_per_byte * (bytes as f64 + stored) * if wide { 2.0 } else { 1.0 }
    }
}
