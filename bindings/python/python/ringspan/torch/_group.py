"""The process group. Its methods have the names and arguments that PyTorch calls them by."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from _ringspan_plugin import NAME

from . import _cuda, _dispatch, _order, _shortcut
from ._backend import Backend
from ._disguise import BackendView, GroupType, allow_monitored_barrier, untraced
from ._dispatch import METHODS, are_plain, is_watched


def _method(name: str, later_name: str = "") -> Callable[..., Any]:
    """A method that goes straight to the backend, unless a subclass or a tracer must see the call.

    Then, and for the short overloads, it calls PyTorch's method, which is far slower and comes back
    through the dispatcher.
    """
    _, depths, options, others = METHODS[name]
    count, direct = len(depths) + others, getattr(Backend, name)
    full_count = count + bool(options)
    own_name = later_name if hasattr(dist.ProcessGroup, later_name) else name

    def method(self: "ProcessGroup", *args: Any, **kwargs: Any) -> Any:
        given: tuple[Any, ...] | None = None if kwargs else args
        if options and len(args) == count and kwargs.keys() <= {"opts"}:
            given = (*args, kwargs["opts"] if kwargs else options())
        if (
            given
            and len(given) == full_count
            and (not options or type(given[-1]) is options)
            and are_plain(given, depths)
            and not is_watched()
        ):
            return direct(self._backend, *given)
        with _dispatch.calling(name, [*args, *kwargs.values()]) as works:
            work = getattr(dist.ProcessGroup, own_name)(self, *args, **kwargs)
            return works.get(work, work)

    # PyTorch's method would call this override again, if its caller had another name.
    method.__code__ = method.__code__.replace(co_name=own_name)
    method.__name__ = own_name
    return untraced(method)


@untraced
class ProcessGroup(dist.ProcessGroup, metaclass=GroupType):
    """One rank's membership of a group, from `init_process_group` or `new_group`."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        global_ranks: Sequence[int] = (),
    ) -> None:
        super().__init__(rank, size)
        self._store, self._name, self._description = store, "", ""
        self._devices = ["cpu", "cuda"] if _cuda.count() else ["cpu"]
        dist.Backend.backend_capability[NAME] = self._devices
        allow_monitored_barrier()
        _dispatch.serve_functional()
        _order.install()
        _shortcut.install(ProcessGroup)
        self._backend = Backend(self, timeout, global_ranks)
        self._lane = self._backend.lane

    allreduce = _method("allreduce")
    allreduce_coalesced = _method("allreduce_coalesced")
    reduce = _method("reduce")
    broadcast = _method("broadcast")
    allgather = _method("allgather")
    allgather_coalesced = _method("allgather_coalesced")
    allgather_into_tensor_coalesced = _method("allgather_into_tensor_coalesced")
    reduce_scatter = _method("reduce_scatter")
    reduce_scatter_tensor_coalesced = _method("reduce_scatter_tensor_coalesced")
    gather = _method("gather")
    scatter = _method("scatter")
    alltoall = _method("alltoall")
    alltoall_base = _method("alltoall_base")
    barrier = _method("barrier")
    send = _method("send")
    recv = _method("recv")
    recv_anysource = _method("recv_anysource")

    # Later releases have other names for these.
    all_gather_single = _allgather_base = _method("_allgather_base", "all_gather_single")
    reduce_scatter_single = _method("_reduce_scatter_base", "reduce_scatter_single")
    _reduce_scatter_base = reduce_scatter_single

    def boxed(self) -> Any:
        """The group as an argument of the `c10d` operators, any of which may now be called."""
        for name in METHODS:
            _dispatch.serve(name)
        return super().boxed()

    # The base class would ask a C++ backend for the rest, and this group has none.

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._backend.monitored_barrier(timeout, wait_all_ranks)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup | None":
        """Makes a group of some of this one's ranks. Only those need to call it."""
        ranks = sorted(ranks)
        if self.rank() not in ranks:
            return None
        store = dist.PrefixStore(f"split/{ranks}/", self._store)
        group = ProcessGroup(
            store,
            ranks.index(self.rank()),
            len(ranks),
            timeout or self._backend.timeout(),
            [self._backend.global_ranks[rank] for rank in ranks],
        )
        group.setGroupName(group_name or f"{self._name}:split:{ranks}")
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def abort(self) -> None:
        self._backend.abort()

    def shutdown(self) -> None:
        self._backend.shutdown()

    def _get_backend(self, device: torch.device) -> BackendView:
        return BackendView(self)

    def _get_sequence_number_for_group(self) -> int:
        return self._lane.jobs_begun

    def _set_sequence_number_for_group(self) -> None:
        """As with Gloo and NCCL, every rank counts its calls from 0, and need agree on nothing."""

    def _has_hooks(self) -> bool:
        return False

    def getBackendName(self) -> str:
        return NAME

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
        return [torch.device(device) for device in self._devices]
