//! A call's arguments with their types erased, as yet unchecked.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use crate::element::Dtype;
use crate::memory::sealed::View;
use crate::schedule::Collective;
use crate::{Input, Number, Op, Output};

/// One rank's call. Each constructor takes the arguments of the [`crate::Communicator`] method of
/// the same name, and borrows them until the request has run.
#[must_use = "a request does nothing until it is run"]
pub struct Request<'a> {
    pub(crate) collective: Collective,
    /// `None` for a type that is not a number, which is counted in bytes.
    pub(crate) dtype: Option<Dtype>,
    pub(crate) elem_bytes: usize,
    pub(crate) op: Option<Op>,
    /// `None` in place.
    pub(crate) input: Option<View>,
    pub(crate) output: View,
    pub(crate) extra: Extra<'a>,
    pub(crate) purpose: Purpose,
    buffers: PhantomData<&'a mut [u8]>,
}

#[derive(Clone, Copy)]
pub(crate) enum Extra<'a> {
    None,
    Root(usize),
    Counts(&'a [usize]),
    PairCounts { send: &'a [usize], recv: &'a [usize] },
    Peers { to: Option<usize>, from: Option<usize> },
}

/// The method that a user has called, where the collective does not say.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Itself,
    Split,
    Send,
    Recv,
}

impl Purpose {
    /// The method behind a digest's code.
    pub(crate) fn name(code: u8) -> Option<&'static str> {
        [None, Some("split"), Some("send"), Some("recv")].get(usize::from(code)).copied().flatten()
    }
}

/// All the arguments of a request that has no counts or peers.
#[derive(PartialEq)]
pub(crate) struct Signature {
    /// Addresses, lengths and streams.
    input: Option<[usize; 3]>,
    output: [usize; 3],
    root: usize,
    elem_bytes: usize,
    kind: (Collective, Option<Dtype>, Option<Op>, Purpose),
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({})", self.name())
    }
}

impl Request<'_> {
    #[inline]
    pub(crate) fn signature(&self) -> Option<Signature> {
        let &Request { collective, dtype, elem_bytes, op, input, output, .. } = self;
        let root = match self.extra {
            Extra::None => 0,
            Extra::Root(root) => root,
            _ => return None,
        };
        let range = |view: View| [view.start.addr(), view.len, view.stream];
        let (input, output) = (input.map(range), range(output));
        Some(Signature {
            input,
            output,
            root,
            elem_bytes,
            kind: (collective, dtype, op, self.purpose),
        })
    }

    /// The method that the user has called.
    pub(crate) fn name(&self) -> &'static str {
        Purpose::name(self.purpose as u8).unwrap_or(self.collective.name())
    }

    /// The pointers through which the input and the output are borrowed.
    #[inline]
    pub(crate) fn buffers(&self) -> [*mut u8; 2] {
        [self.input.unwrap_or(self.output).start, self.output.start]
    }

    pub(crate) fn serving(self, purpose: Purpose) -> Self {
        Request { purpose, ..self }
    }
}

impl<'a> Request<'a> {
    #[inline]
    fn new<T: Pod>(collective: Collective, input: Option<View>, output: View) -> Self {
        let (dtype, elem_bytes, extra) = (Dtype::of::<T>(), size_of::<T>(), Extra::None);
        Request {
            collective,
            dtype,
            elem_bytes,
            op: None,
            input,
            output,
            extra,
            purpose: Purpose::Itself,
            buffers: PhantomData,
        }
    }

    #[inline]
    fn apart<T: Pod>(
        collective: Collective,
        input: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
    ) -> Self {
        Request::new::<T>(collective, Some(input.view()), output.view_mut())
    }

    #[inline]
    fn in_place<T: Pod>(collective: Collective, data: &'a mut (impl Output<T> + ?Sized)) -> Self {
        Request::new::<T>(collective, None, data.view_mut())
    }

    #[inline]
    fn reducing(self, op: Op) -> Self {
        Request { op: Some(op), ..self }
    }

    #[inline]
    fn with(self, extra: Extra<'a>) -> Self {
        Request { extra, ..self }
    }

    /// As [`Communicator::all_reduce`](crate::Communicator::all_reduce).
    pub fn all_reduce<T: Number>(
        input: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
        op: Op,
    ) -> Self {
        Request::apart(Collective::AllReduce, input, output).reducing(op)
    }

    /// As [`Communicator::all_reduce_in_place`](crate::Communicator::all_reduce_in_place).
    pub fn all_reduce_in_place<T: Number>(data: &'a mut (impl Output<T> + ?Sized), op: Op) -> Self {
        Request::in_place(Collective::AllReduce, data).reducing(op)
    }

    /// As [`Communicator::reduce_scatter`](crate::Communicator::reduce_scatter).
    pub fn reduce_scatter<T: Number>(
        input: &'a (impl Input<T> + ?Sized),
        shard: &'a mut (impl Output<T> + ?Sized),
        op: Op,
    ) -> Self {
        Request::apart(Collective::ReduceScatter, input, shard).reducing(op)
    }

