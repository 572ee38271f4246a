"""Turns a communicator's blocking calls into asynchronous ones."""

import atexit
import os
import queue
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence

import torch

from .._errors import Error
from .._native import Communicator
from ._work import Work

Job = Callable[[Communicator], None]


class Lane:
    """A communicator, and a thread that runs the jobs given to it in their order.

    `connect` is called before the first job, and must raise soon after its event is set.
    `global_ranks` has the number that users know each of the communicator's ranks by.
    """

    def __init__(
        self, connect: Callable[[threading.Event], Communicator], global_ranks: Sequence[int]
    ) -> None:
        self._connect = connect
        self._global_ranks = global_ranks
        self._comm: Communicator | None = None
        self._aborted = threading.Event()
        self._is_closed = False
        # Why the communicator could not be made. Trying again would meet no peer.
        self._failure: Exception | None = None
        self._pid = os.getpid()
        # A job may be several calls, and no other job's may come between them.
        self._turn = threading.Lock()
        # The threads that have the turn or wait for it.
        self._callers: set[int] = set()
        self._queue: queue.SimpleQueue[tuple[Job, Work] | None] = queue.SimpleQueue()
        # A work stays here until its callbacks have returned.
        self._pending: deque[Work] = deque()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._thread = threading.Thread(target=self._serve, name="ringspan", daemon=True)
        self._thread.start()
        atexit.register(self.abandon)

    def submit(self, job: Job, work: Work, in_background: bool) -> Work:
        """Queues a job, or runs it at once if the caller would only wait for it."""
        if self._is_closed:
            raise Error("this process group has been destroyed")
        if self._pid != os.getpid():
            raise Error("a forked child cannot use its parent's process group")
        if self.is_reentered():
            # Unlike an `Error`, this aborts the interrupted job if the handler lets it through.
            raise RuntimeError(
                "a signal handler cannot use the group whose call it has interrupted"
            )
        # A callback on the lane's thread may wait for its job, which so cannot join the queue.
        if (in_background or self._pending) and threading.get_ident() != self._thread.ident:
            self._enqueue(job, work)
        else:
            work.finish(self._run(job))
        return work

    def after_current_stream(self, job: Job, device: torch.device) -> Job:
        """A job that follows the work queued on a GPU so far, and runs beside what comes later."""
        origin = torch.cuda.current_stream(device)
        ready = origin.record_event()

        def run(comm: Communicator) -> None:
            # One for all jobs, since PyTorch caches freed memory for each stream apart. With the
            # higher priority, a job's copies do not wait behind the model's kernels.
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device, priority=-1)
            stream = self._streams[device]
            with torch.cuda.device(device), torch.cuda.stream(stream):
                stream.wait_event(ready)
                try:
                    job(comm)
                except BaseException:
                    # A stuck GPU may still have work for the tensors, whose memory the caller's
                    # stream would otherwise use again.
                    origin.wait_stream(stream)
                    raise
                stream.synchronize()

        return run

    def is_reentered(self) -> bool:
        """Whether a job is under way further up this thread's stack, as in a signal handler."""
        return threading.get_ident() in self._callers

    def _enqueue(self, job: Job, work: Work) -> None:
        self._pending.append(work)
        self._queue.put((job, work))

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            item[1].finish(self._run(item[0]))
            # An idle thread must keep no tensor alive.
            del item
            self._pending.popleft()

    def _run(self, job: Job) -> Exception | None:
        caller = threading.get_ident()
        try:
            self._callers.add(caller)
            with self._turn:
                try:
                    job(self._comm or self._open())
                except Error as error:
                    return self._renumber(error)
                except BaseException as error:
                    # The peers may be in a call that this rank has now skipped.
                    self.abort()
                    if not isinstance(error, Exception):
                        raise
                    return error
        finally:
            self._callers.discard(caller)
        return None

    def _open(self) -> Communicator:
        if self._failure is not None:
            raise self._failure
        try:
            self._comm = self._connect(self._aborted)
        except Exception as error:
            self._failure = error
            raise
        if self._aborted.is_set():
            self._comm.abort()
        return self._comm

    def _renumber(self, error: Error) -> Error:
        """The same error, naming each rank by its number in the whole job."""
        ranks = self._global_ranks

        def rename(match: re.Match[str]) -> str:
            rank = int(match[0])
            return str(ranks[rank] if rank < len(ranks) else rank)

        message = re.sub(r"(?<=\brank )\d+", rename, str(error))
        renamed = type(error)(message, (ranks[rank] for rank in error.ranks))
        return renamed.with_traceback(error.__traceback__)

    def abort(self) -> None:
        """Fails the job that is under way and all later ones, on every rank."""
        self._aborted.set()
        if self._comm is not None:
            self._comm.abort()
            # Only a call tells the other ranks, and the program may make no more.
            self._enqueue(Communicator.barrier, Work([]))

    def set_timeout(self, seconds: float) -> None:
        """Applies to the jobs that are submitted from now on."""
        self.submit(lambda comm: comm.set_timeout(seconds), Work([]), in_background=True)

    def close(self) -> None:
        """Lets the queued jobs finish, and waits until what they have sent has arrived."""
        if self._pid != os.getpid():
            return
        self._is_closed = True
        if self.is_reentered():
            # The interrupted job cannot end before this returns, so the thread closes after it.
            self.abort()
            if self._comm is not None:
                self._enqueue(Communicator.close, Work([]))
            self._queue.put(None)
            return
        self._queue.put(None)
        if threading.get_ident() != self._thread.ident:
            self._thread.join()
        if self._comm is not None and (error := self._run(Communicator.close)):
            raise error
        atexit.unregister(self.abandon)

    def abandon(self) -> None:
        """Closes without waiting for peers that may never make the calls that are queued."""
        if self._pid == os.getpid() and not all(w.is_completed() for w in list(self._pending)):
            self.abort()
        self.close()
