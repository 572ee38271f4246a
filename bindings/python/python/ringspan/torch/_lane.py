"""Turns a communicator's blocking calls into asynchronous ones."""

import contextlib
import os
import queue
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, NamedTuple

from .._errors import AbortedError, DeadlineError, Error
from .._native import Communicator
from . import _order
from ._work import Work

Job = Callable[[Communicator], None]

DESTROYED = "this process group has been destroyed"
ABORTED = "this process group has been aborted"
FORKED = "a forked child cannot use its parent's process group"
# Raised as a plain `RuntimeError`, which aborts the interrupted call if the handler lets it through.
REENTERED = "a signal handler cannot use the group whose call it has interrupted"
OUT_OF_ORDER = (
    "a future's callback has started a collective too late to have the same place on every rank; "
    "add callbacks in the order of their calls, or each before the group's next call"
)
# The number in "rank 2", or those in "ranks 2, 3". "ranks 0 to 3" is a range within the group.
_RANKS = re.compile(r"(?<=\brank )\d+|(?<=\branks )\d+(?:, \d+)+")


def explain(error: Error, global_ranks: Sequence[int]) -> Error:
    """The same error in PyTorch's terms, naming each rank by its number in the whole job."""

    def rename(match: re.Match[str]) -> str:
        rank = int(match[0])
        return str(global_ranks[rank] if rank < len(global_ranks) else rank)

    message = _RANKS.sub(lambda ranks: re.sub(r"\d+", rename, ranks[0]), str(error))
    if isinstance(error, DeadlineError):
        message += "; if it is only slow, pass a longer timeout to init_process_group or new_group"
    renamed = type(error)(message, (global_ranks[rank] for rank in error.ranks))
    return renamed.with_traceback(error.__traceback__)


class OwnThread(threading.Thread):
    """One of the backend's threads."""

    def __init__(self, target: Callable[[], None]) -> None:
        super().__init__(target=target, name="ringspan", daemon=True)


class LazyThread:
    """A thread that starts when it is first needed."""

    def __init__(self, target: Callable[[], None]) -> None:
        self._thread = OwnThread(target)
        # Popping from a list is atomic, so only one caller starts the thread.
        self._unstarted = [self._thread]

    def start(self) -> None:
        if self._unstarted:
            with contextlib.suppress(IndexError):
                self._unstarted.pop().start()

    def is_current(self) -> bool:
        return get_ident() == self._thread.ident

    def join(self) -> None:
        self._unstarted.clear()
        if self._thread.is_alive() and not self.is_current():
            self._thread.join()


class _Queued(NamedTuple):
    job: Job
    work: Work
    seconds: float
    place: int


