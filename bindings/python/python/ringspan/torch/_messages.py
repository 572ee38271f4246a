"""A group's sends and receives, and the threads that move them on.

Only a peer can wake a thread that waits in `probe`. So a thread waits there only while it waits for
a message, and so has nothing else to send. At other times a background thread polls.
"""

import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from torch import Tensor

from .._errors import AbortedError, ArgumentError, Error
from .._native import Communicator
from ._carrier import Carrier
from ._lane import ABORTED, DESTROYED, FORKED, REENTERED, LazyThread, explain
from ._matching import Matcher
from ._message import Message
from ._notes import PAYLOAD_BYTES, Notes

# Between two polls lies an eighth of the time since the last call, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.002
# A large message wakes the thread from a pause that is longer than this.
_PROMPT_PAUSE = 0.0005
# How often deadlines and departures are looked at, and how long the thread polls with no need.
_REVIEW_SECONDS = 0.05


class Messages:
    """Any thread may use it. A message's `seconds` are how long a wait for it may last."""

    COMMUNICATORS = 3

    def __init__(self, comms: Sequence[Communicator], global_ranks: Sequence[int]) -> None:
        self.rank, self.global_ranks, self._pid = comms[0].rank, global_ranks, os.getpid()
        self._carriers = [Carrier(comm, global_ranks, self._fail) for comm in comms[1:]]
        self._failure: Exception | None = None
        self._is_closed = self._is_aborted = self._is_abandoned = False

        # This lock guards the notes and the matcher. Its next holder takes what has been posted.
        # It is reentrant, so that a thread that Ctrl-C has left holding it can close the group.
        self._turn = threading.RLock()
        self._holder: int | None = None
        self._posted: deque[Message] = deque()
        self._notes = Notes(comms[0])
        self._matcher = Matcher(self._notes, self._carriers, global_ranks)
        self._reviewed_at = 0.0

        self._thread = LazyThread(self._poll)
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        # How long the thread sleeps for.
        self._pause = math.inf
        self._posted_at = 0.0
        # Whether the program has waited since its last send or recv, and whether it did so at once.
        # A program that waits at once moves its messages itself, and polls would only disturb it.
        self._is_waited_for = self._callers_wait = False

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int, seconds: float) -> Message:
        return self._post("send", tensors, peer, tag, seconds)

    def recv(
        self, tensors: Sequence[Tensor], peer: int | None, tag: int, seconds: float
    ) -> Message:
        return self._post("recv", tensors, peer, tag, seconds)

    def _post(
        self, call: str, tensors: Sequence[Tensor], peer: int | None, tag: int, seconds: float
    ) -> Message:
        if self._is_closed:
            raise AbortedError(ABORTED) if self._is_aborted else Error(DESTROYED)
        self._check_caller()
        if peer is not None and not 0 <= peer < len(self.global_ranks):
            reason = f"the group has ranks 0 to {len(self.global_ranks) - 1}"
            raise ArgumentError(f"{call}: the peer is {peer}, but {reason}")
        message = Message(call, tensors, peer, tag, seconds, self._drive)
        self._posted.append(message)
        self._step(message)
        if self._is_needed():
            self._posted_at, self._is_waited_for = time.monotonic(), False
            is_urgent = message.nbytes > PAYLOAD_BYTES and not self._callers_wait
            if self._pause > (_PROMPT_PAUSE if is_urgent else _LONGEST_PAUSE):
                self._thread.start()
                self._bell.put(True)
        return message

    def _check_caller(self) -> None:
        if self._pid != os.getpid():
            raise Error(FORKED)
        if self.is_reentered():
            raise RuntimeError(REENTERED)

    def is_reentered(self) -> bool:
        """Whether a call is under way further up this thread's stack, as in a signal handler."""
        holders = self._holder, self._carriers[0].holder, self._carriers[1].holder
        return threading.get_ident() in holders

    def _drive(self, message: Message, end: float) -> None:
        """Does what a message needs on the thread that waits for it, which saves waking others."""
        self._check_caller()
        if not self._is_waited_for:
            self._is_waited_for = True
            self._callers_wait = time.monotonic() < self._posted_at + _PROMPT_PAUSE
        try:
            while not message.is_completed() and (left := end - time.monotonic()) > 0:
                if message.end():
                    break
                if message.carrier is None:
                    self._step(message, min(left, _LONGEST_PAUSE))
                    continue
                # The peer may not send before it has got something from this rank.
                if is_listening := self._matcher.is_listening():
                    self._step(message)
                # A transfer cannot be left at a given time.
                if left < math.inf or not message.carrier.step(False, is_brief=is_listening):
                    break
        finally:
            if message.carrier is not None:
                message.carrier.ring()

    def _is_needed(self) -> bool:
        """Whether the thread must go on polling."""
        # This takes no lock, so it looks in the order in which a message passes through these.
        return bool(
            self._posted
            or self._matcher.pending
            # The holder may have matched a receive, and be about to queue its grant.
            or self._holder is not None
            or self._notes.blocked
            or self._carriers[0].is_unattended()
            or self._carriers[1].is_unattended()
        )

    def _poll(self) -> None:
        while True:
            since = time.monotonic() - self._posted_at
            least = _LONGEST_PAUSE if self._callers_wait else _SHORTEST_PAUSE
            pause = min(max(since / 8, least), _LONGEST_PAUSE)
            # This is set first, so that a poster either rings or is noticed below.
            self._pause = math.inf
            if self._is_needed() or since < _REVIEW_SECONDS:
                self._pause = pause
            try:
                if not self._bell.get(timeout=pause if self._pause < math.inf else None):
                    return
            except queue.Empty:
                if self._is_needed():
                    self._step()

    def _step(self, waiter: Message | None = None, wait: float = 0) -> None:
        """Handles what has been posted and what has come, unless another thread is doing so."""
        while self._holder != threading.get_ident() and self._turn.acquire(timeout=wait):
            self._take_turn(lambda: self._exchange(waiter, wait), waiter)  # noqa: B023
            if not self._posted:
                break
            wait = 0

    def _take_turn(self, work: Callable[[], None], waiter: Message | None = None) -> None:
        """Uses the turn that this thread has acquired, and gives it up."""
        try:
            self._holder = threading.get_ident()
            work()
        except BaseException as error:
            self._fail(error)
            if not isinstance(error, Exception):
                raise
        finally:
            if self._failure is not None:
                self._matcher.fail(self._failure)
                self._notes.tell_of_abort()
            settled = self._matcher.take_settled()
            self._holder = None
            self._turn.release()
            for carrier in self._carriers:
                if carrier.is_unattended() and not (waiter and waiter.carrier is carrier):
                    carrier.ring()
            for message in settled:
                message.end()

    def _exchange(self, waiter: Message | None, wait: float) -> None:
        matcher = self._matcher
        if self._failure is not None:
            matcher.fail(self._failure)
        while self._posted:
            matcher.pending.add(self._posted[0])
            message = self._posted.popleft()
            self._notes.set_timeout(message.seconds)
            matcher.post(message)
        while matcher.is_listening():
            may_wait = waiter in matcher.pending and not matcher.has_work()
            if not (note := self._notes.receive(wait if may_wait else 0)):
                matcher.answer_offers()
                now = time.monotonic()
                if now > self._reviewed_at + _REVIEW_SECONDS or (waiter and now > waiter.deadline):
                    self._reviewed_at = now
                    matcher.review(now)
                return
            matcher.handle(note)
            wait = 0

    def _fail(self, error: BaseException) -> Exception:
        """Ends all messages on every rank, and gives the first cause."""
        if self._failure is None:
            if not isinstance(error, Exception):
                error = AbortedError(f"rank {self.rank} was interrupted", [self.rank])
            self._failure = explain(error, self.global_ranks) if isinstance(error, Error) else error
            self._notes.comm.abort()
            for carrier in self._carriers:
                carrier.abort()
            self._step()
        return self._failure

    def abort(self) -> None:
        self._is_aborted = True
        self._fail(AbortedError(f"rank {self.rank} has aborted the job", [self.rank]))

    def abandon(self) -> None:
        """Has `close` give up the sends that have no receive yet, and may never get one.

        An abort would do that too, but would lose the sends that have ended and are on their way.
        """
        self._is_abandoned = True

    def close(self) -> None:
        """Gives up the receives, completes the sends, and waits until those have arrived."""
        was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return
        try:
            self._turn.acquire()
            self._take_turn(self._give_up)
            for send in list(self._matcher.pending):
                send.start_clock()
                self._drive(send, math.inf)
            for carrier in self._carriers:
                carrier.close()
        finally:
            self._bell.put(False)
        self._thread.join()
        with self._turn:
            self._notes.comm.close()

    def _give_up(self) -> None:
        self._exchange(None, 0)
        self._matcher.stop_receiving(AbortedError(f"recv: {DESTROYED}"))
        if self._is_abandoned:
            self._matcher.stop_sending(AbortedError("send: the process is exiting"))
