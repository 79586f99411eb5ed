"""One connection's bytes: any trio stream, or a socket that can also be used inline."""

import contextlib
import errno
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Final

import trio

from .._errors import PeerClosed, PeerLost, TransportError
from .._wire.base import Decoder, Payload
from .fork import close_in_children
from .inline import InlineSocket
from .tcp import KernelSocket, is_kernel_socket, keep_alive

_CLOSED: Final = {errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ENOTCONN}
_UNREACHABLE: Final = {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN}


class Link(ABC):
    #: Set if a caller may write without going through the writer task.
    inline: InlineSocket | None = None

    @abstractmethod
    async def receive(self, decoder: Decoder) -> int:
        """Wait for bytes and pass them to `decoder`. Returns their number; 0 at the end."""

    @abstractmethod
    async def send_some(self, buffers: list[Payload]) -> int:
        """Send a prefix of `buffers`, whose items may be swapped for copies meanwhile."""

    @abstractmethod
    async def send_eof(self) -> None: ...

    @abstractmethod
    async def aclose(self) -> None:
        """Close at once, waiting for nothing."""


class _SocketLink(Link):
    inline: InlineSocket

    def __init__(self, sock: InlineSocket) -> None:
        self.inline = sock

    async def receive(self, decoder: Decoder) -> int:
        while True:
            await self.inline.wait_readable()
            try:
                if decoder.due:
                    with decoder.space() as space:
                        count = self.inline.recv_into_nowait(space)
                    decoder.advance(count)
                    return count
                data = self.inline.recv_nowait(decoder.read_size)
            except BlockingIOError:
                continue
            decoder.feed(data)
            return len(data)

    async def send_some(self, buffers: list[Payload]) -> int:
        while True:
            try:
                return self.inline.sendmsg_nowait(buffers)
            except BlockingIOError:
                await self.inline.wait_writable()

    async def send_eof(self) -> None:
        self.inline.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self.inline.close()


class _StreamLink(Link):
    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream

    async def receive(self, decoder: Decoder) -> int:
        data = await self._stream.receive_some(max(decoder.due, 2**16))
        decoder.feed(bytes(data))
        return len(data)

    async def send_some(self, buffers: list[Payload]) -> int:
        data = b"".join(buffers)
        await self._stream.send_all(data)
        return len(data)

    async def send_eof(self) -> None:
        if isinstance(self._stream, trio.abc.HalfCloseableStream):
            await self._stream.send_eof()

    async def aclose(self) -> None:
        await close_now(self._stream)


async def close_now(stream: trio.abc.Stream) -> None:
    """Close without waiting or raising, so that the next stream gets closed too."""
    with trio.CancelScope(shield=True), contextlib.suppress(Exception):
        await trio.aclose_forcefully(stream)


def guard(stream: trio.abc.Stream, liveness: float) -> None:
    """If a socket lies under `stream`, keep it from forked children and watch its far host."""
    while isinstance(stream, trio.SSLStream):
        stream = stream.transport_stream
    if isinstance(stream, trio.SocketStream):
        keep_alive(stream.socket, liveness)
        if is_kernel_socket(stream.socket):
            close_in_children(stream.socket)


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
