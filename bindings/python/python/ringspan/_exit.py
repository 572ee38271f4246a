"""Flushes the sends of a process that `multiprocessing` has forked.

The library flushes as a process exits. Such a process ends with `os._exit`, which skips that.
"""

import multiprocessing
import multiprocessing.util
import threading

from ._native import flush_for_exit

# Lower than any finalizer of the standard library's, so that it runs last.
_PRIORITY = -1000


def _other_threads() -> list[threading.Thread]:
    """Those that the process waits for before it ends."""
    own = (threading.current_thread(), threading.main_thread())
    return [thread for thread in threading.enumerate() if not thread.daemon and thread not in own]


def _flush_last() -> None:
    # Flushing tells the peers that no call follows, and another thread may yet make one.
    while threads := _other_threads():
        threads[0].join()
    flush_for_exit()


def _flush() -> None:
    if multiprocessing.parent_process() is None or multiprocessing.get_start_method() == "spawn":
        return
    if _other_threads():
        # Some, such as an executor's, end only after this has returned.
        threading.Thread(target=_flush_last, name="ringspan-flush", daemon=False).start()
    else:
        flush_for_exit()


def _arm(_: object = None) -> None:
    multiprocessing.util.Finalize(None, _flush, exitpriority=_PRIORITY)


def install() -> None:
    """Covers this process, and those that `multiprocessing` forks from it."""
    _arm()
    multiprocessing.util.register_after_fork(_arm, _arm)
