"""Small records between any two ranks of a group, which never block their sender.

The library takes eight sends of 4 KiB that a peer has not received. So a rank keeps at most six notes
on their way to a peer, and queues the rest. That leaves room for a `FULL`, and for a `ROOM` in answer
to the peer's. A rank sends nothing that was not asked for, since its peer may have left.
"""

import contextlib
import enum
import struct
import time
from collections import defaultdict, deque
from typing import NamedTuple

from .._errors import Error, LostError
from .._native import Communicator
from ._message import Message

# The kind, the sender's `received` and `unmatched`, the tag, the serial number and the length.
_HEADER = struct.Struct("<QQQqQQ")
# The library's limits, as in `proto/src/limits.rs`: a send of up to `EAGER_BYTES` does not wait for
# its receive, as long as at most `UNRECEIVED_SENDS` are on their way.
_EAGER_BYTES, _UNRECEIVED_SENDS = 4096, 8
# The other two are for a `FULL` and a `ROOM`.
_WINDOW = _UNRECEIVED_SENDS - 2
_LEAST_SECONDS = 1.0
# Asking whether a peer has left takes longer than a note, so an answer is kept for this long.
_PRESENCE_SECONDS = 0.01
PAYLOAD_BYTES = _EAGER_BYTES - _HEADER.size


class Kind(enum.IntEnum):
    WHOLE = 0  # A small message, with its bytes.
    OFFER = 1  # A message whose bytes wait for its receive.
    GRANT = 2  # The offer with this serial number has a receive.
    DECLINE = 3  # It will never have one.
    FULL = 4  # The sender has queued notes, and waits for `ROOM`.
    ROOM = 5


_ANSWERS = (Kind.GRANT, Kind.DECLINE)


class Note(NamedTuple):
    kind: int
    # The rank at the other end.
    peer: int
    tag: int = 0
    serial: int = 0
    nbytes: int = 0
    payload: bytes = b""


def find_departure(comm: Communicator, rank: int | None, seconds: float) -> LostError | None:
    """How a rank has left, if all that it sent has been received. Sets the timeout to `seconds`."""
    # A probe reports a departure only if it lasts for the whole timeout, so both are made tiny.
    comm.set_timeout(1e-6)
    try:
        comm.probe(rank, 1e-6)
    except LostError as error:
        return error
    finally:
        comm.set_timeout(seconds)
    return None


class _Peer:
    def __init__(self) -> None:
        # Each with the send that ends when it has gone.
        self.queued: deque[tuple[Note, Message | None]] = deque()
        self.has_asked = False
        # When it was last found not to have left.
        self.present_at = 0.0
        self.sent = 0
        # The peer's own `received` and `unmatched`, as of its last note.
        self.their_received = self.their_unmatched = 0
        self.received = 0
        # How many of the peer's messages wait here for a receive.
        self.unmatched = 0


class Notes:
    """Serves one thread at a time."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.peers: defaultdict[int, _Peer] = defaultdict(_Peer)
        # The peers for which notes are queued.
        self.blocked: set[int] = set()
        # The sends whose notes have gone, for the caller to take.
        self.sent: deque[Message] = deque()
        self._seconds = 0.0

    def set_timeout(self, seconds: float) -> None:
        """Bounds the making of a connection, which is all that a note can wait for."""
        if (seconds := max(seconds, _LEAST_SECONDS)) != self._seconds:
            self.comm.set_timeout(seconds)
            self._seconds = seconds

    def send(self, note: Note, send: Message | None = None) -> None:
        self.peers[note.peer].queued.append((note, send))
        self._flush(note.peer)

    def receive(self, wait: float) -> Note | None:
        """The next note from any rank. Only the first look for one waits."""
        while found := self.comm.probe(None, wait):
            (rank, length), wait = found, 0
            peer, data = self.peers[rank], bytearray(length)
            self.comm.recv(data, rank)
            peer.received += 1
            kind, peer.their_received, peer.their_unmatched, *rest = _HEADER.unpack_from(data)
            if kind == Kind.FULL:
                self._write(Note(Kind.ROOM, rank))
            elif kind == Kind.ROOM:
                peer.has_asked = False
                self._flush(rank)
            else:
                tag, serial, nbytes = rest
                return Note(kind, rank, tag, serial, nbytes, bytes(data[_HEADER.size :]))
        return None

    def departure(self, rank: int | None) -> LostError | None:
        """How a rank has left, or with `None` one of them if all others have."""
        now, peer = time.monotonic(), None if rank is None else self.peers[rank]
        if peer and now < peer.present_at + _PRESENCE_SECONDS:
            return None
        if departure := find_departure(self.comm, rank, self._seconds):
            return departure
        if peer:
            peer.present_at = now
        return None

    def queued_sends(self) -> list[Message]:
        return [send for rank in self.blocked for _, send in self.peers[rank].queued if send]

    def discard(self, rank: int) -> None:
        """Forgets the notes that are queued for a rank."""
        self.peers[rank].queued.clear()
        self.blocked.discard(rank)

    def discard_sends(self) -> None:
        """Forgets the queued messages and offers. Answers stay, since a peer waits for those."""
        for rank in list(self.blocked):
            peer = self.peers[rank]
            peer.queued = deque(it for it in peer.queued if it[0].kind in _ANSWERS)
            if not peer.queued:
                self.blocked.discard(rank)

    def tell_of_abort(self) -> None:
        """The other ranks hear of an abort only with this rank's next call, so this makes one."""
        with contextlib.suppress(Error):
            self.comm.check()

    def _flush(self, rank: int) -> None:
        peer = self.peers[rank]
        self.blocked.add(rank)
        while peer.queued and not peer.has_asked:
            if peer.sent - peer.their_received >= _WINDOW:
                peer.has_asked = True
                self._write(Note(Kind.FULL, rank))
            else:
                self._write(peer.queued[0][0])
                if send := peer.queued.popleft()[1]:
                    self.sent.append(send)
        if not peer.queued:
            self.blocked.discard(rank)

    def _write(self, note: Note) -> None:
        peer = self.peers[note.peer]
        header = _HEADER.pack(
            note.kind, peer.received, peer.unmatched, note.tag, note.serial, note.nbytes
        )
        self.comm.send(header + note.payload, note.peer)
        peer.sent += 1
