"""One lane or mailbox between this rank and one peer: its memory channel, and its flow control.

The peer's receive task puts each frame into the memory channel, and a call takes it out. The
receive task never waits for room, since that would hold up every other lane. Memory is bounded
at the sender instead, which counts what it has sent. The receiver reports what its calls have
consumed, in a `Credit`, and a message may start only while the difference is within the
receiver's window. The message's own size does not count, so any window lets any payload through.

All counts are totals of `Parcel.cost` since the mesh formed, so a newer `Credit` makes an older
one needless.
"""

import math
import sys
from collections import OrderedDict
from collections.abc import Hashable
from typing import Protocol

import trio

from ..links.base import Link
from ..wire.control import Control, Credit, WantCredit
from ..wire.limits import OVERHEAD, WireError
from .waits import Queue, Route
from .writer import Outgoing, Writer

#: Signature, sequence number, payload.
Frame = tuple[bytes, int, bytes]


class FarEnd(Protocol):
    """A peer, as its channels see it."""

    rank: int
    link: Link
    writer: Writer
    #: No more data will come from it.
    finished: bool
    #: It has also closed its connection, so nothing that is sent will reach it.
    departed: bool

    def tell(self, message: Control, *key: Hashable) -> None: ...


class Inbox:
    """Frames that have arrived from one rank on one route, and no call has taken."""

    def __init__(self, rank: int, route: Route, window: int) -> None:
        self.rank, self.route, self.window = rank, route, window
        # Unbounded here, because the window bounds it in bytes and not in frames.
        self._frames_in, self._frames_out = trio.open_memory_channel[Frame](math.inf)
        #: The number of frames in the channel.
        self.ready = 0
        #: The cost of the messages that have begun to arrive, and of those that calls have taken.
        self.admitted = self.consumed = 0
        self.messages_received = self.bytes_received = 0
        self.waited = 0.0
        #: How much must have been consumed before the sender is told.
        self.report_at = 0
        #: Tasks of this rank that wait for `report`.
        self.room = Queue()

    @property
    def over_window(self) -> bool:
        return self.admitted - self.consumed > self.window

    def deliver(self, signature: bytes, sequence: int, payload: bytes) -> None:
        self._frames_in.send_nowait((signature, sequence, payload))
        self.ready += 1
        self.messages_received += 1
        self.bytes_received += len(payload)
        route = self.route
        if route.call is not None:
            route.call.wake()
        elif route.receivers:
            route.wake_receivers(self.rank)

    def take(self) -> Frame:
        frame = self._frames_out.receive_nowait()
        self.ready -= 1
        self.consumed += len(frame[0]) + len(frame[2]) + OVERHEAD
        if self.consumed >= self.report_at:
            self.report()
        return frame

    def report(self) -> None:
        """Let the sender know what has been consumed; here, the sender is this rank."""
        self.room.wake_first()

    def discard(self) -> None:
        self._frames_out.close()
        self.ready = 0


class Channel(Inbox):
    """An inbox for a peer's frames, together with the sending side of the same route."""

    def __init__(self, peer: FarEnd, route: Route, window: int, peer_window: int) -> None:
        super().__init__(peer.rank, route, window)
        self.peer, self._writer, self._peer_window = peer, peer.writer, peer_window
        #: The cost of the messages sent, and how much of that the peer is known to have consumed.
        self.sent = self.credited = 0
        #: Parcels that wait for credit, in order.
        self.blocked: OrderedDict[Outgoing, None] = OrderedDict()
        self._reported = 0
        self.report_at = window // 4
        self.messages_sent = self.bytes_sent = 0

    def overrun(self) -> None:
        """The peer has begun a message although the window is full."""
        raise WireError(f"more unconsumed data than the window ({self.window} bytes)")

    def send_frame(self, frame: bytes, size: int, cost: int) -> int:
        """Send what can go at once of a small message, which counts as sent if any of it does."""
        if self.sent - self.credited > self._peer_window:
            return 0
        sent = self._writer.send_inline(frame)
        if sent:
            self.sent += cost
            self.messages_sent += 1
            self.bytes_sent += size
        return sent

    def send(self, outgoing: Outgoing, rest: bytes) -> None:
        """Send a parcel; or, if `send_frame` has sent a part of it, the `rest`."""
        if rest:
            return self._writer.complete(rest, outgoing)
        self.messages_sent += 1
        self.bytes_sent += len(outgoing.parcel.payload)
        if self.sent - self.credited <= self._peer_window:
            self.sent += outgoing.parcel.cost
            return self._writer.send(outgoing)
        self.blocked[outgoing] = None
        if len(self.blocked) == 1:
            self._ask()

    def never_takes(self, outgoing: Outgoing) -> bool:
        # A rank that has only finished still reads, but returns no more credit.
        return self.peer.departed or (self.peer.finished and outgoing in self.blocked)

    def withdraw(self, outgoing: Outgoing) -> None:
        """Stop sending a parcel. If none of it has gone, it no longer counts as sent."""
        if outgoing in self.blocked:
            del self.blocked[outgoing]
        else:
            self._writer.withdraw(outgoing)
            if outgoing.started:
                return
            self.sent -= outgoing.parcel.cost
            self._release()
        self.messages_sent -= 1
        self.bytes_sent -= len(outgoing.parcel.payload)

    def on_credit(self, consumed: int) -> None:
        if not self.credited <= consumed <= self.sent:
            raise WireError("credit for bytes that were never sent")
        self.credited = consumed
        if self.blocked:
            next(iter(self.blocked)).wait.moved()
            self._release()
            if self.blocked:
                self._ask()

    def on_want_credit(self) -> None:
        # Credit is normally reported in batches, which could starve a sender that now needs it.
        self.report_at = 0
        self.report()

    def report(self) -> None:
        if self.consumed > self._reported:
            self._reported = self.consumed
            self.report_at = self.consumed + self.window // 4
            self.peer.tell(Credit(self.route.key, self.consumed), self.route.key)

    def _ask(self) -> None:
        self.peer.tell(WantCredit(self.route.key), self.route.key)

    def _release(self) -> None:
        while self.blocked and self.sent - self.credited <= self._peer_window:
            outgoing, _ = self.blocked.popitem(last=False)
            self.sent += outgoing.parcel.cost
            self._writer.send(outgoing)


class UncreditedChannel(Channel):
    """On a wire with no control frames, where the receive task pauses at a full window."""

    def __init__(self, peer: FarEnd, route: Route, window: int) -> None:
        super().__init__(peer, route, window, sys.maxsize)
        self._reader = trio.lowlevel.ParkingLot()
        self.report_at = 0

    def overrun(self) -> None:
        pass

    def report(self) -> None:
        self._reader.unpark()

    async def wait_for_room(self) -> None:
        # A frame that is still arriving cannot be consumed, so it must not pause the reader.
        while self.ready and self.over_window:
            await self._reader.park()
