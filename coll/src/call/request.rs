//! The one untyped call, as yet unchecked, and the typed ways to make one.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use ringspan_element::Op;

use super::array::{Array, Input, Output};
use super::element::{Element, Number};
use crate::schedule::Collective;

/// What a call does, apart from its arrays and their type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation<'a> {
    /// The kind of call.
    pub collective: Collective,
    /// The operator, which a collective has exactly if it reduces.
    pub op: Option<Op>,
    /// What else the collective takes.
    pub arguments: Arguments<'a>,
}

/// The ranks and counts of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Arguments<'a> {
    None,
    /// For a broadcast, a reduce, a gather or a scatter.
    Root(usize),
    /// The length of each rank's shard, for an uneven allgather or reduce-scatter.
    Counts(&'a [usize]),
    /// For an uneven all-to-all.
    PairCounts {
        send: &'a [usize],
        recv: &'a [usize],
    },
    /// For a send, a receive or both.
    Peers {
        to: Option<usize>,
        from: Option<usize>,
    },
}

impl<'a> Operation<'a> {
    /// A collective with no operator and no further arguments.
    #[inline]
    pub fn new(collective: Collective) -> Self {
        Operation { collective, op: None, arguments: Arguments::None }
    }

    /// Adds the operator.
    #[inline]
    pub fn reducing(self, op: Op) -> Self {
        Operation { op: Some(op), ..self }
    }

    /// Adds the ranks or counts.
    #[inline]
    pub fn with(self, arguments: Arguments<'a>) -> Self {
        Operation { arguments, ..self }
    }

    /// The name of the method of [`Communicator`](crate::Communicator), without `_in_place`.
    pub fn name(&self) -> &'static str {
        self.purpose().name(self.collective)
    }

    fn purpose(&self) -> Purpose {
        match self.arguments {
            Arguments::Peers { from: None, .. } => Purpose::Send,
            Arguments::Peers { to: None, .. } => Purpose::Recv,
            _ => Purpose::Itself,
        }
    }
}

/// The method that a user has called, where the collective does not say. Its discriminant is sent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Itself,
    Split,
    Send,
    Recv,
}

impl Purpose {
    /// Every purpose, at the index of its discriminant.
    pub(crate) const ALL: [Purpose; 4] = [Self::Itself, Self::Split, Self::Send, Self::Recv];

    pub(crate) fn name(self, collective: Collective) -> &'static str {
        [collective.name(), "split", "send", "recv"][self as usize]
    }

    /// The inverse of [`Purpose::name`]. An unknown name counts as a barrier.
    pub(crate) fn of_method(name: &str) -> (Purpose, Collective) {
        let collective = Collective::ALL.into_iter().find(|it| it.name() == name);
        match name {
            "split" => (Purpose::Split, Collective::AllGather),
            "send" => (Purpose::Send, Collective::SendRecv),
            "recv" => (Purpose::Recv, Collective::SendRecv),
            _ => (Purpose::Itself, collective.unwrap_or(Collective::Barrier)),
        }
    }
}

/// One rank's call. Each constructor takes the arguments of the [`crate::Communicator`] method of
/// the same name, and borrows them until the request has run.
#[must_use = "a request does nothing until it is run"]
pub struct Request<'a> {
    pub(super) operation: Operation<'a>,
    pub(super) element: Element,
    /// `None` in place.
    pub(super) input: Option<Array>,
    pub(super) output: Array,
    is_for_split: bool,
    /// The collective, the operator and the type in one word, which is quick to compare. A typed method
    /// packs it at compile time.
    kind: u32,
    /// This also keeps a request on its thread, since `T` need not be `Sync`.
    buffers: PhantomData<(&'a mut [u8], *mut u8)>,
}

/// All the arguments of a request that has no counts or peers. Two with equal keys have one plan.
#[derive(PartialEq)]
pub(crate) struct RepeatKey {
    kind: u32,
    root: usize,
    elem_bytes: usize,
    input: Option<Array>,
    output: Array,
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({})", self.name())
    }
}

