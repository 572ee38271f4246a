"""Moves the bytes of large messages, once both ends have agreed to.

A send blocks until it is received, so ranks that each wait to send to the next could deadlock. A
group therefore has two carriers, and each takes messages in one direction of an order of the ranks.
Whoever is last in a chain of sends is then free to receive.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from .._errors import ArgumentError, DeadlineError, Error
from .._native import Communicator
from . import _cuda
from ._lane import LazyThread, explain
from ._message import Message
from ._notes import find_departure
from ._tensors import Unusable, export

# How long one probe waits for granted bytes. This rank's sends cannot start meanwhile.
_LOOK_SECONDS = 0.002
# The same for a thread that also has notes to read.
_GLANCE_SECONDS = 0.00002
# How long granted bytes may stay away before this asks whether their sender has left.
_DOUBT_SECONDS = 0.05


def direction(sender: int, receiver: int) -> int:
    """Which carrier takes a message.

    The order is that of the ranks with their bits reversed. Neighbours in a ring then alternate, so
    each rank sends on one carrier while it receives on the other.
    """
    difference = sender ^ receiver
    return int(sender & difference & -difference != 0)


class Carrier:
    """`fail` is told of an error, and gives the one for the messages."""

    def __init__(
        self,
        comm: Communicator,
        global_ranks: Sequence[int],
        fail: Callable[[BaseException], Exception],
    ) -> None:
        self._comm, self._global_ranks, self._fail = comm, global_ranks, fail
        self._streams = _cuda.Streams()
        # In the order of their grants, which is the same at both ends.
        self._sends: deque[Message] = deque()
        self._receives: dict[int, deque[Message]] = {}
        # The messages that are queued or under way.
        self.pending: set[Message] = set()
        self._turn = threading.Lock()
        self.holder: int | None = None
        self._moved_at = 0.0
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = LazyThread(self._serve)

    def add(self, message: Message) -> None:
        """Either `ring` or `step` must follow."""
        assert message.peer is not None
        message.carrier, self._moved_at = self, time.monotonic()
        self.pending.add(message)
        if message.call == "send":
            self._sends.append(message)
        else:
            self._receives.setdefault(message.peer, deque()).append(message)

    def is_unattended(self) -> bool:
        return bool(self.pending) and not self._turn.locked()

    def ring(self) -> None:
        """Leaves the pending messages to the carrier's thread."""
        if self.pending:
            self._thread.start()
            self._bell.put(True)

    def _serve(self) -> None:
        while self._bell.get():
            while self.pending:
                self.step(blocking=True)

    def step(self, blocking: bool, is_brief: bool = False) -> bool:
        """Moves a message, or waits a moment for one. Says whether this thread got the turn."""
        if not self._turn.acquire(blocking):
            return False
        ended: list[Message] = []
        failure = None
        try:
            self.holder = threading.get_ident()
            if self.pending and (message := self._move(is_brief)):
                ended.append(message)
            elif self.pending and time.monotonic() > self._moved_at + _DOUBT_SECONDS:
                failure, ended = self._take_deserted()
        except BaseException as error:
            failure, ended = self._fail(error), list(self.pending)
            self._tell_peers()
            self._sends.clear()
            self._receives.clear()
            if not isinstance(error, Exception):
                raise
        finally:
            self.pending.difference_update(ended)
            for message in ended:
                message.settle(partial(message.finish, failure))
            self.holder = None
            self._turn.release()
            for message in ended:
                message.end()
        return True

    def _move(self, is_brief: bool) -> Message | None:
        wait = 0 if self._sends else _GLANCE_SECONDS if is_brief else _LOOK_SECONDS
        if found := self._comm.probe(None, wait):
            message = self._receives[found[0]].popleft()
        elif self._sends:
            message = self._sends.popleft()
        else:
            for peer, waiting in list(self._receives.items()):
                if waiting and time.monotonic() > self._moved_at + waiting[0].seconds:
                    reason = f"no progress in {waiting[0].seconds:g} s: rank {peer} has stalled"
                    raise DeadlineError(f"recv: {reason}", [peer])
            return None
        self._comm.set_timeout(message.seconds)
        assert message.peer is not None
        try:
            with message.memory(self._streams) as data:
                (self._comm.recv if found else self._comm.send)(export(data), message.peer)
        except Unusable as reason:
            raise ArgumentError(f"{message.call}: {reason}") from None
        self._moved_at = time.monotonic()
        return message

    def _take_deserted(self) -> tuple[Exception | None, list[Message]]:
        """The receives of a sender that has exited before it saw their grants, and their error."""
        for peer, waiting in list(self._receives.items()):
            if waiting and (lost := find_departure(self._comm, peer, waiting[0].seconds)):
                error = type(lost)("recv" + str(lost).removeprefix("probe"), lost.ranks)
                deserted = [waiting.popleft() for _ in range(len(waiting))]
                return explain(error, self._global_ranks), deserted
        return None, []

    def abort(self) -> None:
        """Fails the pending messages and all later ones, on every rank."""
        self._comm.abort()
        if self._turn.acquire(blocking=False):
            try:
                self._tell_peers()
            finally:
                self._turn.release()

    def _tell_peers(self) -> None:
        """They hear of an abort with this rank's next call."""
        with contextlib.suppress(Error):
            self._comm.check()

    def close(self) -> None:
        """Lets the pending messages finish, and waits until what was sent has arrived."""
        while self.pending:
            self.step(blocking=True)
        self._bell.put(False)
        self._thread.join()
        with self._turn:
            self._comm.close()
