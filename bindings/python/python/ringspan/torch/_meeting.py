"""Ranks find each other through PyTorch's store."""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

from .._errors import StartupError
from .._native import Communicator, Listener

# Room for the longest host name, a port and brackets.
_ADDRESS_BYTES = 272


class Meeting:
    """Makes the communicators of a process group. Each method returns when all ranks have come."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, gpu: int | None
    ) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._timeout, self._gpu = timeout, gpu
        self._token = ""
        self._host = _anchor(store)

    def join(self, is_world: bool) -> Communicator:
        """Makes the communicator for collectives."""
        # Only the default group may insist on the aggregation trees that the settings name.
        aggregation = None if is_world else "optional"
        if self._rank == 0:
            listener, self._token = Listener(self._host), secrets.token_hex(16)
            with self._inviting(listener.addr):
                return self._connect(listener.addr, listener, aggregation)
        addr, self._token = self._invitation()
        return self._connect(addr, None, aggregation)

    def copies(self, comm: Communicator, count: int) -> list[Communicator]:
        """Makes more of the same ranks, which take no room in an aggregation tree."""
        # A split would join its parent's trees. If there are any, the first copy starts afresh.
        # Without trees, this entry is "none" and the reason, as `Summary::aggregation` promises.
        has_trees = not comm.summary()["aggregation"].startswith("none")
        listener = Listener(self._host) if has_trees and self._rank == 0 else None
        message = bytearray((listener.addr if listener else "").encode().ljust(_ADDRESS_BYTES))
        comm.broadcast(message)
        addr = message.decode().strip()
        first = self._connect(addr, listener, "off") if addr else _split(comm)
        return [first, *(_split(first) for _ in range(count - 1))]

    # The store outlives a job that torchrun restarts, and may hold a dead rank 0's invitation. So each
    # rank draws a ticket, and takes only an invitation that was written after that. The count of
    # restarts would not do: each node has its own, which leaves out those that other nodes caused.

    @contextlib.contextmanager
    def _inviting(self, addr: str) -> Iterator[None]:
        """Keeps the invitation as new as the last ticket, while this thread waits for the ranks."""
        is_over = threading.Event()

        def renew() -> None:
            start, answered = time.monotonic(), 0
            while not is_over.wait(_pause(time.monotonic() - start)):
                if (tickets := self._store.add("tickets", 0)) != answered:
                    self._store.set("root", f"{tickets} {addr} {self._token}")
                    answered = tickets

        thread = threading.Thread(target=renew, name="ringspan", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _invitation(self) -> list[str]:
        """Rank 0's address and token."""
        ticket = self._store.add("tickets", 1)
        start = time.monotonic()
        # This polls, since a blocking `get` would be deaf to Ctrl-C and hold up the store's users.
        while (waited := time.monotonic() - start) <= self._timeout:
            if self._store.check(["root"]):
                tickets, *invitation = self._store.get("root").decode().split()
                if int(tickets) >= ticket:
                    return invitation
            time.sleep(_pause(waited))
        raise StartupError(f"start-up: timed out after {self._timeout:g} s; rank 0 never came", [0])

    def _connect(
        self, addr: str, listener: Listener | None, aggregation: str | None
    ) -> Communicator:
        # Anyone who can reach the store can read the token, so it is a name and no secret.
        return Communicator(
            self._rank,
            self._size,
            addr,
            job_name=self._token,
            timeout=self._timeout,
            aggregation=aggregation,
            gpu=self._gpu,
            listener=listener,
        )


def _split(comm: Communicator) -> Communicator:
    copy = comm.split(0)
    assert copy is not None
    return copy


def _pause(waited: float) -> float:
    """The seconds between two looks at the store."""
    return min(0.001 + waited / 10, 0.2)


def _anchor(store: dist.Store) -> str:
    """A host that all ranks can reach. The interface that leads to it leads to them too."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else socket.gethostname()
