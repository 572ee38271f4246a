//! Turns pointers and a run-time type into a call of a typed method.

use bytemuck::Pod;
use ringspan::{Communicator, Input, Number, Output, Result, bf16, f16};

use crate::{Array, Call, Dtype};

/// With no input, the call runs in place on the output.
///
/// # Safety
///
/// As for [`Call::run`], with arrays that have been checked and are apart.
pub(crate) unsafe fn dispatch(
    comm: &mut Communicator,
    call: Call<'_>,
    dtype: Dtype,
    input: Option<Array>,
    output: Array,
) -> Result<()> {
    #[cfg(feature = "cuda")]
    let is_on_gpu = output.is_on_gpu() || input.is_some_and(Array::is_on_gpu);
    macro_rules! run {
        ($method:ident, $type:ty) => {{
            #[cfg(feature = "cuda")]
            if is_on_gpu {
                // SAFETY: the caller's promise.
                let (input, mut output) = unsafe { on_gpu(input, output) };
                return $method::<$type>(comm, call, input.as_ref(), &mut output);
            }
            // SAFETY: the caller's promise. A reduction's arrays are aligned, and bytes always are.
            let (input, output) = unsafe { (input.map(|it| slice(it)), slice_mut(output)) };
            $method::<$type>(comm, call, input, output)
        }};
    }
    if call.op().is_none() {
        return match dtype.size_of() {
            1 => run!(transfer, [u8; 1]),
            2 => run!(transfer, [u8; 2]),
            4 => run!(transfer, [u8; 4]),
            _ => run!(transfer, [u8; 8]),
        };
    }
    match dtype {
        Dtype::I8 => run!(reduce, i8),
        Dtype::U8 => run!(reduce, u8),
        Dtype::I16 => run!(reduce, i16),
        Dtype::U16 => run!(reduce, u16),
        Dtype::I32 => run!(reduce, i32),
        Dtype::U32 => run!(reduce, u32),
        Dtype::I64 => run!(reduce, i64),
        Dtype::U64 => run!(reduce, u64),
        Dtype::F16 => run!(reduce, f16),
        Dtype::Bf16 => run!(reduce, bf16),
        Dtype::F32 => run!(reduce, f32),
        Dtype::F64 => run!(reduce, f64),
    }
}

/// # Safety
///
/// The array is host memory that holds aligned `T`s, which nothing writes during `'a`.
unsafe fn slice<'a, T>(array: Array) -> &'a [T] {
    match array.len {
        0 => &[],
        // SAFETY: the caller's promise.
        len => unsafe { std::slice::from_raw_parts(array.start.cast(), len) },
    }
}

/// # Safety
///
/// The array is host memory that holds aligned `T`s, which nothing else uses during `'a`.
unsafe fn slice_mut<'a, T>(array: Array) -> &'a mut [T] {
    match array.len {
        0 => &mut [],
        // SAFETY: the caller's promise.
        len => unsafe { std::slice::from_raw_parts_mut(array.start.cast(), len) },
    }
}

/// # Safety
///
/// As for `from_raw` of either slice.
#[cfg(feature = "cuda")]
unsafe fn on_gpu<'a, T: Pod>(
    input: Option<Array>,
    output: Array,
) -> (Option<ringspan::DeviceSlice<'a, T>>, ringspan::DeviceSliceMut<'a, T>) {
    // SAFETY: the caller's promise.
    unsafe {
        (
            input.map(|it| ringspan::DeviceSlice::from_raw(it.address(), it.len, it.stream())),
            ringspan::DeviceSliceMut::from_raw(output.address(), output.len, output.stream()),
        )
    }
}

#[inline]
fn reduce<T: Number>(
    comm: &mut Communicator,
    call: Call<'_>,
    input: Option<&(impl Input<T> + ?Sized)>,
    output: &mut (impl Output<T> + ?Sized),
) -> Result<()> {
    match (call, input) {
        (Call::AllReduce(op), Some(input)) => comm.all_reduce(input, output, op),
        (Call::AllReduce(op), None) => comm.all_reduce_in_place(output, op),
        (Call::ReduceScatter(op), Some(input)) => comm.reduce_scatter(input, output, op),
        (Call::ReduceScatter(op), None) => comm.reduce_scatter_in_place(output, op),
        (Call::ReduceScatterV { op, counts }, Some(input)) => {
            comm.reduce_scatter_v(input, output, counts, op)
        }
        (Call::Reduce { op, root }, Some(input)) => comm.reduce(input, output, op, root),
        _ => unreachable!("{call:?} is staged in place"),
    }
}

#[inline]
fn transfer<T: Pod>(
    comm: &mut Communicator,
    call: Call<'_>,
    input: Option<&(impl Input<T> + ?Sized)>,
    output: &mut (impl Output<T> + ?Sized),
) -> Result<()> {
    match (call, input) {
        (Call::AllGather, Some(input)) => comm.all_gather(input, output),
        (Call::AllGather, None) => comm.all_gather_in_place(output),
        (Call::AllGatherV { counts }, Some(input)) => comm.all_gather_v(input, output, counts),
        (Call::Broadcast { root }, None) => comm.broadcast(output, root),
        (Call::Gather { root }, Some(input)) => comm.gather(input, output, root),
        (Call::Scatter { root }, Some(input)) => comm.scatter(input, output, root),
        (Call::AllToAll, Some(input)) => comm.all_to_all(input, output),
        (Call::AllToAllV { send_counts, recv_counts }, Some(input)) => {
            comm.all_to_all_v(input, send_counts, output, recv_counts)
        }
        (Call::Send { to }, Some(input)) => comm.send(input, to),
        (Call::Recv { from }, _) => comm.recv(output, from),
        (Call::SendRecv { to, from }, Some(input)) => comm.send_recv(input, to, output, from),
        _ => unreachable!("{call:?} is staged in place"),
    }
}