impl<'a> Request<'a> {
    /// A call whose type is known only at run time. With no input, it runs in place on the output.
    ///
    /// This is for the front ends, and is no part of the stable interface.
    ///
    /// # Safety
    ///
    /// Each array must hold `len` elements in its kind of memory, and the two must not overlap. For
    /// `'a`, nothing else may write the input or use the output. The stream of an array on a GPU must
    /// be a live one of that GPU.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn untyped(
        operation: Operation<'a>,
        element: Element,
        input: Option<Array>,
        output: Array,
    ) -> Self {
        let op = operation.op.map_or(u8::MAX, |op| op as u8);
        let dtype = element.dtype.map_or(u8::MAX, |dtype| dtype as u8);
        let kind = u32::from_le_bytes([operation.collective as u8, op, dtype, 0]);
        Request {
            operation,
            element,
            input,
            output,
            kind,
            is_for_split: false,
            buffers: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn repeat_key(&self) -> Option<RepeatKey> {
        let root = match self.operation.arguments {
            _ if self.is_for_split => return None,
            Arguments::None => 0,
            Arguments::Root(root) => root,
            _ => return None,
        };
        let &Request { kind, element, input, output, .. } = self;
        Some(RepeatKey { kind, root, elem_bytes: element.bytes, input, output })
    }

    pub(crate) fn collective(&self) -> Collective {
        self.operation.collective
    }

    pub(crate) fn purpose(&self) -> Purpose {
        if self.is_for_split { Purpose::Split } else { self.operation.purpose() }
    }

    /// The method that the user has called.
    pub(crate) fn name(&self) -> &'static str {
        self.purpose().name(self.collective())
    }

    /// The pointers through which the input and the output are borrowed.
    #[inline]
    pub(crate) fn buffers(&self) -> [*mut u8; 2] {
        [self.input.unwrap_or(self.output).start, self.output.start]
    }

    /// The output, counted in bytes.
    #[cfg(feature = "sim")]
    pub(crate) fn output_bytes(&self) -> Array {
        Array { len: self.output.len.saturating_mul(self.element.bytes), ..self.output }
    }

    /// Marks it as one of the two collectives of a `split`.
    pub(crate) fn for_split(self) -> Self {
        Request { is_for_split: true, ..self }
    }
}

impl<'a> Request<'a> {
    /// The arrays must be those of `T`s that are borrowed for `'a`.
    #[inline]
    fn new<T: Pod>(operation: Operation<'a>, input: Option<Array>, output: Array) -> Self {
        // SAFETY: the constructors below borrow the input shared and the output exclusively.
        unsafe { Request::untyped(operation, Element::of::<T>(), input, output) }
    }

    #[inline]
    fn apart<T: Pod>(
        operation: Operation<'a>,
        input: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
    ) -> Self {
        Request::new::<T>(operation, Some(input.array()), output.array_mut())
    }

    #[inline]
    fn in_place<T: Pod>(operation: Operation<'a>, data: &'a mut (impl Output<T> + ?Sized)) -> Self {
        Request::new::<T>(operation, None, data.array_mut())
    }

    /// As [`Communicator::all_reduce`](crate::Communicator::all_reduce).
    pub fn all_reduce<T: Number>(
        input: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
        op: Op,
    ) -> Self {
        Request::apart(Operation::new(Collective::AllReduce).reducing(op), input, output)
    }

    /// As [`Communicator::all_reduce_in_place`](crate::Communicator::all_reduce_in_place).
    pub fn all_reduce_in_place<T: Number>(data: &'a mut (impl Output<T> + ?Sized), op: Op) -> Self {
        Request::in_place(Operation::new(Collective::AllReduce).reducing(op), data)
    }

    /// As [`Communicator::reduce_scatter`](crate::Communicator::reduce_scatter).
    pub fn reduce_scatter<T: Number>(
        input: &'a (impl Input<T> + ?Sized),
        shard: &'a mut (impl Output<T> + ?Sized),
        op: Op,
    ) -> Self {
        Request::apart(Operation::new(Collective::ReduceScatter).reducing(op), input, shard)
    }

    /// As [`Communicator::reduce_scatter_in_place`](crate::Communicator::reduce_scatter_in_place).
    pub fn reduce_scatter_in_place<T: Number>(
        data: &'a mut (impl Output<T> + ?Sized),
        op: Op,
    ) -> Self {
        Request::in_place(Operation::new(Collective::ReduceScatter).reducing(op), data)
    }

    /// As [`Communicator::reduce_scatter_v`](crate::Communicator::reduce_scatter_v).
    pub fn reduce_scatter_v<T: Number>(
        input: &'a (impl Input<T> + ?Sized),
        shard: &'a mut (impl Output<T> + ?Sized),
        counts: &'a [usize],
        op: Op,
    ) -> Self {
        let operation = Operation::new(Collective::ReduceScatterV).reducing(op);
        Request::apart(operation.with(Arguments::Counts(counts)), input, shard)
    }

