"""The link over a socket, the kernel's or the fake network's."""

import contextlib
import socket
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Hashable, Sequence

import trio

from ..wire.base import Decoder, Payload
from .base import InlineLink, Kind
from .fork import close_in_children
from .kernel import NO_SIGNAL, LinuxTcp, readiness_check


class InlineSocket(ABC):
    """A connected stream socket with non-blocking calls.

    The kernel's sockets and the fake network's both provide this, so that simulations run the
    same code as production. The `_nowait` methods raise `BlockingIOError` when they can do
    nothing, and any other `OSError` as the system call would.
    """

    __slots__ = ()

    @abstractmethod
    def send_nowait(self, data: bytes, /) -> int:
        """Send a prefix of `data` and return its length."""

    @abstractmethod
    def sendmsg_nowait(self, buffers: Sequence[bytes | memoryview], /) -> int:
        """Send a prefix of the buffers, taken as one, keeping no reference to them."""

    @abstractmethod
    def recv_nowait(self, size: int, /) -> bytes:
        """Return up to `size` bytes; none at the end of the stream."""

    @abstractmethod
    def recv_into_nowait(self, buffer: memoryview, /) -> int:
        """Fill a prefix of `buffer` and return its length; 0 at the end of the stream."""

    @abstractmethod
    async def wait_readable(self) -> None:
        """Checkpoint, and wait until there is data, an end of stream or an error."""

    @abstractmethod
    async def wait_writable(self) -> None:
        """Checkpoint, and wait until there is room or an error."""

    @abstractmethod
    def shutdown(self, flag: int, /) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Close the socket. Tasks that wait on it get `trio.ClosedResourceError`."""


class KernelSocket(socket.socket, InlineSocket):
    """Takes over a socket's descriptor, since trio has no calls that do not await."""

    __slots__ = ()

    def __init__(self, sock: trio.socket.SocketType | socket.socket) -> None:
        super().__init__(sock.family, sock.type, sock.proto, sock.detach())
        self.setblocking(False)
        close_in_children(self)

    def send_nowait(self, data: bytes, /) -> int:
        return self.send(data, NO_SIGNAL)

    def sendmsg_nowait(self, buffers: Sequence[bytes | memoryview], /) -> int:
        return self.sendmsg(buffers, (), NO_SIGNAL)  # type: ignore[attr-defined, no-any-return, unused-ignore]

    # These are the C functions themselves. A Python frame around each would slow a small call.
    recv_nowait = socket.socket.recv
    recv_into_nowait = socket.socket.recv_into

    # For the same reason, the caller awaits trio's own coroutine.
    def wait_readable(self) -> Coroutine[None, None, None]:
        return trio.lowlevel.wait_readable(self.fileno())  # noqa: ASYNC105

    def wait_writable(self) -> Coroutine[None, None, None]:
        return trio.lowlevel.wait_writable(self.fileno())  # noqa: ASYNC105

    def close(self) -> None:
        if self.fileno() >= 0:
            trio.lowlevel.notify_closing(self)
        super().close()


class SocketLink(InlineLink):
    """Only a kernel's socket can be polled, or asked about the other host."""

    def __init__(self, sock: InlineSocket, kind: Kind) -> None:
        if isinstance(sock, KernelSocket):
            super().__init__(kind, readiness_check(sock), LinuxTcp.of(sock, half_closes=True))
        else:
            super().__init__(kind, None, None)
        self._sock = sock

    def send_nowait(self, frame: bytes, /) -> int:
        return self._sock.send_nowait(frame)

    def send_some_nowait(self, buffers: list[Payload], key: Hashable) -> int:
        return self._sock.sendmsg_nowait(buffers)

    def _read(self, decoder: Decoder) -> bool:
        try:
            if decoder.due:
                count = self._read_in_place(decoder)
            else:
                data = self._sock.recv_nowait(decoder.read_size)
                count = len(data)
                decoder.feed(data)
                if decoder.due and count:
                    # The rest of the piece is most likely there already.
                    with contextlib.suppress(BlockingIOError):
                        count += self._read_in_place(decoder)
        except BlockingIOError:
            return True
        self.bytes_read += count
        return count > 0

    def _read_in_place(self, decoder: Decoder) -> int:
        with decoder.space() as space:
            count = self._sock.recv_into_nowait(space)
        decoder.advance(count)
        return count

    async def _wait_readable(self) -> None:
        await self._sock.wait_readable()

    async def _wait_writable(self) -> None:
        await self._sock.wait_writable()

    async def send_eof(self) -> None:
        self._sock.shutdown(socket.SHUT_WR)

    def delivered(self) -> bool:
        # A Unix socket puts what is sent straight into the receiver's buffer.
        return self.kind != "tcp" or super().delivered()

    async def _close(self) -> None:
        self._sock.close()
