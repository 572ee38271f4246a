"""What lies under a process group, as a `Backend` does under PyTorch's own."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Error, SettingError
from .._native import Communicator, timeout_from_env
from . import _cuda, _jobs, _last, _monitor
from ._lane import Job, Lane, OwnThread, explain
from ._meeting import Meeting
from ._messages import Messages
from ._tensors import Unusable, only, refuse
from ._work import Work

Tensors = Sequence[Tensor]

# How long `shutdown` waits for an aborted group to close. Only a callback or a GPU can hold that up.
_CLOSING_SECONDS = 10


def _op(opts: Any) -> _jobs.Reduction:
    """A copy, since `reduceOp` is a view into the options. It is also the fastest way to read one."""
    return opts.reduceOp.__getstate__()


def _flatten(lists: Sequence[Tensors]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _each(call: Callable[..., None], outputs: Sequence[Any], inputs: Tensors, *rest: Any) -> Job:
    def job(comm: Communicator) -> None:
        if len(outputs) != len(inputs):
            refuse(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
        for output, tensor in zip(outputs, inputs, strict=True):
            call(comm, output, tensor, *rest)

    return job


class Backend:
    """Runs a group's calls, on tensors that have memory of their own.

    Collectives run in the order of their calls, and messages beside them. A job may run after its
    caller has reused the lists and the options, so it gets copies of them.
    """

    def __init__(
        self, group: dist.ProcessGroup, timeout: timedelta, global_ranks: Sequence[int]
    ) -> None:
        store, rank, size = group.get_group_store(), group.rank(), group.size()
        self.seconds = timeout.total_seconds()
        if timeout == dist.default_pg_timeout and os.environ.get("RINGSPAN_TIMEOUT", "").strip():
            self.seconds = timeout_from_env()
        self.global_ranks = list(global_ranks) or range(size)
        self._rank, self._pid = rank, os.getpid()
        meeting = Meeting(store, rank, size, self.seconds, _cuda.expected_gpu())
        try:
            comm = meeting.join(is_world=not global_ranks)
            copies = meeting.copies(comm, Messages.COMMUNICATORS)
        except Error as error:
            raise explain(error, self.global_ranks) from None
        self.lane = Lane(comm, self.global_ranks, self.seconds)
        self._streams = _cuda.Streams()
        self._messages = Messages(copies, self.global_ranks)
        self._monitored_barriers = 0
        # Closes the group after an abort.
        self._closer: OwnThread | None = None
        _last.register(self._abandon)

    def _start(self, name: str, job: Job, work: Work, inputs: Tensors, opts: Any) -> Work:
        """`inputs` show the job's device, and are what the profiler records."""
        is_cuda = bool(inputs) and inputs[0].is_cuda
        is_capturing = is_cuda and _cuda.is_capturing(inputs[0].device)
        mark = _cuda.Mark(inputs[0].device) if is_cuda and not is_capturing else None

        def run(comm: Communicator) -> None:
            try:
                if is_capturing:
                    refuse(_cuda.CAPTURING)
                if mark is None:
                    return job(comm)
                with self._streams.after(mark):
                    job(comm)
            except Unusable as reason:
                comm._refuse(name, str(reason))

        work.announce(name, inputs)
        return self.lane.submit(run, work, opts.asyncOp, self._seconds_for(opts.timeout))

    def _refuse(self, name: str, reason: str, opts: Any) -> Work:
        """Takes a wrong call's place, so that the peers' call does not pair with our next one."""
        return self._start(name, lambda _: refuse(reason), Work([]), [], opts)

    def _seconds_for(self, timeout: timedelta) -> float:
        """Options without a timeout of their own have a negative one."""
        return seconds if (seconds := timeout.total_seconds()) > 0 else self.seconds

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        tensors, op = list(tensors), _op(opts)

        def job(comm: Communicator) -> None:
            _jobs.all_reduce(comm, only(tensors), op)

        return self._start("all_reduce", job, Work(tensors), tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        tensors, op = list(tensors), _op(opts)

        def job(comm: Communicator) -> None:
            _jobs.all_reduce_each(comm, tensors, op)

        return self._start("all_reduce", job, Work(tensors), tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensors, op, root = list(tensors), _op(opts), opts.rootRank

        def job(comm: Communicator) -> None:
            _jobs.reduce(comm, only(tensors), op, root)

        return self._start("reduce", job, Work(tensors), tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        tensors, root = list(tensors), opts.rootRank

        def job(comm: Communicator) -> None:
            _jobs.broadcast(comm, only(tensors), root)

        return self._start("broadcast", job, Work(tensors), tensors, opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        job = _each(_jobs.all_gather, [list(tensors) for tensors in outputs], list(inputs))
        return self._start("all_gather", job, Work(_flatten(outputs)), inputs, opts)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        """`outputs` has a list for each rank."""
        if len(lengths := {len(tensors) for tensors in outputs}) > 1:
            reason = f"the ranks' lists of outputs differ in length: {sorted(lengths)}"
            return self._refuse("all_gather", reason, opts)
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        job = _each(_jobs.all_gather_single, list(outputs), list(inputs))
        return self._start("all_gather", job, Work(outputs), inputs, opts)

    def _allgather_base(self, output: Tensor, shard: Tensor, opts: Any) -> Work:
        return self.allgather_into_tensor_coalesced([output], [shard], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        lists: list[Any] = [list(tensors) for tensors in inputs]
        job = _each(_jobs.reduce_scatter, list(outputs), lists, _op(opts))
        return self._start("reduce_scatter", job, Work(outputs), _flatten(inputs), opts)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        job = _each(_jobs.reduce_scatter_single, list(outputs), list(inputs), _op(opts))
        return self._start("reduce_scatter", job, Work(outputs), inputs, opts)

    def _reduce_scatter_base(self, output: Tensor, whole: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [whole], opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        inputs, shards, root = list(inputs), _flatten(outputs), opts.rootRank

        def job(comm: Communicator) -> None:
            _jobs.gather(comm, shards, only(inputs), root)

        return self._start("gather", job, Work(shards), inputs, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        outputs, shards, root = list(outputs), _flatten(inputs), opts.rootRank

        def job(comm: Communicator) -> None:
            _jobs.scatter(comm, only(outputs), shards, root)

        return self._start("scatter", job, Work(outputs), shards or outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        job = functools.partial(_jobs.all_to_all, outputs=list(outputs), inputs=list(inputs))
        return self._start("all_to_all", job, Work(outputs), inputs, opts)

    def alltoall_base(
        self,
        output: Tensor,
        tensor: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any,
    ) -> Work:
        try:
            rows = [int(n) for n in output_split_sizes], [int(n) for n in input_split_sizes]
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            return self._refuse("all_to_all", f"the split sizes cannot be used: {error}", opts)
        job = _each(_jobs.all_to_all_single, [output], [tensor], *rows)
        return self._start("all_to_all", job, Work([output]), [tensor], opts)

    def barrier(self, opts: Any) -> Work:
        """As with NCCL, a rank arrives only when the work on its current stream has finished."""
        wait_for_gpu = _cuda.current_work(opts.device_ids, self._seconds_for(opts.timeout))

        def job(comm: Communicator) -> None:
            wait_for_gpu()
            comm.barrier()

        return self._start("barrier", job, Work([]), [], opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._monitored_barriers += 1
        seconds = self.seconds if timeout is None else timeout.total_seconds()
        number = self._monitored_barriers
        with torch._C._DisableTorchDispatch():
            if self._rank == 0:
                _monitor.lead(self._messages, number, seconds, wait_all_ranks)
            else:
                _monitor.report(self._messages, number, max(seconds, self.seconds))

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._messages.send(tensors, int(peer), int(tag), self.seconds)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._messages.recv(tensors, int(peer), int(tag), self.seconds)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._messages.recv(tensors, None, int(tag), self.seconds)

    def timeout(self) -> timedelta:
        # `RINGSPAN_TIMEOUT` may be infinite.
        return timedelta(seconds=min(self.seconds, 1e12))

    def set_timeout(self, timeout: timedelta) -> None:
        """Applies to the calls that are made from now on."""
        seconds = timeout.total_seconds()
        if seconds <= 0:
            raise SettingError(f"the timeout is {seconds:g} s, but must be above 0")
        self.seconds = seconds

    def abort(self) -> None:
        """Fails the calls that are under way and all later ones, here and on the other ranks.

        It also closes the group, since PyTorch calls no `shutdown` after it. A thread does that, as
        the caller may be a callback or a signal handler that the pending calls wait for.
        """
        if self._pid != os.getpid() or self._closer is not None:
            return
        self.lane.abort()
        self.lane.stop(is_aborted=True)
        self._messages.abort()
        closer = OwnThread(self._close)
        closer.start()
        self._closer = closer

    def shutdown(self) -> None:
        """Completes the collectives and sends that are queued, and gives up the receives."""
        if self._pid != os.getpid():
            return
        if self.lane.is_reentered() or self._messages.is_reentered():
            # The peers are in the interrupted call, and so would take part in no other.
            self.abort()
        elif self._closer is None:
            _last.unregister(self._abandon)
            self._close()
        elif not isinstance(threading.current_thread(), OwnThread):
            self._closer.join(_CLOSING_SECONDS)

    def _close(self) -> None:
        try:
            self.lane.close()
        finally:
            try:
                self._messages.close()
            finally:
                _last.unregister(self._abandon)

    def _abandon(self) -> None:
        """Shuts down without waiting for peers that may never make the calls that are queued."""
        if self._pid == os.getpid():
            self.lane.abandon()
            self._messages.abandon()
            self.shutdown()
