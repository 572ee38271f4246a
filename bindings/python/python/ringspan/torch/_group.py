"""The process group. Its methods have the names and arguments that PyTorch calls them by."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import ArgumentError, Error, SettingError
from .._native import Communicator, timeout_from_env
from . import _cuda, _jobs
from ._lane import Job, Lane
from ._meeting import Meeting
from ._tensors import Unusable, only, refuse
from ._work import Work

Tensors = Sequence[Tensor]
_SUM = dist.ReduceOp(dist.ReduceOp.SUM)


def _op(opts: Any) -> _jobs.Reduction:
    """A copy, since `reduceOp` is a view into the options. It is also the fastest way to read one."""
    return (_SUM if opts is None else opts.reduceOp).__getstate__()


def _root(opts: Any) -> int:
    return 0 if opts is None else opts.rootRank


def _flatten(lists: Sequence[Tensors]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _each(call: Callable[..., None], outputs: Sequence[Any], inputs: Tensors, *rest: Any) -> Job:
    def job(comm: Communicator) -> None:
        if len(outputs) != len(inputs):
            refuse(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
        for output, tensor in zip(outputs, inputs, strict=True):
            call(comm, output, tensor, *rest)

    return job


class ProcessGroup(dist.ProcessGroup):
    """One rank's membership of a group, from `init_process_group` or `new_group`.

    Collectives run in the order of their calls. Each direction between two ranks gets a lane of its
    own at its first message, so that no send or receive holds up another peer's or a collective.

    A job may run after its caller has reused the lists and the options, so it gets copies of them.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        global_ranks: Sequence[int] = (),
    ) -> None:
        super().__init__(rank, size)
        seconds = timeout.total_seconds()
        if timeout == dist.default_pg_timeout and os.environ.get("RINGSPAN_TIMEOUT", "").strip():
            seconds = timeout_from_env()
        self._store, self._name, self._description = store, "", ""
        self._global_ranks = list(global_ranks) or range(size)
        self._meeting = meeting = Meeting(store, rank, size, seconds)
        # By peer, and by whether this rank is the sender.
        self._pairs: dict[tuple[int, bool], Lane] = {}
        # A signal handler may destroy the group while its thread holds this.
        self._pairs_lock = threading.RLock()
        self._early: dict[int, _jobs.Early] = {}
        self._is_open = True
        gpu = _cuda.expected_gpu()
        self._lane = Lane(lambda _: meeting.join_group(not global_ranks, gpu), self._global_ranks)
        try:
            self._lane.submit(lambda _: None, Work([]), in_background=False).wait()
        except BaseException:
            self._lane.close()
            raise

    def _start(
        self,
        name: str,
        job: Job,
        work: Work,
        tensors: Tensors,
        opts: Any,
        lane: Lane | None = None,
    ) -> Work:
        """`tensors` are any of the job's, which show its device."""

        def checked(comm: Communicator) -> None:
            try:
                job(comm)
            except Unusable as reason:
                comm._refuse(name, str(reason))

        def refused(comm: Communicator) -> None:
            comm._refuse(name, "the current stream is capturing a CUDA graph")

        run: Job = checked
        lane = lane or self._lane
        if tensors and tensors[0].is_cuda:
            # A stream that waited for a capturing one would join the capture, and spoil it.
            device = tensors[0].device
            is_capturing = _cuda.is_capturing(device)
            run = refused if is_capturing else lane.after_current_stream(checked, device)
        return lane.submit(run, work, getattr(opts, "asyncOp", True))

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, op: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if not hasattr(opts, "asyncOp"):
            op, opts = op if opts is None else opts, dist.AllreduceOptions()
            opts.reduceOp = _SUM if op is None else op
        op = _op(opts)

        def job(comm: Communicator) -> None:
            _jobs.all_reduce(comm, only(tensors), op)

        return self._start("all_reduce", job, Work(tensors), tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        tensors, op = list(tensors), _op(opts)

        def job(comm: Communicator) -> None:
            for tensor in tensors:
                _jobs.all_reduce(comm, tensor, op)

        return self._start("all_reduce", job, Work(tensors), tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensors, op, root = list(tensors), _op(opts), _root(opts)

        def job(comm: Communicator) -> None:
            _jobs.reduce(comm, only(tensors), op, root)

        return self._start("reduce", job, Work(tensors), tensors, opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None, root: int = 0) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if opts is not None:
            root = getattr(opts, "rootRank", opts)

        def job(comm: Communicator) -> None:
            _jobs.broadcast(comm, only(tensors), root)

        return self._start("broadcast", job, Work(tensors), tensors, opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        job = _each(_jobs.all_gather, [list(tensors) for tensors in outputs], list(inputs))
        return self._start("all_gather", job, Work(_flatten(outputs)), inputs, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank."""
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        job = _each(_jobs.all_gather_single, list(outputs), list(inputs))
        return self._start("all_gather", job, Work(outputs), inputs, opts)

    def _allgather_base(self, output: Tensor, shard: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [shard], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        lists: list[Any] = [list(tensors) for tensors in inputs]
        job = _each(_jobs.reduce_scatter, list(outputs), lists, _op(opts))
        return self._start("reduce_scatter", job, Work(outputs), outputs, opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        job = _each(_jobs.reduce_scatter_single, list(outputs), list(inputs), _op(opts))
        return self._start("reduce_scatter", job, Work(outputs), outputs, opts)

    def _reduce_scatter_base(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [whole], opts)

    # Their names in later releases.
    all_gather_single = _allgather_base
    reduce_scatter_single = _reduce_scatter_base

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        inputs, shards, root = list(inputs), _flatten(outputs), _root(opts)

        def job(comm: Communicator) -> None:
            _jobs.gather(comm, shards, only(inputs), root)

        return self._start("gather", job, Work(shards), inputs, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        outputs, shards, root = list(outputs), _flatten(inputs), _root(opts)

        def job(comm: Communicator) -> None:
            _jobs.scatter(comm, only(outputs), shards, root)

        return self._start("scatter", job, Work(outputs), outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        job = functools.partial(_jobs.all_to_all, outputs=list(outputs), inputs=list(inputs))
        return self._start("all_to_all", job, Work(outputs), inputs, opts)

    def alltoall_base(
        self,
        output: Tensor,
        tensor: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        rows = [int(n) for n in output_split_sizes], [int(n) for n in input_split_sizes]
        job = _each(_jobs.all_to_all_single, [output], [tensor], *rows)
        return self._start("all_to_all", job, Work([output]), [tensor], opts)

    def barrier(self, opts: Any = None) -> Work:
        """As with NCCL, a rank arrives only when the work on its current stream has finished."""
        wait_for_gpu = _cuda.current_work(getattr(opts, "device_ids", ()), self._meeting.timeout)

        def job(comm: Communicator) -> None:
            wait_for_gpu()
            comm.barrier()

        return self._start("barrier", job, Work([]), [], opts)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        tensors = list(tensors)

        def job(pair: Communicator) -> None:
            _jobs.send(pair, only(tensors), tag)

        lane = self._pair(peer, True, tensors)
        return self._start("send", job, Work(tensors), tensors, None, lane)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        tensors = list(tensors)
        lane, early = self._pair(peer, False, tensors), self._early.setdefault(peer, {})

        def job(pair: Communicator) -> None:
            _jobs.recv(pair, only(tensors), tag, early)

        return self._start("recv", job, Work(tensors, peer), tensors, None, lane)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise ArgumentError("recv: Ringspan cannot receive from any rank; pass src")

    def _pair(self, peer: int, is_sender: bool, tensors: Tensors) -> Lane:
        with self._pairs_lock:
            if not self._is_open:
                raise Error("this process group has been aborted or destroyed")
            if (peer, is_sender) not in self._pairs:
                if not 0 <= peer < self.size():
                    call, last = "send" if is_sender else "recv", self.size() - 1
                    reason = f"the peer is {peer}, but the group has ranks 0 to {last}"
                    raise ArgumentError(f"{call}: {reason}")
                ends = (self.rank(), peer) if is_sender else (peer, self.rank())
                gpu = _cuda.expected_gpu(tensors)
                connect = functools.partial(self._meeting.join_pair, peer, is_sender, gpu)
                self._pairs[peer, is_sender] = Lane(connect, [self._global_ranks[r] for r in ends])
            return self._pairs[peer, is_sender]

    def set_timeout(self, timeout: timedelta) -> None:
        seconds = timeout.total_seconds()
        if seconds <= 0:
            raise SettingError(f"the timeout is {seconds:g} s, but must be above 0")
        with self._pairs_lock:
            self._meeting.timeout = seconds
            for lane in (self._lane, *self._pairs.values()):
                lane.set_timeout(seconds)

    def abort(self) -> None:
        """Fails the calls that are under way and all later ones, here and on the other ranks."""
        with self._pairs_lock:
            self._is_open = False
        for lane in (self._lane, *self._pairs.values()):
            lane.abort()

    def shutdown(self) -> None:
        """Completes the collectives and sends that are queued, and gives up the receives."""
        if self._lane.is_reentered():
            # The peers are in the interrupted call, and so would take no message.
            self.abort()
        with self._pairs_lock:
            self._is_open = False
        self._lane.close()
        self._meeting.close()
        for (_, is_sender), lane in self._pairs.items():
            if not is_sender:
                lane.abandon()
        for lane in self._pairs.values():
            lane.close()

    # The base class would ask a C++ backend for these, and this group has none.

    supports_splitting = supports_coalescing = False

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:
        return "ringspan"

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]
