"""Flushes the sends of a process that `multiprocessing` has forked.

The library flushes as a process exits. Such a process ends with `os._exit`, which skips that.
"""

import multiprocessing
import multiprocessing.util
import threading

from ._native import flush_for_exit

# Lower than any finalizer of the standard library's, so that it runs last.
_PRIORITY = -1000


def _flush() -> None:
    is_child = multiprocessing.parent_process() is not None
    # Flushing tells the peers that no call follows, and another thread may yet make one.
    is_last_thread = sum(not thread.daemon for thread in threading.enumerate()) == 1
    if is_child and is_last_thread and multiprocessing.get_start_method() != "spawn":
        flush_for_exit()


def _arm(_: object = None) -> None:
    multiprocessing.util.Finalize(None, _flush, exitpriority=_PRIORITY)


def install() -> None:
    """Covers this process, and those that `multiprocessing` forks from it."""
    _arm()
    multiprocessing.util.register_after_fork(_arm, _arm)
