"""The handle of one call."""

import contextlib
import threading
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import DeadlineError


class Work(dist.Work):
    """A call that is queued, under way or over. Its result is the list of its outputs."""

    def __init__(self, outputs: Sequence[Tensor], source: int | None = None) -> None:
        super().__init__()
        self._outputs = list(outputs)
        self._source = source
        self._error: Exception | None = None
        self._is_over = False
        self._future: Future[list[Tensor]] | None = None
        # What completes the future, until one thread takes it.
        self._trigger: list[Future[None]] = []
        # Held until the call is over. A lock costs a tenth of an event.
        self._running = threading.Lock()
        self._running.acquire()
        self._guard = threading.Lock()

    def finish(self, error: Exception | None = None) -> None:
        """Ends the call, and runs the callbacks of its future on this thread."""
        # This waits for no lock, whose holder might be in a signal handler that waits for us.
        self._error = error
        self._is_over = True
        self._running.release()
        if self._trigger:
            self._complete_future()

    def _complete_future(self) -> None:
        with contextlib.suppress(IndexError):
            self._trigger.pop().set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the call's error. After a `timeout` other than 0, the call itself goes on."""
        if not self._is_over:
            seconds = min(timeout.total_seconds(), threading.TIMEOUT_MAX) if timeout else 0
            if not self._running.acquire(timeout=seconds if seconds > 0 else -1):
                raise DeadlineError(f"wait: the call is still under way after {seconds:g} s")
            self._running.release()
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Future[list[Tensor]]:
        with self._guard:
            if self._future is None:
                # C++ code, such as DDP's, takes what `set_exception` stores for a result. It sees an
                # error only in a future whose callback has raised one.
                # Given its GPUs, a future orders its waiters' streams after its callbacks' kernels.
                gpus = {tensor.device for tensor in self._outputs if tensor.is_cuda}
                trigger: Future[None] = torch.futures.Future(devices=list(gpus))
                self._future = trigger.then(lambda _: self.result())
                self._trigger.append(trigger)
                if self._is_over:
                    self._complete_future()
            return self._future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._is_over

    def is_success(self) -> bool:
        return self._is_over and self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def _source_rank(self) -> int:
        if self._source is None:
            raise ValueError("only a receive has a source rank")
        return self._source

    source_rank = _source_rank
