//! One rank's side of a benchmarked call: its buffers, and the library method that takes them.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use ringspan::{Communicator, DeviceBuffer, Error, Input, Number, Output};

use super::check::Check;
use super::pattern::encode;
use crate::sweep::{Case, Collective};

const CACHE_LINE_BYTES: usize = 64;

/// A call that is ready to be made any number of times.
pub(super) struct Call<'a, T> {
    case: Case,
    rank: usize,
    buffers: Buffers<'a, T>,
    /// The same buffers on a GPU, if the call is made there. In place, the first is the one.
    gpu: Option<[DeviceBuffer<T>; 2]>,
}

enum Buffers<'a, T> {
    OutOfPlace { input: &'a mut [T], output: &'a mut [T] },
    InPlace { data: &'a mut [T], input: Range<usize>, output: Range<usize> },
}

impl<'a, T: Number> Call<'a, T> {
    /// The buffers have the sizes that `Case::buffer_bytes` gives.
    pub(super) fn new(
        case: &Case,
        rank: usize,
        input: &'a mut [T],
        output: &'a mut [T],
        gpu: Option<[DeviceBuffer<T>; 2]>,
    ) -> Self {
        Self { case: *case, rank, buffers: Buffers::OutOfPlace { input, output }, gpu }
    }

    /// The in-place form, if there is one. It keeps the larger buffer, in which the smaller one is
    /// this rank's shard.
    pub(super) fn into_in_place(mut self) -> Option<Self> {
        let Buffers::OutOfPlace { input, output } = self.buffers else { return Some(self) };
        let whole = input.len().max(output.len());
        self.gpu.iter_mut().filter(|_| input.len() < whole).for_each(|pair| pair.reverse());
        let place =
            |len| if len == whole { 0..len } else { self.rank * len..(self.rank + 1) * len };
        let buffers = Buffers::InPlace {
            input: place(input.len()),
            output: place(output.len()),
            data: if input.len() == whole { input } else { output },
        };
        self.case.has_in_place().then_some(Self { buffers, ..self })
    }

    /// Whether making the call again gives the same output.
    pub(super) fn keeps_its_input(&self) -> bool {
        matches!(self.buffers, Buffers::OutOfPlace { .. })
    }

    pub(super) fn make(&mut self, comm: &mut Communicator) -> Result<(), Error> {
        let case = &self.case;
        match (&mut self.gpu, &mut self.buffers) {
            (None, Buffers::InPlace { data, .. }) => in_place(comm, case, *data),
            (None, Buffers::OutOfPlace { input, output }) => apart(comm, case, *input, *output),
            (Some([data, _]), Buffers::InPlace { .. }) => in_place(comm, case, data),
            (Some([input, output]), Buffers::OutOfPlace { .. }) => apart(comm, case, input, output),
        }
    }

    /// Poisons the output and fills the input, with data that depends on `salt`.
    pub(super) fn prepare(&mut self, salt: u32) -> Result<Check> {
        let check = Check::new(&self.case, self.rank, salt)?;
        // In this order, because in place the two overlap.
        check.poison(cast_slice_mut(self.output()));
        check.fill(cast_slice_mut(self.input()));
        match (&mut self.gpu, &self.buffers) {
            (None, _) => {}
            (Some([gpu, _]), Buffers::InPlace { data, .. }) => {
                gpu.as_mut_slice().copy_from_host(data)?
            }
            (Some([from, into]), Buffers::OutOfPlace { input, output }) => {
                from.as_mut_slice().copy_from_host(input)?;
                into.as_mut_slice().copy_from_host(output)?;
            }
        }
        Ok(check)
    }

    pub(super) fn count_wrong(&mut self, check: &Check) -> Result<u64> {
        match (&self.gpu, &mut self.buffers) {
            (None, _) => {}
            (Some([gpu, _]), Buffers::InPlace { data: host, .. })
            | (Some([_, gpu]), Buffers::OutOfPlace { output: host, .. }) => {
                gpu.as_slice().copy_to_host(host)?
            }
        }
        Ok(check.count_wrong(cast_slice(self.output())))
    }

    /// Writes one element in each cache line of the input, which takes the lines out of the other
    /// ranks' caches.
    pub(super) fn dirty_input(&mut self) {
        let one: T = pod_read_unaligned(&encode(self.case.dtype, 1)[..size_of::<T>()]);
        for element in self.input().iter_mut().step_by(CACHE_LINE_BYTES / size_of::<T>()) {
            *element = one;
        }
    }

    fn input(&mut self) -> &mut [T] {
        match &mut self.buffers {
            Buffers::OutOfPlace { input, .. } => input,
            Buffers::InPlace { data, input, .. } => &mut data[input.clone()],
        }
    }

    fn output(&mut self) -> &mut [T] {
        match &mut self.buffers {
            Buffers::OutOfPlace { output, .. } => output,
            Buffers::InPlace { data, output, .. } => &mut data[output.clone()],
        }
    }
}

fn in_place<T: Number>(
    comm: &mut Communicator,
    case: &Case,
    data: &mut (impl Output<T> + ?Sized),
) -> Result<(), Error> {
    match case.collective {
        Collective::AllReduce => comm.all_reduce_in_place(data, case.op),
        Collective::ReduceScatter => comm.reduce_scatter_in_place(data, case.op),
        Collective::AllGather => comm.all_gather_in_place(data),
        Collective::Broadcast => comm.broadcast(data, case.root),
        collective => unreachable!("{collective:?} has no in-place form"),
    }
}

fn apart<T: Number, A: Input<T> + Output<T> + ?Sized>(
    comm: &mut Communicator,
    case: &Case,
    input: &mut A,
    output: &mut A,
) -> Result<(), Error> {
    let (&Case { collective, op, root, ranks, .. }, rank) = (case, comm.rank());
    match collective {
        Collective::AllReduce => comm.all_reduce(input, output, op),
        Collective::ReduceScatter => comm.reduce_scatter(input, output, op),
        Collective::AllGather => comm.all_gather(input, output),
        Collective::Broadcast => comm.broadcast(if rank == root { input } else { output }, root),
        Collective::Reduce => comm.reduce(input, output, op, root),
        Collective::Gather => comm.gather(input, output, root),
        Collective::Scatter => comm.scatter(input, output, root),
        Collective::AllToAll => comm.all_to_all(input, output),
        Collective::SendRecv => {
            comm.send_recv(input, (rank + 1) % ranks, output, (rank + ranks - 1) % ranks)
        }
        Collective::Barrier => comm.barrier(),
        uneven => unreachable!("{uneven:?} has no benchmark"),
    }
}