    /// As [`Communicator::all_gather`](crate::Communicator::all_gather).
    pub fn all_gather<T: Pod>(
        shard: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
    ) -> Self {
        Request::apart(Operation::new(Collective::AllGather), shard, output)
    }

    /// As [`Communicator::all_gather_in_place`](crate::Communicator::all_gather_in_place).
    pub fn all_gather_in_place<T: Pod>(data: &'a mut (impl Output<T> + ?Sized)) -> Self {
        Request::in_place(Operation::new(Collective::AllGather), data)
    }

    /// As [`Communicator::all_gather_v`](crate::Communicator::all_gather_v).
    pub fn all_gather_v<T: Pod>(
        shard: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
        counts: &'a [usize],
    ) -> Self {
        Request::apart(
            Operation::new(Collective::AllGatherV).with(Arguments::Counts(counts)),
            shard,
            output,
        )
    }

    /// As [`Communicator::broadcast`](crate::Communicator::broadcast).
    pub fn broadcast<T: Pod>(data: &'a mut (impl Output<T> + ?Sized), root: usize) -> Self {
        Request::in_place(Operation::new(Collective::Broadcast).with(Arguments::Root(root)), data)
    }

    /// As [`Communicator::barrier`](crate::Communicator::barrier).
    pub fn barrier() -> Self {
        Request::new::<u8>(Operation::new(Collective::Barrier), None, Array::NONE)
    }

    /// As [`Communicator::reduce`](crate::Communicator::reduce).
    pub fn reduce<T: Number>(
        input: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
        op: Op,
        root: usize,
    ) -> Self {
        Request::apart(
            Operation::new(Collective::Reduce).reducing(op).with(Arguments::Root(root)),
            input,
            output,
        )
    }

    /// As [`Communicator::gather`](crate::Communicator::gather).
    pub fn gather<T: Pod>(
        shard: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
        root: usize,
    ) -> Self {
        Request::apart(
            Operation::new(Collective::Gather).with(Arguments::Root(root)),
            shard,
            output,
        )
    }

    /// As [`Communicator::scatter`](crate::Communicator::scatter).
    pub fn scatter<T: Pod>(
        input: &'a (impl Input<T> + ?Sized),
        shard: &'a mut (impl Output<T> + ?Sized),
        root: usize,
    ) -> Self {
        Request::apart(
            Operation::new(Collective::Scatter).with(Arguments::Root(root)),
            input,
            shard,
        )
    }

    /// As [`Communicator::all_to_all`](crate::Communicator::all_to_all).
    pub fn all_to_all<T: Pod>(
        input: &'a (impl Input<T> + ?Sized),
        output: &'a mut (impl Output<T> + ?Sized),
    ) -> Self {
        Request::apart(Operation::new(Collective::AllToAll), input, output)
    }

    /// As [`Communicator::all_to_all_v`](crate::Communicator::all_to_all_v).
    pub fn all_to_all_v<T: Pod>(
        input: &'a (impl Input<T> + ?Sized),
        send_counts: &'a [usize],
        output: &'a mut (impl Output<T> + ?Sized),
        recv_counts: &'a [usize],
    ) -> Self {
        let counts = Arguments::PairCounts { send: send_counts, recv: recv_counts };
        Request::apart(Operation::new(Collective::AllToAllV).with(counts), input, output)
    }

    /// As [`Communicator::send`](crate::Communicator::send).
    pub fn send<T: Pod>(data: &'a (impl Input<T> + ?Sized), to: usize) -> Self {
        let peers = Arguments::Peers { to: Some(to), from: None };
        Request::new::<T>(
            Operation::new(Collective::SendRecv).with(peers),
            Some(data.array()),
            Array::NONE,
        )
    }

    /// As [`Communicator::recv`](crate::Communicator::recv).
    pub fn recv<T: Pod>(data: &'a mut (impl Output<T> + ?Sized), from: usize) -> Self {
        let peers = Arguments::Peers { to: None, from: Some(from) };
        Request::apart(Operation::new(Collective::SendRecv).with(peers), &[], data)
    }

    /// As [`Communicator::send_recv`](crate::Communicator::send_recv).
    pub fn send_recv<T: Pod>(
        input: &'a (impl Input<T> + ?Sized),
        to: usize,
        output: &'a mut (impl Output<T> + ?Sized),
        from: usize,
    ) -> Self {
        let peers = Arguments::Peers { to: Some(to), from: Some(from) };
        Request::apart(Operation::new(Collective::SendRecv).with(peers), input, output)
    }
}
