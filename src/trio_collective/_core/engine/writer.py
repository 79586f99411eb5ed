"""One connection's sending side.

Most frames are small and the link has room, so a caller writes its frame itself, with no task
involved. Whatever the link does not take at once is left to the writer task. That task cuts large
payloads into pieces, and between two pieces lets control frames and other lanes have their turn.
"""

import itertools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Final

import trio

from ..links.base import BROKEN, InlineLink, Link
from ..wire.base import Format, Payload
from ..wire.limits import MAX_PIECE, OVERHEAD
from .waits import Wait

#: Up to this size, a payload is joined to its head.
SMALL: Final = 2**16
PIECE: Final = MAX_PIECE

_serials: Final = itertools.count()


class Parcel:
    """A payload with its tag, for all the peers that get it."""

    __slots__ = ("cost", "payload", "route", "sequence", "serial", "signature")

    def __init__(self, route: bytes, signature: bytes, sequence: int, payload: Payload) -> None:
        self.route, self.signature, self.sequence = route, signature, sequence
        self.payload, self.serial = payload, next(_serials)
        self.cost = len(payload) + len(signature) + OVERHEAD


class Outgoing:
    """A parcel on its way to one peer."""

    __slots__ = ("cut", "done", "parcel", "started", "wait")

    def __init__(self, parcel: Parcel, wait: Wait) -> None:
        self.parcel, self.wait = parcel, wait
        #: How much of the payload is in frames that have begun, or are about to.
        self.cut = 0
        self.started = self.done = False

    @property
    def in_last_piece(self) -> bool:
        return self.started and self.cut == len(self.parcel.payload)


class Writer:
    """Sends what it can at once, and has a task for the rest.

    Invariants:
    - Once a frame's first byte is out, the rest of it goes before any other frame.
    - `inline` is set only while the task has nothing to do.
    - Control frames go first, and routes take turns, one piece each.
    - After `withdraw`, nothing here refers to the caller's buffer.
    """

    def __init__(self, wire: Format, on_progress: Callable[[], None]) -> None:
        self._wire, self._on_progress = wire, on_progress
        # A newer control frame replaces an unsent one of its key, which bounds their number.
        self._control: dict[Hashable, bytes] = {}
        self._queues: dict[bytes, deque[Outgoing]] = {}
        # The rest of the frame that is going out, and the parcel that it belongs to.
        self._unsent: list[Payload] = []
        self._current: Outgoing | None = None
        #: Identifies the frame's piece, if it is large and nothing of the frame has gone. Links
        #: through shared memory use this to write a piece once for all its readers.
        self._key: Hashable = None
        self._work = trio.lowlevel.ParkingLot()
        self.inline: InlineLink | None = None
        self._finishing = False
        self.ended = False
        self.error: Exception | None = None

    @property
    def flushed(self) -> bool:
        return self.ended or not (self._unsent or self._control or self._queues)

    def send_inline(self, frame: bytes) -> int:
        """Send what can go at once. The caller must pass any rest of a frame to `complete`."""
        if self.inline is None:
            return 0
        try:
            return self.inline.send_nowait(frame)
        except BlockingIOError:
            return 0
        except BROKEN as error:
            self._break(error)
            return 0

    def complete(self, rest: bytes, outgoing: Outgoing | None = None) -> None:
        """Have the task send the rest of a frame of which `send_inline` has sent a part."""
        if outgoing is not None:
            outgoing.started, outgoing.cut = True, len(outgoing.parcel.payload)
        self._unsent, self._current = [rest], outgoing
        self._start_task()

    def send(self, outgoing: Outgoing) -> None:
        """Start to send. If it is one piece and the link takes it all, it is `done` on return."""
        self._queues.setdefault(outgoing.parcel.route, deque()).append(outgoing)
        link = self.inline
        if link is not None and len(outgoing.parcel.payload) <= PIECE and self._next_frame():
            try:
                self._advance(link.send_some_nowait(self._unsent, self._key))
            except BlockingIOError:
                pass
            except BROKEN as error:
                self._break(error)
        if not outgoing.done:
            self._start_task()

    def send_control(self, frame: bytes, key: Hashable) -> None:
        if self._finishing or not frame:
            return
        sent = self.send_inline(frame)
        if not sent:
            self._control[key] = frame
            self._start_task()
        elif sent < len(frame):
            self.complete(frame[sent:])

    def withdraw(self, outgoing: Outgoing) -> None:
        """Send no more of a parcel than the rest of a frame that has begun."""
        route = outgoing.parcel.route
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

    def _break(self, error: Exception) -> None:
        # The kernel reports an error only once, so keep it for the receive task to judge.
        self.error = error
        self._start_task()

    def _start_task(self) -> None:
        self.inline = None
        self._work.unpark()

    async def run(self, link: Link) -> None:
        """Send what callers could not, until `finish` or an error."""
        try:
            while self.error is None:
                if self._unsent or self._next_frame():
                    if self._current is not None and link.inline is None:
                        # A socket says how much it took. A stream may have taken some at once.
                        self._current.started = True
                    while self._unsent:
                        self._advance(await link.send_some(self._unsent, self._key))
                    if not self.flushed:
                        await trio.lowlevel.checkpoint()
                elif self._finishing:
                    return await link.send_eof()
                else:
                    self.inline = link.inline
                    self._on_progress()
                    await self._work.park()
        except BROKEN as error:
            self.error = error
        finally:
            self.inline, self.ended = None, True
            self._unsent.clear()  # in place, since an error's traceback keeps this list
            self._on_progress()

    def _next_frame(self) -> bool:
        """Choose the frame that goes next, and return whether there is one."""
        self._key = None
        if self._control:
            self._unsent = [self._control.pop(next(iter(self._control)))]
            return True
        if self._finishing or not self._queues:
            return False
        route = next(iter(self._queues))
        queue = self._queues.pop(route)
        self._current = outgoing = queue[0]
        parcel, start = outgoing.parcel, outgoing.cut
        size = len(parcel.payload)
        piece = min(PIECE, size - start)
        if start:
            head = self._wire.continuation(route, piece)
        else:
            head = self._wire.head(route, parcel.signature, parcel.sequence, size, piece)
        self._unsent = [head, memoryview(parcel.payload)[start : start + piece]]
        if piece > SMALL:
            self._key = (parcel.serial, start)
        outgoing.cut = start + piece
        if outgoing.cut == size:
            queue.popleft()
        if queue:
            self._queues[route] = queue
        return True

    def _advance(self, sent: int) -> None:
        """Note that the link has taken so many more bytes of the current frame."""
        unsent, outgoing, self._key = self._unsent, self._current, None
        while unsent and sent >= len(unsent[0]):
            sent -= len(unsent.pop(0))
        if sent:
            unsent[0] = memoryview(unsent[0])[sent:]
        if outgoing is not None:
            outgoing.started = True
            if not unsent:
                self._current = None
                if outgoing.in_last_piece:
                    outgoing.done = True
                    outgoing.wait.moved()
