//! Checks a call's pointers, and decides how one whose arrays overlap is run.

use ringspan::{Communicator, Op};

use crate::array::Span;
use crate::dispatch::dispatch;
use crate::stage::{Stage, copy};
use crate::{Array, Dtype, Error, Result, refuse};

/// A call of [`Communicator`], without its arrays. The barrier has none, and is not here.
///
/// Each says how its arrays lie when it runs in place. Those marked *staged* then copy the smaller
/// array once.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call<'a> {
    /// In place, the arrays are the same.
    AllReduce(Op),
    /// In place, the output is this rank's shard of the input.
    ReduceScatter(Op),
    /// In place, the output is this rank's shard of the input; staged.
    ReduceScatterV { op: Op, counts: &'a [usize] },
    /// In place, the input is this rank's shard of the output.
    AllGather,
    /// In place, the input is this rank's shard of the output; staged.
    AllGatherV { counts: &'a [usize] },
    /// Only the root has an input, which also reaches its own output. In place, they are the same.
    Broadcast { root: usize },
    /// Only the root has an output. In place, the arrays are the same; staged.
    Reduce { op: Op, root: usize },
    /// Only the root has an output. In place, the input is its shard of that; staged.
    Gather { root: usize },
    /// Only the root has an input. In place, the output is its shard of that; staged.
    Scatter { root: usize },
    /// In place, the arrays are the same; staged.
    AllToAll,
    /// In place, the arrays are the same; staged.
    AllToAllV { send_counts: &'a [usize], recv_counts: &'a [usize] },
    /// It has no output.
    Send { to: usize },
    /// It has no input.
    Recv { from: usize },
    /// In place, the arrays are the same; staged.
    SendRecv { to: usize, from: usize },
}

/// How a call is run.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Apart,
    /// The library has a form in place.
    InPlace,
    /// From a copy of the input.
    StageInput,
    /// Into a new array, which is then copied to the output.
    StageOutput,
}

