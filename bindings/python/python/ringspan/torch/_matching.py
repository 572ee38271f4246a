"""Pairs sends with receives, by their ranks and tags, in the order of their calls.

A small message travels in a note. A larger one is offered in a note, and a carrier moves it once its
receiver has answered with a grant. So a message that has no receive holds up no other.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from .._errors import DeadlineError, DisagreementError, Error, RejectedError
from . import _cuda
from ._carrier import Carrier, direction
from ._lane import explain
from ._message import Message
from ._notes import PAYLOAD_BYTES, Kind, Note, Notes

T = TypeVar("T")

# A rank that holds this many of a peer's messages is sent only offers, which bounds its memory.
_MOST_UNMATCHED = 64


def _take(queues: dict[int, deque[T]], tag: int, fits: Callable[[T], bool]) -> T | None:
    """Removes the first item with this tag that fits."""
    for index, item in enumerate(queues.get(tag, ())):
        if fits(item):
            del queues[tag][index]
            if not queues[tag]:
                del queues[tag]
            return item
    return None


class Matcher:
    """Serves one thread at a time, which ends what `take_settled` gives after it has unlocked."""

    def __init__(
        self, notes: Notes, carriers: Sequence[Carrier], global_ranks: Sequence[int]
    ) -> None:
        self._notes, self._carriers, self._global_ranks = notes, carriers, global_ranks
        self._rank = notes.comm.rank
        self._streams = _cuda.Streams()
        # The messages that depend on a note.
        self.pending: set[Message] = set()
        # By their tags: the receives that have no message, and the messages that have no receive.
        self._receives: dict[int, deque[Message]] = {}
        self._early: dict[int, deque[Note]] = {}
        # By their serial numbers: the sends that wait for a grant.
        self._offers: dict[int, Message] = {}
        # The offers to grant, each with its receive, or to decline, with `None`.
        self._unanswered: deque[tuple[Note, Message | None]] = deque()
        self._serials = itertools.count()
        self._settled: list[Message] = []
        self._failure: Exception | None = None
        self._is_closing = False
        # Set by `stop_sending`, for a send that another thread has posted meanwhile.
        self._send_error: Exception | None = None

    def take_settled(self) -> list[Message]:
        """The messages whose outcome is known. Ending them runs the program's callbacks."""
        while self._notes.sent:
            self._end(self._notes.sent.popleft())
        settled, self._settled = self._settled, []
        return settled

    def is_listening(self) -> bool:
        return bool(self._receives or self._offers or self._unanswered or self._notes.blocked)

    def has_work(self) -> bool:
        """Whether something can be done without waiting for a note."""
        return bool(self._settled or self._notes.sent or self._unanswered)

    def post(self, message: Message) -> None:
        if message.call == "send":
            self._send(message)
        elif note := _take(self._early, message.tag, lambda it: message.peer in (None, it.peer)):
            self._notes.peers[note.peer].unmatched -= 1
            self._match(message, note)
        elif self._failure is not None:
            self._end(message, self._failure)
        else:
            self._receives.setdefault(message.tag, deque()).append(message)

    def _send(self, send: Message) -> None:
        assert send.peer is not None
        fields = send.peer, send.tag, (serial := next(self._serials)), send.nbytes
        if error := self._failure or self._send_error:
            self._end(send, error)
        elif send.peer == self._rank:
            self.handle(Note(Kind.WHOLE, *fields, send.read(self._streams)))
            self._end(send)
        elif departure := self._notes.departure(send.peer):
            # A note to it would be lost, or fail the communicator.
            self._end(send, self._explain(departure))
        elif (
            send.nbytes <= PAYLOAD_BYTES
            and send.mark is None
            and self._notes.peers[send.peer].their_unmatched < _MOST_UNMATCHED
        ):
            self._notes.send(Note(Kind.WHOLE, *fields, send.read(self._streams)), send)
        else:
            self._offers[serial] = send
            self._notes.send(Note(Kind.OFFER, *fields))

    def handle(self, note: Note) -> None:
        peer = note.peer
        if note.kind in (Kind.GRANT, Kind.DECLINE) and note.serial not in self._offers:
            # The send has been given up.
            return
        if note.kind == Kind.GRANT:
            self._hand_over(self._offers.pop(note.serial), direction(self._rank, peer))
        elif note.kind == Kind.DECLINE:
            reason = f"rank {peer} has too short a tensor, or has destroyed the group"
            error = RejectedError(f"send: {reason}", [peer])
            self._end(self._offers.pop(note.serial), self._explain(error))
        elif receive := _take(self._receives, note.tag, lambda it: it.peer in (None, peer)):
            self._match(receive, note)
        elif self._is_closing:
            self._decline(note)
        else:
            self._notes.peers[peer].unmatched += 1
            self._early.setdefault(note.tag, deque()).append(note)

    def _match(self, receive: Message, note: Note) -> None:
        receive.peer = note.peer
        if note.nbytes > receive.nbytes:
            reason = (
                f"ranks disagree on the message with tag {note.tag}: rank {note.peer} sent "
                f"{note.nbytes} bytes, rank {self._rank} has room for {receive.nbytes}"
            )
            error = DisagreementError(f"recv: {reason}", [note.peer, self._rank])
            self._end(receive, self._explain(error))
            return self._decline(note)
        receive.nbytes = note.nbytes
        if note.kind == Kind.WHOLE:
            self._settle(receive, partial(receive.deliver, note.payload, self._streams))
        elif self._failure is not None:
            self._end(receive, self._failure)
        else:
            self._unanswered.append((note, receive))

    def answer_offers(self) -> None:
        """Follows the reading of all notes that have come.

        An offer's sender may have exited since, and an answer would then fail the communicator. That
        it has left shows only after its last note.
        """
        while self._unanswered:
            note, receive = self._unanswered.popleft()
            if departure := self._notes.departure(note.peer):
                if receive is not None:
                    self._end(receive, self._explain(departure))
            elif receive is None:
                self._notes.send(Note(Kind.DECLINE, note.peer, serial=note.serial))
            else:
                # The bytes may come as soon as the grant has gone.
                self._hand_over(receive, direction(note.peer, self._rank))
                self._notes.send(Note(Kind.GRANT, note.peer, serial=note.serial))

    def _hand_over(self, message: Message, index: int) -> None:
        self._carriers[index].add(message)
        self.pending.discard(message)

    def _decline(self, note: Note) -> None:
        if note.kind == Kind.OFFER and self._failure is None:
            self._unanswered.append((note, None))

    def _end(self, message: Message, error: Exception | None = None) -> None:
        if isinstance(error, Error) and str(error).startswith("probe"):
            error = type(error)(message.call + str(error).removeprefix("probe"), error.ranks)
        self._settle(message, partial(message.finish, error))

    def _settle(self, message: Message, ending: Callable[[], None]) -> None:
        self.pending.discard(message)
        message.settle(ending)
        self._settled.append(message)

    def _explain(self, error: Error) -> Error:
        return explain(error, self._global_ranks)

    def _waiting(self) -> list[Message]:
        receives = itertools.chain.from_iterable(self._receives.values())
        return [*receives, *self._offers.values(), *self._notes.queued_sends()]

    def _withdraw(self, message: Message, error: Exception) -> None:
        _take(self._receives, message.tag, lambda it: it is message)
        self._end(message, error)

    def review(self, now: float) -> None:
        """Ends the messages whose peers have left, or whose time is up."""
        peers = {message.peer for message in self._waiting()} | self._notes.blocked
        for peer in peers - {self._rank}:
            if departure := self._notes.departure(peer):
                self._end_those_with(peer, departure)
        for message in self._waiting():
            if now >= message.deadline:
                ranks = [] if message.peer is None else [message.peer]
                who = f"rank {message.peer} has made no" if ranks else "no rank has made a"
                other = "recv" if message.call == "send" else "send"
                reason = f"{who} {other} with tag {message.tag} in {message.seconds:g} s"
                error = DeadlineError(f"{message.call}: {reason}", ranks)
                if message.call == "send":
                    # Its offer cannot be taken back.
                    raise error
                self._withdraw(message, self._explain(error))

    def _end_those_with(self, peer: int | None, error: Error) -> None:
        for message in self._waiting():
            if message.peer == peer:
                self._withdraw(message, self._explain(error))
        self._offers = {serial: it for serial, it in self._offers.items() if it.peer != peer}
        if peer is not None:
            self._notes.discard(peer)

    def stop_receiving(self, error: Exception) -> None:
        self._is_closing = True
        for message in self._waiting():
            if message.call == "recv":
                self._withdraw(message, error)
        early, self._early = self._early, {}
        for note in itertools.chain.from_iterable(early.values()):
            self._decline(note)
        self.answer_offers()

    def stop_sending(self, error: Exception) -> None:
        """Ends the sends that wait for a grant or for room. Their receivers will see this rank leave."""
        for send in [*self._offers.values(), *self._notes.queued_sends()]:
            self._end(send, error)
        self._offers.clear()
        self._notes.discard_sends()
        self._send_error = error

    def fail(self, error: Exception) -> None:
        """Ends every pending message. Those that have come whole can still be received."""
        self._failure = error
        for message in self.pending - set(self._notes.sent):
            self._end(message, error)
        self._receives.clear()
        self._unanswered.clear()
        self._offers.clear()
        for peer in list(self._notes.blocked):
            self._notes.discard(peer)
