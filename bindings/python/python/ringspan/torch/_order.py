"""Gives the calls that a future's callback makes the same place in their group on every rank.

A callback runs on the thread that adds it if its call is over by then, and otherwise on the lane's.
Which of these happens differs between ranks. In the first case its calls follow all that the program
has made so far. So in the second they must too: their place is where the callback was added.

Places are numbers from one counter. PyTorch does not say when a callback is added, and the futures
that `then` returns are its own, so this wraps the two methods that add one.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch

next_place = itertools.count(1).__next__


class _Running(threading.local):
    # On a lane's thread, the place of the callback that is running, or else of the call that has ended.
    place = 0


running = _Running()


def _placed(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    adder, adders_place, own_place = threading.get_ident(), running.place, next_place()

    def run(future: Any) -> Any:
        outer = running.place
        # A callback that another has added on this thread shares that one's place.
        running.place = max(outer, adders_place if threading.get_ident() == adder else own_place)
        try:
            return callback(future)
        finally:
            running.place = outer

    return run


def _placing(add: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(add)
    def method(future: Any, callback: Callable[[Any], Any], /) -> Any:
        return add(future, _placed(callback))

    return method


@functools.cache
def install() -> None:
    for name in ["then", "add_done_callback"]:
        setattr(torch._C.Future, name, _placing(getattr(torch._C.Future, name)))
