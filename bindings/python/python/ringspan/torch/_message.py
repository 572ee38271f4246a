"""One send or receive, and its tensor."""

import contextlib
import ctypes
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from .._errors import ArgumentError
from . import _cuda
from ._disguise import untraced
from ._tensors import (
    Unusable,
    as_bytes,
    check_memory,
    dense,
    in_place,
    is_plain,
    is_plain_output,
    landing,
    only,
    refuse,
    store,
)
from ._work import Work


@untraced
class Message(Work):
    """Its time runs only once somebody waits for it, as with Gloo.

    `drive` moves it on until it is over or until a time, and may return sooner if another thread
    does that. `peer` is `None` for a receive from any rank, until it has found its message.
    """

    deadline = math.inf
    # Set once it has met its other half, and only its bytes are still to move.
    carrier: Any = None
    mark: _cuda.Mark | None = None

    def __init__(
        self,
        call: str,
        tensors: Sequence[Tensor],
        peer: int | None,
        tag: int,
        seconds: float,
        drive: Callable[["Message", float], None],
    ) -> None:
        super().__init__(tensors)
        self.call, self.peer, self.tag, self.seconds, self._drive = call, peer, tag, seconds, drive
        try:
            self.tensor: Tensor = only(tensors)
            self._is_plain = (is_plain if call == "send" else is_plain_output)(self.tensor)
            if self.tensor.is_cuda:
                if _cuda.is_capturing(self.tensor.device):
                    refuse(_cuda.CAPTURING)
                self.mark = _cuda.Mark(self.tensor.device)
        except Unusable as reason:
            raise ArgumentError(f"{call}: {reason}") from None
        # A receive's becomes that of its message, which may be shorter.
        self.nbytes: int = self.tensor.nbytes
        # What ends it once its outcome is known, until one thread takes that.
        self._ending: list[Callable[[], None]] = []
        self.announce(call, tensors)

    def settle(self, ending: Callable[[], None]) -> None:
        """Fixes the outcome under a lock. `end` must follow outside it, since that runs callbacks."""
        self._ending.append(ending)

    def end(self) -> bool:
        """Says whether this thread has ended it.

        A waiter calls this too, since the thread that settled the message may be held up in the
        callback of another, or be the waiter itself.
        """
        try:
            ending = self._ending.pop()
        except IndexError:
            return False
        ending()
        return True

    def start_clock(self) -> None:
        self.deadline = min(self.deadline, time.monotonic() + self.seconds)

    def _block(self, seconds: float | None) -> bool:
        if seconds is None:
            self.start_clock()
        end = time.monotonic() + (seconds or math.inf)
        self._drive(self, end)
        return self._is_over or super()._block(seconds and max(end - time.monotonic(), 0))

    def get_future(self) -> Future[list[Tensor]]:
        self.start_clock()
        return super().get_future()

    def _source_rank(self) -> int:
        if self.call == "send" or self.peer is None:
            raise ValueError("only a receive that is over has a source rank")
        return self.peer

    @contextlib.contextmanager
    def memory(self, streams: _cuda.Streams) -> Iterator[Tensor]:
        """The bytes to send, or the room for those to receive."""
        stream = streams.after(self.mark) if self.mark else contextlib.nullcontext()
        # The thread that waits for a message may be tracing.
        with torch._C._DisableTorchDispatch(), stream:
            if self.call == "send":
                yield as_bytes(dense(self.tensor))
            else:
                room = (in_place if self.nbytes < self.tensor.nbytes else landing)(self.tensor)
                yield as_bytes(room)[: self.nbytes]
                store(self.tensor, room)

    def read(self, streams: _cuda.Streams) -> bytes:
        """A copy of what a send has."""
        if self._is_plain and not self.mark and self.nbytes < 1 << 31:
            return ctypes.string_at(self.tensor.data_ptr(), self.nbytes)
        copy = bytearray(self.nbytes)
        if copy:
            with self.memory(streams) as data:
                torch.frombuffer(copy, dtype=torch.uint8).copy_(data)
        return bytes(copy)

    def deliver(self, payload: bytes, streams: _cuda.Streams) -> None:
        """Ends a receive with these bytes, of which there are `nbytes`."""
        try:
            if self._is_plain and not self.mark:
                # Its storage may have been freed since the receive was made.
                check_memory(self.tensor)
                ctypes.memmove(self.tensor.data_ptr(), payload, self.nbytes)
            elif payload:
                with self.memory(streams) as room:
                    room.copy_(torch.frombuffer(bytearray(payload), dtype=torch.uint8))
        except Unusable as reason:
            return self.finish(ArgumentError(f"recv: {reason}"))
        except Exception as error:
            return self.finish(error)
        self.finish()
