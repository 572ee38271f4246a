"""The handle of one call."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input, _register_work
from torch.autograd import _profiler_enabled
from torch.futures import Future

from .._errors import DeadlineError
from ._disguise import untraced
from ._tensors import storage_of

HELD_UP = "a future's callback cannot wait for a queued call of its group, which it holds up"

_making_futures = threading.RLock()
# The works in PyTorch's register that are not over.
_in_flight: "set[Work]" = set()


@untraced
class Work(dist.Work):
    """A call that is queued, under way or over. Its result is the list of its outputs."""

    _error: Exception | None = None
    # The outcome is known a moment before the call is over, so that its future can complete first.
    _has_outcome = _is_over = False
    # Whether the thread in `finish` is the one that completes the future.
    _ends_with_future = False
    _future: Future[list[Tensor]] | None = None
    # Ends the call's span in the profiler's trace.
    _span: Future[None] | None = None
    _is_registered = False
    # Once the call has been queued, says whether the current thread is the one that must end it.
    is_runner: Callable[[], bool] | None = None

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._outputs = list(outputs)
        # What completes the future, until one thread takes it.
        self._trigger: list[Future[None]] = []
        # Held until the call is over. A lock costs a tenth of an event.
        self._running = threading.Lock()
        self._running.acquire()

    def announce(self, name: str, inputs: Sequence[Tensor]) -> None:
        """Shows the call to the profiler, and to compiled graphs that may wait for its outputs."""
        if _profiler_enabled():
            record = torch.autograd._record_function_with_args_enter(f"ringspan:{name}", *inputs)
            self._span = torch.futures.Future()
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._span)
        if _allow_inflight_collective_as_graph_input():
            self._is_registered = True
            _in_flight.add(self)
            for tensor in self._outputs:
                _register_work(tensor, self)

    def finish(self, error: Exception | None = None) -> None:
        """Ends the call, and runs the callbacks of its future on this thread."""
        if self._span is not None:
            self._span.set_result(None)
        if self._is_registered:
            _in_flight.discard(self)
        # This waits for no lock, whose holder might be in a signal handler that waits for us.
        self._error = error
        self._has_outcome = True
        try:
            if self._trigger and (trigger := self._take_trigger()) is not None:
                self._ends_with_future = True
                trigger.set_result(None)
        finally:
            self._mark_over()

    def _take_trigger(self) -> Future[None] | None:
        try:
            return self._trigger.pop()
        except IndexError:
            return None

    def _mark_over(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._running.release()

    def _on_future_done(self, _: object) -> None:
        """The future's first callback. So `wait` follows the future, but waits for no other one."""
        if self._ends_with_future:
            self._mark_over()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the call's error. After a `timeout` other than 0, the call itself goes on."""
        if not self._is_over:
            if self.is_runner is not None and self.is_runner():
                raise RuntimeError(HELD_UP)
            seconds = min(timeout.total_seconds(), threading.TIMEOUT_MAX) if timeout else 0
            if not self._block(seconds if seconds > 0 else None):
                raise DeadlineError(f"wait: the call is still under way after {seconds:g} s")
        if self._is_registered:
            self._unregister()
        return self._outcome()

    def _unregister(self) -> None:
        """Only `wait_tensor` does that, but it waits for all works on the tensor's storage.

        So a storage that another call still uses is left to that call's `wait`.
        """
        self._is_registered = False
        busy = {storage_of(tensor) for work in list(_in_flight) for tensor in work._outputs}
        for tensor in self._outputs:
            if tensor.layout is torch.strided and storage_of(tensor) not in busy:
                torch.ops._c10d_functional.wait_tensor(tensor)

    def _block(self, seconds: float | None) -> bool:
        """Says whether the call has ended in time."""
        if has_ended := self._running.acquire(timeout=-1 if seconds is None else seconds):
            self._running.release()
        return has_ended

    def _outcome(self) -> bool:
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Future[list[Tensor]]:
        with _making_futures:
            if self._future is None:
                # C++ code, such as DDP's, takes what `set_exception` stores for a result. It sees an
                # error only in a future whose callback has raised one.
                # Given its GPUs, a future orders its waiters' streams after its callbacks' kernels.
                gpus = {tensor.device for tensor in self._outputs if tensor.is_cuda}
                trigger: Future[None] = torch.futures.Future(devices=list(gpus))
                self._future = trigger.then(lambda _: self._outcome() and self._outputs)
                self._future.add_done_callback(self._on_future_done)
                self._trigger.append(trigger)
                if self._has_outcome and self._take_trigger() is not None:
                    trigger.set_result(None)
            return self._future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        # A thread that waits on the future may wake before its first callback has run.
        return self._is_over or (self._future is not None and self._future.done())

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def _source_rank(self) -> int:
        raise ValueError("only a receive has a source rank")

    def source_rank(self) -> int:
        return self._source_rank()

    def held(self) -> dist.Work:
        """A work in C++ that stands for this one and keeps it alive, as C++ otherwise does not."""
        return dist.ProcessGroup.barrier(_Holder(self))

    def boxed(self) -> Any:
        return self.held().boxed()


class _Holder(dist.ProcessGroup):
    """PyTorch wraps a work for C++ when a group in Python returns it, and at no other time."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, _: object) -> Work:
        return self._work
