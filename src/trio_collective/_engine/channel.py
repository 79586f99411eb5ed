"""One route between this rank and one peer: its memory channel, and the credit both ways.

All counts are totals of `Message.cost` since the mesh formed, so a newer `Credit` makes an
older one needless. A message may start while at most a window is unconsumed, whatever its own
size; so a window of any size lets any payload through.
"""

import math
import sys
from collections import deque

import trio

from .._wire.control import Credit, WantCredit
from .._wire.limits import OVERHEAD, WireError
from .waiting import Route, Wait
from .writer import Message, Outgoing, Writer

#: Signature, sequence number, payload.
Frame = tuple[bytes, int, bytes]


class Inbox:
    """Frames that have arrived from one rank on one route, and no call has taken."""

    def __init__(self, rank: int, route: Route, window: int) -> None:
        self.rank, self.route, self.window = rank, route, window
        # Unbounded here, because the window bounds it in bytes and not in frames.
        self._frames_in, self._frames_out = trio.open_memory_channel[Frame](math.inf)
        #: The number of frames in the channel.
        self.ready = 0
        self.admitted = self.consumed = 0
        self.messages_received = self.bytes_received = 0
        self.waited = 0.0
        #: How much must have been consumed before the sender is told.
        self.report_at = 0

    def deliver(self, signature: bytes, sequence: int, payload: bytes) -> None:
        self._frames_in.send_nowait((signature, sequence, payload))
        self.ready += 1
        self.messages_received += 1
        self.bytes_received += len(payload)
        for wait in self.route.waits:
            wait.wake()

    def take(self) -> Frame:
        frame = self._frames_out.receive_nowait()
        self.ready -= 1
        self.consumed += len(frame[0]) + len(frame[2]) + OVERHEAD
        if self.consumed >= self.report_at:
            self.report()
        return frame

    def report(self) -> None:
        """Let the sender know what has been consumed; here, the sender is this rank."""
        for wait in self.route.waits:
            wait.wake()

    def discard(self) -> None:
        self._frames_out.close()
        self.ready = 0


class Channel(Inbox):
    def __init__(
        self, rank: int, route: Route, writer: Writer, window: int, peer_window: int
    ) -> None:
        super().__init__(rank, route, window)
        self.writer, self._peer_window = writer, peer_window
        self.link = writer.link
        self.sent = self.credited = 0
        #: Messages that wait for credit, in order.
        self.blocked: deque[Outgoing] = deque()
        self._reported = 0
        self.report_at = window // 4
        self.messages_sent = self.bytes_sent = 0

    def send(self, message: Message, wait: Wait) -> Outgoing | None:
        """Start to send. Returns None if the kernel already has it all."""
        self.messages_sent += 1
        self.bytes_sent += len(message.payload)
        if self.sent - self.credited <= self._peer_window:
            self.sent += message.cost
            return self.writer.send(message, wait)
        outgoing = Outgoing(message, wait)
        self.blocked.append(outgoing)
        if len(self.blocked) == 1:
            self._ask()
        return outgoing

    def withdraw(self, outgoing: Outgoing) -> None:
        if outgoing in self.blocked:
            self.blocked.remove(outgoing)
        else:
            self.writer.withdraw(outgoing)
            if outgoing.started:
                return
            self.sent -= outgoing.message.cost
            self._release()
        self.messages_sent -= 1
        self.bytes_sent -= len(outgoing.message.payload)

    def on_credit(self, consumed: int) -> None:
        if not self.credited <= consumed <= self.sent:
            raise WireError("credit for bytes that were never sent")
        self.credited = consumed
        if self.blocked:
            self.blocked[0].wait.moved()
            self._release()
            if self.blocked:
                self._ask()

    def on_want_credit(self) -> None:
        # Credit held back for a batch could starve a sender that is within its window.
        self.report_at = 0
        self.report()

    def report(self) -> None:
        if self.consumed > self._reported:
            self._reported = self.consumed
            self.report_at = self.consumed + self.window // 4
            self.writer.send_control(Credit(self.route.key, self.consumed), self.route.key)

    def _ask(self) -> None:
        self.writer.send_control(WantCredit(self.route.key), self.route.key)

    def _release(self) -> None:
        while self.blocked and self.sent - self.credited <= self._peer_window:
            outgoing = self.blocked.popleft()
            self.sent += outgoing.message.cost
            self.writer.enqueue(outgoing)


class UncreditedChannel(Channel):
    """On a wire with no control frames, where the receive task pauses at a full window."""

    def __init__(self, rank: int, route: Route, writer: Writer, window: int) -> None:
        super().__init__(rank, route, writer, window, sys.maxsize)
        self._room = trio.lowlevel.ParkingLot()
        self.report_at = 0

    def report(self) -> None:
        self._room.unpark()

    async def wait_for_room(self) -> None:
        # A frame that is still arriving cannot be consumed, so it must not pause the reader.
        while self.ready and self.admitted - self.consumed > self.window:
            await self._room.park()