impl Call<'_> {
    /// The name of the method of [`Communicator`].
    pub fn name(self) -> &'static str {
        match self {
            Call::AllReduce(_) => "all_reduce",
            Call::ReduceScatter(_) => "reduce_scatter",
            Call::ReduceScatterV { .. } => "reduce_scatter_v",
            Call::AllGather => "all_gather",
            Call::AllGatherV { .. } => "all_gather_v",
            Call::Broadcast { .. } => "broadcast",
            Call::Reduce { .. } => "reduce",
            Call::Gather { .. } => "gather",
            Call::Scatter { .. } => "scatter",
            Call::AllToAll => "all_to_all",
            Call::AllToAllV { .. } => "all_to_all_v",
            Call::Send { .. } => "send",
            Call::Recv { .. } => "recv",
            Call::SendRecv { .. } => "send_recv",
        }
    }

    /// The operator of a reduction.
    #[inline]
    pub fn op(self) -> Option<Op> {
        match self {
            Call::AllReduce(op) | Call::ReduceScatter(op) => Some(op),
            Call::ReduceScatterV { op, .. } | Call::Reduce { op, .. } => Some(op),
            _ => None,
        }
    }

    /// Makes the call. An array that this rank does not have in it is ignored.
    ///
    /// A reduction needs arrays that are aligned to the size of their elements. The other calls
    /// move bytes, so their ranks need agree only on how many.
    ///
    /// # Errors
    ///
    /// Those of the method. Also for a null pointer, or an overlap that is not the call's form in
    /// place; the other ranks then learn of it as of any refused call.
    ///
    /// # Safety
    ///
    /// Each array that is not null must be `len` elements of `dtype` in its kind of memory. Until
    /// this returns, nothing else may write the input or use the output.
    pub unsafe fn run(
        self,
        comm: &mut Communicator,
        dtype: Dtype,
        input: Array,
        output: Array,
    ) -> Result<()> {
        let (input, output) = self.used(comm.rank(), input, output);
        let mode = match self.mode(comm, dtype, input, output) {
            Ok(mode) => mode,
            Err(reason) => return Err(refuse(comm, self.name(), reason)),
        };
        // SAFETY: the arrays are checked, and are the caller's to lend. They are apart except where
        // the call's form in place takes the larger one alone.
        unsafe {
            match (mode, self) {
                (Mode::Apart, Call::Broadcast { .. }) => {
                    copy(comm, dtype, input, output).map_err(|why| self.give_up(comm, why))?;
                    Ok(dispatch(comm, self, dtype, None, output)?)
                }
                (Mode::Apart, _) => Ok(dispatch(comm, self, dtype, Some(input), output)?),
                (Mode::InPlace, Call::ReduceScatter(_)) => {
                    Ok(dispatch(comm, self, dtype, None, input)?)
                }
                (Mode::InPlace, _) => Ok(dispatch(comm, self, dtype, None, output)?),
                _ => self.run_staged(comm, mode, dtype, input, output),
            }
        }
    }

    /// # Safety
    ///
    /// As for `run`, with arrays that have been checked.
    #[inline(never)]
    unsafe fn run_staged(
        self,
        comm: &mut Communicator,
        mode: Mode,
        dtype: Dtype,
        input: Array,
        output: Array,
    ) -> Result<()> {
        let staged = if mode == Mode::StageInput { input } else { output };
        let stage = Stage::like(comm, dtype, staged, mode == Mode::StageOutput)
            .map_err(|why| refuse(comm, self.name(), format!("it cannot run in place: {why}")))?;
        // SAFETY: the stage is aligned for every type, is apart from both arrays, and is written
        // before it is read.
        unsafe {
            if mode == Mode::StageInput {
                copy(comm, dtype, input, stage.array).map_err(|why| self.give_up(comm, why))?;
                dispatch(comm, self, dtype, Some(stage.array), output)?;
            } else {
                dispatch(comm, self, dtype, Some(input), stage.array)?;
                copy(comm, dtype, stage.array, output)?;
            }
        }
        Ok(())
    }

    /// Stands in for a call whose input could not be copied.
    fn give_up(self, comm: &mut Communicator, error: ringspan::Error) -> Error {
        match error {
            ringspan::Error::Argument { reason, .. } => refuse(comm, self.name(), reason),
            error => error.into(),
        }
    }

    /// The arrays, without any that this rank does not have.
    #[inline]
    fn used(self, rank: usize, input: Array, output: Array) -> (Array, Array) {
        match self {
            Call::Broadcast { root } | Call::Scatter { root } if root != rank => {
                (Array::NONE, output)
            }
            Call::Reduce { root, .. } | Call::Gather { root } if root != rank => {
                (input, Array::NONE)
            }
            Call::Send { .. } => (input, Array::NONE),
            Call::Recv { .. } => (Array::NONE, output),
            _ => (input, output),
        }
    }

    /// Fails with a sentence that shows the offending values.
    #[inline]
    fn mode(
        self,
        comm: &Communicator,
        dtype: Dtype,
        input: Array,
        output: Array,
    ) -> std::result::Result<Mode, String> {
        let (rank, elem_bytes) = (comm.rank(), dtype.size_of());
        let align = if self.op().is_some() { elem_bytes } else { 1 };
        let from = input.check("input", elem_bytes, align)?;
        let to = output.check("output", elem_bytes, align)?;
        if self == (Call::Broadcast { root: rank }) && input.len != output.len {
            let (input, output) = (input.len, output.len);
            return Err(format!("the input has {input} elements, but the output has {output}"));
        }
        if input.is_on_gpu() != output.is_on_gpu() && input.len > 0 && output.len > 0 {
            return Err("one array is host memory, and the other is GPU memory".to_owned());
        }
        if !from.overlaps(to) {
            return Ok(Mode::Apart);
        }
        let bytes = |elems: Option<usize>| elems?.checked_mul(elem_bytes);
        let even = |shard: Array| bytes(shard.len.checked_mul(rank));
        let uneven = |counts: &[usize]| {
            bytes(counts.iter().take(rank).try_fold(0, |sum, count| count.checked_add(sum)))
        };
        let same = (from == to, "they must be the same");
        let gathers =
            |at| (from.is_at(at, to), "the input must be this rank's shard of the output");
        let scatters =
            |at| (to.is_at(at, from), "the output must be this rank's shard of the input");
        // The library's forms in place see only the whole, and so cannot check the shard's length.
        let is_shard =
            |shard: Array, whole: Array| shard.len.checked_mul(comm.size()) == Some(whole.len);
        let ((fits, layout), mode) = match self {
            Call::AllReduce(_) | Call::Broadcast { .. } => (same, Mode::InPlace),
            Call::AllGather if is_shard(input, output) => (gathers(even(input)), Mode::InPlace),
            Call::ReduceScatter(_) if is_shard(output, input) => {
                (scatters(even(output)), Mode::InPlace)
            }
            Call::AllGather => (gathers(None), Mode::InPlace),
            Call::ReduceScatter(_) => (scatters(None), Mode::InPlace),
            Call::Gather { .. } => (gathers(even(input)), Mode::StageInput),
            Call::AllGatherV { counts } => (gathers(uneven(counts)), Mode::StageInput),
            Call::Scatter { .. } => (scatters(even(output)), Mode::StageOutput),
            Call::ReduceScatterV { counts, .. } => (scatters(uneven(counts)), Mode::StageOutput),
            _ => (same, Mode::StageInput),
        };
        if fits { Ok(mode) } else { Err(overlap(from, to, layout)) }
    }
}

#[cold]
fn overlap(input: Span, output: Span, layout: &str) -> String {
    format!("the input, {input}, overlaps the output, {output}; to run in place, {layout}")
}
