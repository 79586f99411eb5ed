"""One connection's sending side.

Invariants:
- A frame is never torn: once its first byte is out, its last goes before any other.
- A caller writes inline only while the task has nothing to do.
- Control frames go first, and routes take turns by the piece.
- After `withdraw`, nothing here refers to the caller's buffer.
"""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Final

import trio

from .._wire.base import Format, Payload
from .._wire.control import Control
from .._wire.limits import MAX_PIECE, OVERHEAD
from .._wire.native import control_frame
from .link import Link
from .waiting import Wait

#: Up to this size, joining a payload to its header costs less than waking the task.
SMALL: Final = 2**16
PIECE: Final = MAX_PIECE


class Message:
    """A payload with its tag, encoded once for all the peers that get it."""

    __slots__ = ("cost", "frame", "payload", "route", "sequence", "signature")

    def __init__(
        self, wire: Format, route: bytes, signature: bytes, sequence: int, payload: Payload
    ) -> None:
        self.route, self.signature, self.sequence = route, signature, sequence
        self.payload = payload
        size = len(payload)
        self.cost = size + len(signature) + OVERHEAD
        self.frame = b""
        if size <= SMALL:
            self.frame = wire.head(route, signature, sequence, size, size) + payload


class Outgoing:
    """A message to one peer that could not be sent at once."""

    __slots__ = ("cut", "done", "message", "started", "wait")

    def __init__(self, message: Message, wait: Wait) -> None:
        self.message, self.wait = message, wait
        #: How much of the payload is in frames that have begun, or are about to.
        self.cut = 0
        self.started = self.done = False

    @property
    def in_last_piece(self) -> bool:
        return self.started and self.cut == len(self.message.payload)


class Writer:
    def __init__(self, link: Link, wire: Format, on_progress: Callable[[], None]) -> None:
        self.link, self._wire, self._on_progress = link, wire, on_progress
        # A newer control frame replaces an unsent one of its key, which bounds their number.
        self._control: dict[Hashable, bytes] = {}
        self._queues: dict[bytes, deque[Outgoing]] = {}
        # The rest of the frame that is going out, and the message that it belongs to.
        self._unsent: list[Payload] = []
        self._current: Outgoing | None = None
        self._work = trio.lowlevel.ParkingLot()
        self._inline = link.inline
        self._finishing = False
        self.ended = False
        self.error: Exception | None = None

    @property
    def flushed(self) -> bool:
        return self.ended or not (self._unsent or self._control or self._queues)

    def send(self, message: Message, wait: Wait) -> Outgoing | None:
        """Start to send. Returns None if the kernel already has it all."""
        frame = message.frame
        sent = self._send_inline(frame) if frame else 0
        if sent and sent == len(frame):
            return None
        outgoing = Outgoing(message, wait)
        if sent:
            outgoing.started, outgoing.cut = True, len(message.payload)
            self._unsent, self._current = [frame[sent:]], outgoing
            self._start_task()
        else:
            self.enqueue(outgoing)
        return outgoing

    def enqueue(self, outgoing: Outgoing) -> None:
        self._queues.setdefault(outgoing.message.route, deque()).append(outgoing)
        self._start_task()

    def send_control(self, message: Control, *key: Hashable) -> None:
        if self._finishing or not self._wire.has_control:
            return
        frame = control_frame(message)
        sent = self._send_inline(frame)
        if sent == len(frame):
            return
        if sent:
            self._unsent = [frame[sent:]]
        else:
            self._control[type(message).__name__, key] = frame
        self._start_task()

    def withdraw(self, outgoing: Outgoing) -> None:
        """Send no more of a message than the rest of a frame that has begun."""
        route = outgoing.message.route
        if outgoing in self._queues.get(route, ()):
            self._queues[route].remove(outgoing)
            if not self._queues[route]:
                del self._queues[route]
        if outgoing is self._current:
            self._unsent[:] = [bytes(buffer) for buffer in self._unsent if outgoing.started]
            self._current = None

    def finish(self) -> None:
        """Send the control frames that are due, and then the end of the stream."""
        self._finishing = True
        self._start_task()

    def _send_inline(self, frame: bytes) -> int:
        if self._inline is None:
            return 0
        try:
            return self._inline.send_nowait(frame)
        except BlockingIOError:
            return 0
        except OSError as error:
            # The kernel reports an error only once.
            self.error = error
            return 0

    def _start_task(self) -> None:
        self._inline = None
        self._work.unpark()

    async def run(self) -> None:
        """Send what callers could not, until `finish` or an error."""
        try:
            while self.error is None:
                if self._unsent or self._next_frame():
                    await self._send_frame()
                    if not self.flushed:
                        await trio.lowlevel.checkpoint()
                elif self._finishing:
                    await self.link.send_eof()
                    return
                else:
                    self._inline = self.link.inline
                    self._on_progress()
                    await self._work.park()
        except Exception as error:
            self.error = error
        finally:
            self._inline, self.ended = None, True
            self._unsent.clear()  # in place, since an error's traceback keeps this list
            self._on_progress()

    def _next_frame(self) -> bool:
        if self._control:
            self._unsent = [self._control.pop(next(iter(self._control)))]
            return True
        if self._finishing or not self._queues:
            return False
        route = next(iter(self._queues))
        queue = self._queues.pop(route)
        self._current = outgoing = queue[0]
        message, start = outgoing.message, outgoing.cut
        size = len(message.payload)
        piece = min(PIECE, size - start)
        if start:
            head = self._wire.continuation(route, piece)
        else:
            head = self._wire.head(route, message.signature, message.sequence, size, piece)
        self._unsent = [head, memoryview(message.payload)[start : start + piece]]
        # A socket says how much it took. Any other stream may have taken some at once.
        outgoing.started |= self.link.inline is None
        outgoing.cut = start + piece
        if outgoing.cut == size:
            queue.popleft()
        if queue:
            self._queues[route] = queue
        return True

    async def _send_frame(self) -> None:
        unsent = self._unsent
        while unsent:
            sent = await self.link.send_some(unsent)
            if self._current is not None:
                self._current.started = True
            while unsent and sent >= len(unsent[0]):
                sent -= len(unsent.pop(0))
            if sent:
                unsent[0] = memoryview(unsent[0])[sent:]
        outgoing, self._current = self._current, None
        if outgoing is not None and outgoing.in_last_piece:
            outgoing.done = True
            outgoing.wait.moved()
