"""One end of a fake TCP connection, with Linux's errors.

Invariants:

- Segments arrive in the order sent. A cut hop holds them, and an abort drops only the last
  ones, so a stream never has a gap.
- The bytes in flight and those unread at the peer never exceed the buffer size.
- A pending error is reported once, and to a reader only after the bytes that came before it.
"""

import enum
import errno
import os
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable
from typing import Protocol

import attrs
import trio

from ._medium import Hop, Timer

SocketAddress = tuple[str, int]

if sys.platform == "darwin":
    _KEEPIDLE = socket.TCP_KEEPALIVE
else:
    _KEEPIDLE = socket.TCP_KEEPIDLE


# On Windows, `os.strerror` has no text for the errors of sockets.
_ERROR_TEXTS = {
    errno.EADDRINUSE: "Address already in use",
    errno.EADDRNOTAVAIL: "Cannot assign requested address",
    errno.ECONNREFUSED: "Connection refused",
    errno.ECONNRESET: "Connection reset by peer",
    errno.ETIMEDOUT: "Connection timed out",
}


def os_error(code: int) -> OSError:
    return OSError(code, _ERROR_TEXTS.get(code) or os.strerror(code))


@attrs.frozen
class SocketOptions:
    """All are remembered, and a few have an effect."""

    values: dict[tuple[int, int], int | bytes] = attrs.Factory(dict)

    def copy(self) -> "SocketOptions":
        return SocketOptions(dict(self.values))

    def number(self, level: int, option: int, default: int = 0) -> int:
        value = self.values.get((level, option), default)
        return value if isinstance(value, int) else int.from_bytes(value[:4], sys.byteorder)

    @property
    def keepalive(self) -> int | None:
        """How many seconds a peer may be unreachable. The defaults are Linux's."""
        if not self.number(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
            return None
        idle = self.number(socket.IPPROTO_TCP, _KEEPIDLE, 7200)
        interval = self.number(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 75)
        return idle + interval * self.number(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 9)

    @property
    def resets_on_close(self) -> bool:
        return self.values.get((socket.SOL_SOCKET, socket.SO_LINGER)) == struct.pack("ii", 1, 0)


class Waiter:
    """The one task that may wait on one direction of a socket."""

    __slots__ = ("_task",)

    def __init__(self) -> None:
        self._task: trio.lowlevel.Task | None = None

    async def wait(self) -> None:
        if self._task is not None:
            raise trio.BusyResourceError("another task is already waiting on this socket")
        self._task = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(self._abort)

    def wake(self) -> None:
        if (task := self._task) is not None:
            self._task = None
            trio.lowlevel.reschedule(task)

    def _abort(self, _raise_cancel: object) -> trio.lowlevel.Abort:
        self._task = None
        return trio.lowlevel.Abort.SUCCEEDED


class _Flag(enum.Enum):
    SYN = enum.auto()
    SYN_ACK = enum.auto()
    ACK = enum.auto()
    FIN = enum.auto()
    RST = enum.auto()


_Segment = bytes | _Flag


class ListeningSocket(Protocol):
    """A listening socket, as a connection sees it."""

    def admit(self, endpoint: "ConnectionEnd") -> None: ...


class ConnectionEnd:
    __slots__ = (
        "_back",
        "_dead",
        "_fin_received",
        "_fin_sent",
        "_find_listener",
        "_in_flight",
        "_keepalive",
        "_keepalive_timer",
        "_medium",
        "_out",
        "_peer",
        "_reading_shut",
        "_room",
        "_room_owed",
        "_unreachable_since",
        "_unread",
        "error",
        "established",
        "local",
        "reader",
        "remote",
        "writer",
    )
    _peer: "ConnectionEnd"

    def __init__(self, local: SocketAddress, remote: SocketAddress, out: Hop, back: Hop) -> None:
        self.local = local
        self.remote = remote
        self.reader = Waiter()
        self.writer = Waiter()
        self.established = False
        #: The errno that the next call reports, or 0.
        self.error = 0
        self._medium = out.medium
        self._out = out
        self._back = back
        self._find_listener: Callable[[SocketAddress], ListeningSocket | None] | None = None
        self._in_flight: deque[tuple[float, _Segment]] = deque()
        self._unread = bytearray()
        self._room = self._medium.buffer_size
        # Room that the peer cannot hear of while the hop to it is cut.
        self._room_owed = 0
        self._fin_sent = self._fin_received = self._reading_shut = False
        # Closed, reset or timed out: nothing more is taken in.
        self._dead = False
        self._keepalive: float | None = None
        self._keepalive_timer: Timer | None = None
        self._unreachable_since: float | None = None

    def dial(self, find_listener: Callable[[SocketAddress], ListeningSocket | None]) -> None:
        """Start the handshake. `writer` is woken when it has succeeded or failed."""
        self._peer = ConnectionEnd(self.remote, self.local, self._back, self._out)
        self._peer._peer = self
        self._peer._find_listener = find_listener
        self._transmit(_Flag.SYN)

    @property
    def connected(self) -> bool:
        return self.established and not (self._dead or (self._fin_sent and self._fin_received))

    @property
    def readable(self) -> bool:
        return bool(self._unread) or self._fin_received or self._dead or self._reading_shut

    @property
    def writable(self) -> bool:
        return (self._room > 0 and self.established) or self._dead or self._fin_sent

    def take_error(self) -> int:
        code, self.error = self.error, 0
        return code

    def accept_for_sending(self, size: int) -> int:
        """Return how many of `size` bytes `send` takes now, or raise as a send would."""
        if self._dead or self._fin_sent:
            raise os_error(self.take_error() or errno.EPIPE)
        if not self.established or (size and not self._room):
            raise os_error(errno.EAGAIN)
        return self._medium.shorten(min(size, self._room))

    def send(self, data: bytes) -> None:
        if data:
            self._room -= len(data)
            self._transmit(data)

    def receive(self, size: int, *, peek: bool = False) -> bytes:
        unread = self._unread
        if not unread:
            if self.error and not self._fin_received:
                raise os_error(self.take_error())
            if size and not self.readable:
                raise os_error(errno.EAGAIN)
            return b""
        count = self._medium.shorten(min(size, len(unread)))
        data = bytes(unread if count == len(unread) else unread[:count])
        if not peek:
            del unread[:count]
            self._room_owed += count
            self._return_room()
        return data

    def shut_reading(self) -> None:
        self._reading_shut = True
        self.reader.wake()

    def shut_writing(self) -> None:
        if not self._fin_sent:
            self._fin_sent = True
            self._transmit(_Flag.FIN)
            self.writer.wake()

    def close(self) -> None:
        if self._unread:
            self.abort()
        elif not self._dead:
            if self.established:
                self.shut_writing()
            self._die()

    def abort(self, error: int = 0) -> None:
        """End the connection with a reset."""
        if self._dead:
            return
        if self._out.cut:
            self._in_flight.clear()  # Nobody is left to send these again.
        self.error = error
        self._die()
        self._transmit(_Flag.RST)

    def set_keepalive(self, seconds: float | None) -> None:
        """Give up on a peer that has been unreachable for so long."""
        self._keepalive = seconds
        self._update_keepalive()

    def hop_changed(self) -> None:
        if not self._out.cut:
            held, self._in_flight = self._in_flight, deque()
            for _, segment in held:
                self._transmit(segment)
            self._return_room()
        self._update_keepalive()
        self._leave_hop_if_done()

    def _return_room(self) -> None:
        if self._room_owed and not self._out.cut:
            self._peer._room += self._room_owed
            self._room_owed = 0
            self._peer.writer.wake()

    def _transmit(self, segment: _Segment) -> None:
        hop = self._out
        if not (hop.slow or hop.cut or self._in_flight):
            self._peer._arrive(segment)
            return
        due = trio.current_time() + self._medium.draw_latency()
        if self._in_flight:
            due = max(due, self._in_flight[-1][0])
        self._in_flight.append((due, segment))
        hop.senders[self] = None
        if not hop.cut:
            self._medium.timers.call_at(due, self._deliver_due)

    def _deliver_due(self) -> None:
        now = trio.current_time()
        while self._in_flight and self._in_flight[0][0] <= now and not self._out.cut:
            self._peer._arrive(self._in_flight.popleft()[1])
        self._leave_hop_if_done()

    def _arrive(self, segment: _Segment) -> None:
        if self._dead:
            if isinstance(segment, bytes):
                self._transmit(_Flag.RST)
        elif isinstance(segment, bytes):
            self._unread += segment
            self.reader.wake()
        elif segment is _Flag.FIN:
            self._fin_received = True
            self.reader.wake()
        elif segment is _Flag.RST:
            self._on_reset()
        else:
            self._shake_hands(segment)

    def _shake_hands(self, flag: _Flag) -> None:
        if self._find_listener is None:
            self._establish()
            self._transmit(_Flag.ACK)
        elif (listener := self._find_listener(self.local)) is None:
            self.abort()
        elif flag is _Flag.SYN:
            self._transmit(_Flag.SYN_ACK)
        else:
            self._establish()
            listener.admit(self)

    def _establish(self) -> None:
        self.established = True
        self._out.senders[self] = None
        self._update_keepalive()
        self.writer.wake()

    def _on_reset(self) -> None:
        if not self.established:
            self.error = errno.ECONNREFUSED
        elif self.connected:
            self.error = errno.EPIPE if self._fin_received else errno.ECONNRESET
        self._in_flight.clear()
        self._die()

    def _die(self) -> None:
        self._dead = True
        self._update_keepalive()
        self._leave_hop_if_done()
        self.reader.wake()
        self.writer.wake()

    def _leave_hop_if_done(self) -> None:
        if self._dead and not self._in_flight:
            self._out.senders.pop(self, None)

    def _update_keepalive(self) -> None:
        timers = self._medium.timers
        if self._keepalive_timer is not None:
            timers.cancel(self._keepalive_timer)
            self._keepalive_timer = None
        if not (self._out.cut or self._back.cut) or not self.connected:
            self._unreachable_since = None
            return
        if self._unreachable_since is None:
            self._unreachable_since = trio.current_time()
        if self._keepalive is not None:
            self._keepalive_timer = timers.call_at(
                self._unreachable_since + self._keepalive, lambda: self.abort(errno.ETIMEDOUT)
            )
