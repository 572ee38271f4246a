//! What an aggregation tree serves, and what that costs. All ranks agree on both.

use ringspan_element::{Dtype, Op};
use ringspan_proto::Signature;

use super::shape::Collective;
use super::stream::{Framing, Stream};

/// A tree as the table sees it.
#[derive(Clone, Debug)]
pub(crate) struct TreeModel {
    pub(crate) capabilities: Capabilities,
    pub(crate) framing: Framing,
    /// The time of an allreduce without data, and the time that each byte adds. Both are scaled to
    /// compare with the cost model's times for the other algorithms.
    pub(crate) latency_ns: f64,
    pub(crate) ns_per_byte: f64,
    /// The number of store-and-forward stages that a piece goes through, or zero if that is
    /// unknown.
    pub(crate) stages: f64,
}

impl TreeModel {
    /// A tree that has not been timed, and so counts as free.
    pub(crate) fn untimed(capabilities: Capabilities, framing: Framing) -> TreeModel {
        TreeModel { capabilities, framing, latency_ns: 0.0, ns_per_byte: 0.0, stages: 0.0 }
    }
}

/// The calls that a tree serves. Each set has one bit for each discriminant, so that ranks can find
/// what they have in common with a bitwise and.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Capabilities {
    collectives: u16,
    /// For each type, its operators.
    ops: [u8; Dtype::ALL.len()],
}

impl Capabilities {
    /// The collectives for which `has` holds, among those that a tree can serve at all, and the
    /// valid reductions for which `reduces` holds.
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

    /// The collectives and reductions that `other` lacks.
    pub(crate) fn without(&self, other: &Capabilities) -> Capabilities {
        let ops = std::array::from_fn(|dtype| self.ops[dtype] & !other.ops[dtype]);
        Capabilities { collectives: self.collectives & !other.collectives, ops }
    }

    /// The collectives that the tree serves.
    pub(crate) fn collectives(&self) -> impl Iterator<Item = Collective> {
        Stream::COLLECTIVES.into_iter().filter(|it| self.has(*it))
    }

    /// The operators that the tree applies to `dtype`.
    pub(crate) fn ops(&self, dtype: Dtype) -> impl Iterator<Item = Op> {
        Op::ALL.iter().copied().filter(move |op| self.reduces(dtype, *op))
    }

    /// Whether the tree serves the collective and, if the call has them, its type and operator.
    pub(super) fn serves(&self, collective: Collective, signature: &Signature) -> bool {
        let dtype = Dtype::ALL.get(usize::from(signature.dtype));
        let op = Op::ALL.get(usize::from(signature.op));
        self.has(collective) && dtype.zip(op).is_none_or(|(dtype, op)| self.reduces(*dtype, *op))
    }
}
