//! Times one call on all ranks of a simulated cluster.

use anyhow::Result;
use bytemuck::cast_slice_mut;
use ringspan::sim::{Cluster, Request};
use ringspan::{Number, bf16, f16};

use crate::report::Timing;
use crate::sweep::{Case, Collective, Dtype};

/// The room that each rank's input and output take, which keeps both on page boundaries.
pub(super) fn array_bytes(case: &Case) -> usize {
    usize::try_from(case.bytes().max(1).next_multiple_of(4096)).unwrap_or(usize::MAX)
}

/// The time from a common start until the last rank returns. `memory` has two arrays for each rank.
pub(super) fn time(
    cluster: &mut Cluster,
    memory: &mut [u8],
    case: &Case,
    in_place: bool,
) -> Result<Timing> {
    let request = match case.dtype {
        Dtype::I8 => request::<i8>,
        Dtype::U8 => request::<u8>,
        Dtype::I16 => request::<i16>,
        Dtype::U16 => request::<u16>,
        Dtype::I32 => request::<i32>,
        Dtype::U32 => request::<u32>,
        Dtype::I64 => request::<i64>,
        Dtype::U64 => request::<u64>,
        Dtype::F16 => request::<f16>,
        Dtype::Bf16 => request::<bf16>,
        Dtype::F32 => request::<f32>,
        Dtype::F64 => request::<f64>,
    };
    // A call that makes connections only warms up for the next.
    loop {
        let connections = cluster.connections();
        cluster.settle();
        let arrays = memory.chunks_mut(2 * array_bytes(case)).take(case.ranks).enumerate();
        let results = cluster.run(arrays.map(|(rank, it)| request(case, rank, it, in_place)));
        results.into_iter().collect::<Result<(), _>>()?;
        if cluster.connections() == connections {
            let algorithm = cluster.last_algorithm().map(|algorithm| algorithm.to_string());
            let seconds = cluster.elapsed().as_secs_f64();
            return Ok(Timing { seconds, iterations: 1, wrong: None, algorithm });
        }
    }
}

fn request<'a, T: Number>(
    case: &Case,
    rank: usize,
    arrays: &'a mut [u8],
    in_place: bool,
) -> Request<'a> {
    let &Case { collective, op, root, ranks, .. } = case;
    let (input_bytes, output_bytes) = case.buffer_bytes(rank);
    let (input, output) = arrays.split_at_mut(array_bytes(case));
    let cut = |array: &'a mut [u8], bytes: u64| -> &'a mut [T] {
        cast_slice_mut(&mut array[..usize::try_from(bytes).expect("it lies in the array")])
    };
    if in_place || collective == Collective::Broadcast {
        let data = cut(output, case.bytes());
        return match collective {
            Collective::AllReduce => Request::all_reduce_in_place(data, op),
            Collective::ReduceScatter => Request::reduce_scatter_in_place(data, op),
            Collective::AllGather => Request::all_gather_in_place(data),
            _ => Request::broadcast(data, root),
        };
    }
    let (input, output) = (cut(input, input_bytes), cut(output, output_bytes));
    match collective {
        Collective::AllReduce => Request::all_reduce(input, output, op),
        Collective::ReduceScatter => Request::reduce_scatter(input, output, op),
        Collective::AllGather => Request::all_gather(input, output),
        Collective::Reduce => Request::reduce(input, output, op, root),
        Collective::Gather => Request::gather(input, output, root),
        Collective::Scatter => Request::scatter(input, output, root),
        Collective::AllToAll => Request::all_to_all(input, output),
        Collective::SendRecv => {
            Request::send_recv(input, (rank + 1) % ranks, output, (rank + ranks - 1) % ranks)
        }
        Collective::Barrier => Request::barrier(),
        other => unreachable!("{other:?} is not timed out of place"),
    }
}
