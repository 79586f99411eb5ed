"""One connection's bytes: any trio stream, or a socket that can also be used inline."""

import contextlib
import errno
import select
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from typing import Final

import trio

from .._errors import PeerClosed, PeerLost, TransportError
from .._wire.base import Decoder, Payload
from .._wire.limits import MAX_PIECE
from .fork import close_in_children
from .inline import InlineSocket
from .tcp import KernelSocket, is_kernel_socket, keep_alive, restore_patience

_CLOSED: Final = {errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ENOTCONN}
_UNREACHABLE: Final = {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN}


#: Enough for the call that took the last frame to return, and for the next one to poll.
_LINGERING_TURNS: Final = 2

Pause = Callable[[], Awaitable[None]]


class Link(ABC):
    #: Set if a caller may write without going through the writer task.
    inline: InlineSocket | None = None

    def __init__(self) -> None:
        self.bytes_read = 0
        #: Given a timeout of 0, says whether a read would succeed. Only the kernel can tell.
        self.readable: Callable[[int], object] = bool
        #: Set by a call whose poll has found that it would.
        self.found_readable = False

    @abstractmethod
    async def read_all(self, decoder: Decoder, pause: Pause | None) -> None:
        """Pass bytes to `decoder` until the stream ends, awaiting `pause` after each read."""

    @abstractmethod
    async def send_some(self, buffers: list[Payload]) -> int:
        """Send a prefix of `buffers`, whose items may be copied or dropped meanwhile."""

    @abstractmethod
    async def send_eof(self) -> None: ...

    @abstractmethod
    async def aclose(self) -> None:
        """Close at once, waiting for nothing."""


class _SocketLink(Link):
    inline: InlineSocket

    def __init__(self, sock: InlineSocket) -> None:
        super().__init__()
        self.inline = sock
        if isinstance(sock, KernelSocket):
            poll = select.poll()
            poll.register(sock, select.POLLIN)
            self.readable = poll.poll

    async def read_all(self, decoder: Decoder, pause: Pause | None) -> None:
        sock = self.inline
        lingering = 0
        while True:
            if lingering:
                # While calls poll back to back, a turn is cheaper than registering with epoll.
                await trio.lowlevel.cancel_shielded_checkpoint()
                if not self.found_readable:
                    lingering -= 1
                    continue
            else:
                await sock.wait_readable()
            lingering = _LINGERING_TURNS if self.found_readable else 0
            self.found_readable = False
            try:
                if decoder.due:
                    count = self._read_in_place(decoder)
                else:
                    data = sock.recv_nowait(decoder.read_size)
                    count = len(data)
                    decoder.feed(data)
                    if decoder.due and count:
                        # The rest of the piece is most likely there already.
                        with contextlib.suppress(BlockingIOError):
                            count += self._read_in_place(decoder)
            except BlockingIOError:
                continue
            if not count:
                return
            self.bytes_read += count
            if pause is not None:
                await pause()

    def _read_in_place(self, decoder: Decoder) -> int:
        with decoder.space() as space:
            count = self.inline.recv_into_nowait(space)
        decoder.advance(count)
        return count

    async def send_some(self, buffers: list[Payload]) -> int:
        while buffers:
            try:
                return self.inline.sendmsg_nowait(buffers)
            except BlockingIOError:
                await self.inline.wait_writable()
        return 0

    async def send_eof(self) -> None:
        self.inline.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self.inline.close()


class _StreamLink(Link):
    def __init__(self, stream: trio.abc.Stream) -> None:
        super().__init__()
        self._stream = stream
        self._under_tls: _ErrorTrap | None = None
        if isinstance(stream, trio.SSLStream):
            stream.transport_stream = self._under_tls = _ErrorTrap(stream.transport_stream)

    async def read_all(self, decoder: Decoder, pause: Pause | None) -> None:
        while data := await self._stream.receive_some(min(max(decoder.due, 2**16), MAX_PIECE)):
            decoder.feed(bytes(data))
            self.bytes_read += len(data)
            if pause is not None:
                await pause()

    async def send_some(self, buffers: list[Payload]) -> int:
        data = b"".join(buffers)
        await self._stream.send_all(data)
        if self._under_tls is not None and self._under_tls.error is not None:
            raise self._under_tls.error
        return len(data)

    async def send_eof(self) -> None:
        if isinstance(self._stream, trio.abc.HalfCloseableStream):
            await self._stream.send_eof()

    async def aclose(self) -> None:
        if (sock := _socket_under(self._stream)) is not None:
            restore_patience(sock)
        await close_now(self._stream)


class _ErrorTrap(trio.abc.Stream):
    """Keeps a failed write from an `SSLStream`, which would refuse to read the peer's notice."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.transport_stream = stream
        self.error: trio.BrokenResourceError | None = None

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self.transport_stream.send_all(data)
        except trio.BrokenResourceError as error:
            self.error = self.error or error

    async def wait_send_all_might_not_block(self) -> None:
        await self.transport_stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        return await self.transport_stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self.transport_stream.aclose()


def _socket_under(stream: trio.abc.Stream) -> trio.socket.SocketType | None:
    while isinstance(stream, trio.SSLStream | _ErrorTrap):
        stream = stream.transport_stream
    return stream.socket if isinstance(stream, trio.SocketStream) else None


async def close_now(stream: trio.abc.Stream) -> None:
    """Close without waiting or raising, so that the next stream gets closed too."""
    with trio.CancelScope(shield=True), contextlib.suppress(Exception):
        await trio.aclose_forcefully(stream)


def guard(stream: trio.abc.Stream, liveness: float) -> None:
    """If a socket lies under `stream`, keep it from forked children and watch its far host."""
    if (sock := _socket_under(stream)) is not None:
        keep_alive(sock, liveness)
        if is_kernel_socket(sock):
            close_in_children(sock)


def open_link(stream: trio.abc.Stream) -> Link:
    """Take over `stream`."""
    if isinstance(stream, trio.SocketStream):
        if isinstance(stream.socket, InlineSocket):
            return _SocketLink(stream.socket)
        if is_kernel_socket(stream.socket) and hasattr(socket.socket, "sendmsg"):
            return _SocketLink(KernelSocket(stream.socket))
    return _StreamLink(stream)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def diagnose(rank: int, error: Exception | None) -> PeerClosed | TransportError:
    """What it says of a rank that its link ended with `error`, or with none."""
    if error is None:
        return PeerClosed(rank)
    *_, root = _chain(error)
    if isinstance(root, trio.BrokenResourceError | ssl.SSLEOFError | ssl.SSLSyscallError):
        return PeerClosed(rank)
    if isinstance(root, OSError) and not isinstance(root, ssl.SSLError):
        if root.errno in _CLOSED:
            return PeerClosed(rank)
        if root.errno in _UNREACHABLE:
            return PeerLost(rank)
    cause = TransportError(f"{type(root).__name__}: {root}"[:1000], rank)
    cause.__cause__ = error
    return cause