class Lane:
    """A communicator, and a thread that runs the jobs given to it in their order.

    `global_ranks` has the number that users know each of the communicator's ranks by. A job's
    `seconds` are how long each of its calls may go without progress.
    """

    def __init__(self, comm: Communicator, global_ranks: Sequence[int], seconds: float) -> None:
        self._comm, self._global_ranks, self._seconds = comm, global_ranks, seconds
        self.jobs_begun = 0
        self._is_closed = self._is_aborted = False
        # Keeps a job from joining the queue after the `None` that ends it.
        self._admitting = threading.RLock()
        self._pid = os.getpid()
        # Held during a job, which may be several calls, and no other job's may come between them.
        self._turn = threading.Lock()
        # The threads that have the turn or wait for it.
        self._callers: set[int] = set()
        self._queue: queue.SimpleQueue[_Queued | None] = queue.SimpleQueue()
        # A work stays here until its callbacks have returned.
        self._pending: deque[Work] = deque()
        self._thread = LazyThread(self._serve)
        # The rest is the thread's own. See `_order` for places.
        self._last_place = 0
        # What it has taken from the queue and not yet run.
        self._taken: deque[_Queued | None] = deque()
        # The jobs that it has run, with their errors, whose works it has yet to finish.
        self._unfinished: deque[tuple[_Queued, Exception | None]] = deque()

    def submit(self, job: Job, work: Work, in_background: bool, seconds: float) -> Work:
        """Queues a job, or runs it at once if the caller would only wait for it."""
        if self._is_closed:
            raise self.closed_error()
        if self._pid != os.getpid():
            raise Error(FORKED)
        if self._callers and self.is_reentered():
            raise RuntimeError(REENTERED)
        self.jobs_begun += 1
        if self._thread.is_current():
            # The callback may wait for this job, and the queue does not move until it returns.
            work.finish(self._run_for_callback(job, seconds))
        elif in_background or self._pending:
            if not self._enqueue(job, work, seconds):
                work.finish(self.closed_error())
        else:
            work.finish(self._run(job, seconds, is_new=True))
        return work

    def closed_error(self) -> Error:
        return AbortedError(ABORTED) if self._is_aborted else Error(DESTROYED)

    def all_reduce_if_idle(self, array: Any, op: Any, seconds: float) -> bool:
        """As `submit` and then `wait`, but sooner. Says whether it has made the call."""
        if self._pending or self._callers or seconds != self._seconds:
            return False
        caller = get_ident()
        try:
            self._callers.add(caller)
            if self._is_closed:
                return False
            self.jobs_begun += 1
            with self._turn:
                self._comm.all_reduce(array, None, op)
        except Error as error:
            raise explain(error, self._global_ranks) from None
        except BaseException:
            self.abort()
            raise
        finally:
            self._callers.discard(caller)
        return True

    def is_reentered(self) -> bool:
        """Whether a job is under way further up this thread's stack, as in a signal handler."""
        return get_ident() in self._callers

    def _enqueue(self, job: Job, work: Work, seconds: float) -> bool:
        """Says whether the lane was still open."""
        self._thread.start()
        with self._admitting:
            if self._is_closed:
                return False
            work.is_runner = self._thread.is_current
            self._pending.append(work)
            self._queue.put(_Queued(job, work, seconds, _order.next_place()))
        return True

    def _serve(self) -> None:
        while self._run_next():
            while self._unfinished:
                self._finish(*self._unfinished.popleft())
                self._pending.popleft()

    def _run_next(self) -> bool:
        """Waits for a job and runs it. Says whether there was one."""
        # These are methods of their own, so that an idle thread keeps no tensor alive.
        queued = self._taken.popleft() if self._taken else self._queue.get()
        if queued is not None:
            self._last_place = max(self._last_place, queued.place)
            self._unfinished.append((queued, self._run(queued.job, queued.seconds)))
        return queued is not None

    def _finish(self, queued: _Queued, error: Exception | None) -> None:
        _order.running.place = queued.place
        queued.work.finish(error)

    def _run_for_callback(self, job: Job, seconds: float) -> Exception | None:
        """Runs a callback's job after those that were queued before the callback was added.

        Their own callbacks run when this one has returned.
        """
        place = _order.running.place
        while not self._queue.empty():
            self._taken.append(self._queue.get())
        while self._taken and self._taken[0] is not None and self._taken[0].place < place:
            self._run_next()
        if place < self._last_place:
            # On a rank where the callback ran as it was added, this job came before that last one.
            self.abort()
            return AbortedError(OUT_OF_ORDER)
        self._last_place = place
        return self._run(job, seconds, is_new=True)

    def _run(self, job: Job, seconds: float, is_new: bool = False) -> Exception | None:
        """A job that `is_new` has not been queued, and so may have raced with `abandon`."""
        caller = get_ident()
        try:
            self._callers.add(caller)
            if is_new and self._is_closed:
                return self.closed_error()
            with self._turn:
                try:
                    if seconds != self._seconds:
                        self._comm.set_timeout(seconds)
                        self._seconds = seconds
                    job(self._comm)
                except Error as error:
                    return explain(error, self._global_ranks)
                except BaseException as error:
                    # The peers may be in a call that this rank has now skipped.
                    self.abort()
                    if not isinstance(error, Exception):
                        raise
                    return error
        finally:
            self._callers.discard(caller)
        return None

    def abort(self) -> None:
        """Fails the job that is under way and all later ones, on every rank."""
        self._comm.abort()
        # Only a call tells the other ranks, and the program may make no more.
        self._enqueue(Communicator.barrier, Work([]), self._seconds)

    def stop(self, is_aborted: bool = False) -> None:
        """Takes no more jobs. `close` must follow."""
        with self._admitting:
            self._is_aborted |= is_aborted
            self._is_closed = True

    def abandon(self) -> None:
        """As `stop`, and fails the jobs that are not over, whose peers may never make them."""
        # A caller adds itself before it checks for this, so it is either refused or seen below.
        self.stop()
        if self._callers or not all(work.is_completed() for work in list(self._pending)):
            self._comm.abort()

    def close(self) -> None:
        """Lets the queued jobs finish, and waits until what they have sent has arrived."""
        self.stop()
        self._queue.put(None)
        self._thread.join()
        if error := self._run(Communicator.close, self._seconds):
            raise error
