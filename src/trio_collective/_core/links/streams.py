"""The link over any trio stream, TLS included, and the choice of a link for a stream."""

import contextlib
from collections.abc import Hashable

import trio

from ..wire.base import Decoder, Payload
from ..wire.limits import MAX_PIECE
from .base import Kind, Link, Pause, StreamError
from .fork import close_in_children
from .kernel import (
    HAS_DIRECT_CALLS,
    NO_SIGNAL,
    LinuxTcp,
    forbid_sigpipe,
    is_kernel_socket,
    is_tcp,
    keep_alive,
)
from .sockets import InlineSocket, KernelSocket, SocketLink


class StreamLink(Link):
    def __init__(self, stream: trio.abc.Stream, kind: Kind) -> None:
        sock = socket_under(stream)
        tcp = LinuxTcp.of(sock, half_closes=False) if sock and is_kernel_socket(sock) else None
        super().__init__(kind, tcp)
        self._stream = stream
        self._under_tls: ErrorTrap | None = None
        if isinstance(stream, trio.SSLStream):
            stream.transport_stream = self._under_tls = ErrorTrap(stream.transport_stream)

    async def read_all(self, decoder: Decoder, pause: Pause | None) -> None:
        while True:
            try:
                data = await self._stream.receive_some(min(max(decoder.due, 2**16), MAX_PIECE))
            except Exception as error:
                raise StreamError from error
            if not data:
                return
            decoder.feed(bytes(data))
            self.bytes_read += len(data)
            if pause is not None:
                await pause()

    async def send_some(self, buffers: list[Payload], key: Hashable) -> int:
        data = b"".join(buffers)
        try:
            await self._stream.send_all(data)
        except Exception as error:
            raise StreamError from error
        if self._under_tls is not None and self._under_tls.error is not None:
            raise self._under_tls.error
        return len(data)

    async def send_eof(self) -> None:
        if isinstance(self._stream, trio.abc.HalfCloseableStream):
            try:
                await self._stream.send_eof()
            except Exception as error:
                raise StreamError from error

    async def _close(self) -> None:
        await close_now(self._stream)


class ErrorTrap(trio.abc.Stream):
    """Lies under an `SSLStream`, and keeps the error of a failed write in place of raising it.

    After an error an `SSLStream` refuses to read, and the peer's last message, which says why it
    closed, would be lost.
    """

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.transport_stream = stream
        self.error: trio.BrokenResourceError | None = None

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await send_all(self.transport_stream, data)
        except trio.BrokenResourceError as error:
            self.error = self.error or error

    async def wait_send_all_might_not_block(self) -> None:
        await self.transport_stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        return await self.transport_stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self.transport_stream.aclose()


async def send_all(stream: trio.abc.Stream, data: bytes | bytearray | memoryview) -> None:
    """`stream.send_all(data)`, except that a socket raises no SIGPIPE."""
    if not (isinstance(stream, trio.SocketStream) and is_kernel_socket(stream.socket)):
        return await stream.send_all(data)
    rest = memoryview(data)
    try:
        while rest:
            rest = rest[await stream.socket.send(rest, NO_SIGNAL) :]
    except OSError as error:
        raise trio.BrokenResourceError(f"socket connection broken: {error}") from error


def socket_under(stream: trio.abc.Stream) -> trio.socket.SocketType | None:
    while isinstance(stream, trio.SSLStream | ErrorTrap):
        stream = stream.transport_stream
    return stream.socket if isinstance(stream, trio.SocketStream) else None


async def close_now(stream: trio.abc.Stream) -> None:
    """Close without waiting or raising, so that the next stream gets closed too."""
    with trio.CancelScope(shield=True), contextlib.suppress(Exception):
        await trio.aclose_forcefully(stream)


def protect_socket(sock: trio.socket.SocketType) -> None:
    """Keep a socket from forked children, and from raising SIGPIPE."""
    if is_kernel_socket(sock):
        close_in_children(sock)
        forbid_sigpipe(sock)


def guard(stream: trio.abc.Stream, liveness: float) -> None:
    """If a socket lies under `stream`, protect it, and have the kernel watch its far host."""
    if (sock := socket_under(stream)) is not None:
        keep_alive(sock, liveness)
        protect_socket(sock)


def open_link(stream: trio.abc.Stream) -> Link:
    """Take over `stream`, and use its socket directly where that is possible."""
    if not isinstance(stream, trio.SocketStream):
        return StreamLink(stream, "tls" if isinstance(stream, trio.SSLStream) else "stream")
    sock = stream.socket
    kind: Kind = "tcp" if is_tcp(sock) else "stream"
    if isinstance(sock, InlineSocket):
        return SocketLink(sock, kind)
    if is_kernel_socket(sock) and HAS_DIRECT_CALLS:
        return SocketLink(KernelSocket(sock), kind)
    return StreamLink(stream, kind)