    /// As [`Communicator::reduce_scatter_in_place`](crate::Communicator::reduce_scatter_in_place).
    pub fn reduce_scatter_in_place<T: Number>(
        data: &'a mut (impl Output<T> + ?Sized),
        op: Op,
    ) -> Self {
        Request::in_place(Collective::ReduceScatter, data).reducing(op)
    }

    /// As [`Communicator::reduce_scatter_v`](crate::Communicator::reduce_scatter_v).
    pub fn reduce_scatter_v<T: Number>(
        input: &'a (impl Input<T> + ?Sized),
        shard: &'a mut (impl Output<T> + ?Sized),
        counts: &'a [usize],
        op: Op,
    ) -> Self {
        let request = Request::apart(Collective::ReduceScatterV, input, shard);
        request.reducing(op).with(Extra::Counts(counts))
    }

    /// As [`Communicator::all_gather`](crate::Communicator::all_gather).
    pub fn all_gather<T: Pod>(
        shard: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
    ) -> Self {
        Request::apart(Collective::AllGather, shard, output)
    }

    /// As [`Communicator::all_gather_in_place`](crate::Communicator::all_gather_in_place).
    pub fn all_gather_in_place<T: Pod>(data: &'a mut (impl Output<T> + ?Sized)) -> Self {
        Request::in_place(Collective::AllGather, data)
    }

    /// As [`Communicator::all_gather_v`](crate::Communicator::all_gather_v).
    pub fn all_gather_v<T: Pod>(
        shard: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
        counts: &'a [usize],
    ) -> Self {
        Request::apart(Collective::AllGatherV, shard, output).with(Extra::Counts(counts))
    }

    /// As [`Communicator::broadcast`](crate::Communicator::broadcast).
    pub fn broadcast<T: Pod>(data: &'a mut (impl Output<T> + ?Sized), root: usize) -> Self {
        Request::in_place(Collective::Broadcast, data).with(Extra::Root(root))
    }

    /// As [`Communicator::barrier`](crate::Communicator::barrier).
    pub fn barrier() -> Self {
        Request::new::<u8>(Collective::Barrier, None, View::EMPTY)
    }

    /// As [`Communicator::reduce`](crate::Communicator::reduce).
    pub fn reduce<T: Number>(
        input: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
        op: Op,
        root: usize,
    ) -> Self {
        Request::apart(Collective::Reduce, input, output).reducing(op).with(Extra::Root(root))
    }

    /// As [`Communicator::gather`](crate::Communicator::gather).
    pub fn gather<T: Pod>(
        shard: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
        root: usize,
    ) -> Self {
        Request::apart(Collective::Gather, shard, output).with(Extra::Root(root))
    }

    /// As [`Communicator::scatter`](crate::Communicator::scatter).
    pub fn scatter<T: Pod>(
        input: &'a (impl Input<T> + ?Sized),
        shard: &'a mut (impl Output<T> + ?Sized),
        root: usize,
    ) -> Self {
        Request::apart(Collective::Scatter, input, shard).with(Extra::Root(root))
    }

    /// As [`Communicator::all_to_all`](crate::Communicator::all_to_all).
    pub fn all_to_all<T: Pod>(
        input: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
    ) -> Self {
        Request::apart(Collective::AllToAll, input, output)
    }

    /// As [`Communicator::all_to_all_v`](crate::Communicator::all_to_all_v).
    pub fn all_to_all_v<T: Pod>(
        input: &'a (impl Input<T> + ?Sized),
        send_counts: &'a [usize],
        output: &'a mut (impl Output<T> + ?Sized),
        recv_counts: &'a [usize],
    ) -> Self {
        let counts = Extra::PairCounts { send: send_counts, recv: recv_counts };
        Request::apart(Collective::AllToAllV, input, output).with(counts)
    }

    /// As [`Communicator::send`](crate::Communicator::send).
    pub fn send<T: Pod>(data: &'a (impl Input<T> + ?Sized), to: usize) -> Self {
        let request = Request::new::<T>(Collective::SendRecv, Some(data.view()), View::EMPTY);
        request.with(Extra::Peers { to: Some(to), from: None }).serving(Purpose::Send)
    }

    /// As [`Communicator::recv`](crate::Communicator::recv).
    pub fn recv<T: Pod>(data: &'a mut (impl Output<T> + ?Sized), from: usize) -> Self {
        let request = Request::apart(Collective::SendRecv, &[], data);
        request.with(Extra::Peers { to: None, from: Some(from) }).serving(Purpose::Recv)
    }

    /// As [`Communicator::send_recv`](crate::Communicator::send_recv).
    pub fn send_recv<T: Pod>(
        input: &'a (impl Input<T> + ?Sized),
        to: usize,
        output: &'a mut (impl Output<T> + ?Sized),
        from: usize,
    ) -> Self {
        let peers = Extra::Peers { to: Some(to), from: Some(from) };
        Request::apart(Collective::SendRecv, input, output).with(peers)
    }
}
