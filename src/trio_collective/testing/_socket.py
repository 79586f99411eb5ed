"""A trio socket on the fake network."""

from __future__ import annotations

import errno
import operator
import socket
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import trio

from .._core import InlineSocket
from ._fabric import ANY, LOOPBACK, Process, is_loopback
from ._tcp import ConnectionEnd, SocketAddress, SocketOptions, Waiter, os_error

if TYPE_CHECKING:
    from typing_extensions import Buffer

T = TypeVar("T")

# Linux gives up on an unanswered SYN after six retries.
_CONNECT_TIMEOUT = 127
# Above any real descriptor, so that a system call on it fails and harms nothing.
_FILENO = 2**31 - 1
# Windows has no such flag. It would change nothing here, since trio's sockets never block.
_MSG_DONTWAIT: int = getattr(socket, "MSG_DONTWAIT", 0)


class FakeSocket(trio.socket.SocketType, InlineSocket):
    """An IPv4 TCP socket. Once its process has ended, it behaves as closed."""

    def __init__(self, process: Process, options: SocketOptions | None = None) -> None:
        if not process.alive:
            raise OSError(errno.ENETDOWN, f"this process on {process.host.name} has ended")
        process.sockets[self] = None
        self._process = process
        self._options = options or SocketOptions()
        self._bound: SocketAddress | None = None
        self._endpoint: ConnectionEnd | None = None
        self._backlog: deque[ConnectionEnd] | None = None
        self._acceptor = Waiter()
        self._did_shut_writing = False
        self._closed = False

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"laddr={self.getsockname()}"
        if self._endpoint is not None:
            state += f", raddr={self._endpoint.remote}"
        return f"<fake socket on {self._process.host.name}, {state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET

    @property
    def type(self) -> socket.SocketKind:
        return socket.SOCK_STREAM

    @property
    def proto(self) -> int:
        return socket.IPPROTO_TCP

    @property
    def did_shutdown_SHUT_WR(self) -> bool:
        return self._did_shut_writing

    @property
    def listening(self) -> bool:
        return self._backlog is not None

    @property
    def reuses_address(self) -> bool:
        return bool(self._options.number(socket.SOL_SOCKET, socket.SO_REUSEADDR))

    def fileno(self) -> int:
        return -1 if self._closed else _FILENO

    def getsockname(self) -> SocketAddress:
        self._check_open()
        return self._endpoint.local if self._endpoint else self._bound or (ANY, 0)

    def getpeername(self) -> SocketAddress:
        return self._connected_endpoint().remote

    def setsockopt(
        self, level: int, optname: int, value: int | Buffer | None, optlen: int | None = None
    ) -> None:
        self._check_open()
        self._options.values[level, optname] = (
            int(value) if isinstance(value, int) else bytes(value or b"")
        )
        if self._endpoint is not None:
            self._endpoint.set_keepalive(self._options.keepalive)

    def getsockopt(self, level: int, optname: int, buflen: int | None = None) -> Any:
        self._check_open()
        value = self._options.values.get((level, optname))
        match level, optname:
            case socket.SOL_SOCKET, socket.SO_ACCEPTCONN:
                value = int(self.listening)
            case socket.SOL_SOCKET, socket.SO_TYPE:
                value = socket.SOCK_STREAM
            case socket.SOL_SOCKET, socket.SO_ERROR:
                value = self._endpoint.take_error() if self._endpoint else 0
            case socket.SOL_SOCKET, socket.SO_SNDBUF | socket.SO_RCVBUF:
                value = self._process.fabric.medium.buffer_size
        if buflen is None:
            return value if isinstance(value, int) else self._options.number(level, optname)
        if value is None:
            raise os_error(errno.ENOPROTOOPT)
        return (struct.pack("i", value) if isinstance(value, int) else value)[:buflen]

    async def bind(self, address: Any) -> None:
        await trio.lowlevel.checkpoint()
        ip, port = await _resolve(address)
        self._check_open()
        host = self._process.host
        if self._bound is not None:
            raise os_error(errno.EINVAL)
        if not host.owns(ip):
            raise os_error(errno.EADDRNOTAVAIL)
        host.check_free(self, (ip, port))
        self._occupy(ip, port)

    def listen(self, backlog: int = 128) -> None:
        """Listen, with no limit on the backlog."""
        self._check_open()
        if self._endpoint is not None:
            raise os_error(errno.EINVAL)
        self._process.host.check_free(self, self._bound or self._occupy(ANY, 0))
        if self._backlog is None:
            self._backlog = deque()

    def admit(self, endpoint: ConnectionEnd) -> None:
        assert self._backlog is not None
        endpoint.set_keepalive(self._options.keepalive)
        self._backlog.append(endpoint)
        self._acceptor.wake()

    async def accept(self) -> tuple[FakeSocket, SocketAddress]:
        return await self._retry(self.wait_readable, self._accept_nowait)

    def _accept_nowait(self) -> tuple[FakeSocket, SocketAddress]:
        self._check_open()
        if not self._backlog:
            raise os_error(errno.EAGAIN if self.listening else errno.EINVAL)
        accepted = FakeSocket(self._process, self._options.copy())
        accepted._endpoint = endpoint = self._backlog.popleft()
        accepted._occupy(*endpoint.local)
        return accepted, endpoint.remote

    async def connect(self, address: Any) -> None:
        try:
            await trio.lowlevel.checkpoint()
            endpoint = self._dial(*await _resolve(address))
            if not endpoint.writable:
                with trio.move_on_after(_CONNECT_TIMEOUT) as patience:
                    await self.wait_writable()
                if patience.cancelled_caught and not endpoint.established:
                    endpoint.abort(errno.ETIMEDOUT)
        except trio.Cancelled:
            self.close()  # As trio does: the attempt cannot be taken back.
            raise
        if not endpoint.established:
            self._endpoint = None
            raise os_error(endpoint.error)

    def _dial(self, ip: str, port: int) -> ConnectionEnd:
        self._check_open()
        if self._endpoint is not None or self.listening:
            raise os_error(errno.EISCONN)
        fabric, here = self._process.fabric, self._process.host
        ip = LOOPBACK if ip == ANY else ip
        there = here if is_loopback(ip) else fabric.hosts.get(ip)
        if there is None:
            raise os_error(errno.ENETUNREACH)
        local_ip, local_port = self._bound or self._occupy(ANY, 0)
        if local_ip == ANY:
            local_ip = LOOPBACK if is_loopback(ip) else here.ip
        elif is_loopback(local_ip) and there is not here:
            raise os_error(errno.EINVAL)
        self._endpoint = endpoint = ConnectionEnd(
            (local_ip, local_port), (ip, port), fabric.hop(here, there), fabric.hop(there, here)
        )
        endpoint.set_keepalive(self._options.keepalive)
        endpoint.dial(there.find_listener)
        return endpoint

    def send_nowait(self, data: Buffer, /) -> int:
        endpoint = self._endpoint
        if endpoint is None:
            raise os_error(errno.EBADF if self._closed else errno.EPIPE)
        if not isinstance(data, bytes):
            data = memoryview(data).cast("B")
        count = endpoint.accept_for_sending(len(data))
        endpoint.send(bytes(data[:count]))
        return count

    def sendmsg_nowait(self, buffers: Sequence[Buffer], /) -> int:
        # Copied in another frame: a traceback must not keep the caller's buffers exported.
        return self.send_nowait(_join(buffers, self._process.fabric.medium.buffer_size))

    def recv_nowait(self, size: int, flags: int = 0, /) -> bytes:
        if self._endpoint is None:
            raise os_error(errno.EBADF if self._closed else errno.ENOTCONN)
        if operator.index(size) < 0:
            raise ValueError("negative buffersize in recv")
        if not flags:  # Arithmetic on the flags' enum costs more than the read itself.
            return self._endpoint.receive(size)
        if flags & ~(socket.MSG_PEEK | _MSG_DONTWAIT):
            raise os_error(errno.EOPNOTSUPP)
        return self._endpoint.receive(size, peek=bool(flags & socket.MSG_PEEK))

    def recv_into_nowait(self, buffer: Buffer, size: int = 0, flags: int = 0, /) -> int:
        with memoryview(buffer).cast("B") as view:
            if size > len(view):
                raise ValueError("buffer too small for requested bytes")
            data = self.recv_nowait(size or len(view), flags)
            view[: len(data)] = data
        return len(data)

    async def send(self, data: Buffer, flags: int = 0, /) -> int:
        return await self._retry(self.wait_writable, self.send_nowait, data)

    async def sendmsg(
        self,
        buffers: Iterable[Buffer],
        ancdata: Iterable[object] = (),
        flags: int = 0,
        address: object = None,
        /,
    ) -> int:
        return await self._retry(self.wait_writable, self.sendmsg_nowait, list(buffers))

    async def recv(self, buflen: int, flags: int = 0, /) -> bytes:
        return await self._retry(self.wait_readable, self.recv_nowait, buflen, flags)

    async def recv_into(self, buffer: Buffer, nbytes: int = 0, flags: int = 0) -> int:
        return await self._retry(self.wait_readable, self.recv_into_nowait, buffer, nbytes, flags)

    def is_readable(self) -> bool:
        if self._endpoint is not None:
            return self._endpoint.readable
        return self._backlog is None or bool(self._backlog)

    async def wait_readable(self) -> None:
        if self.is_readable():
            await trio.lowlevel.checkpoint()
        else:
            await (self._endpoint.reader if self._endpoint else self._acceptor).wait()
        if self._closed:
            raise trio.ClosedResourceError("another task closed this socket")

    async def wait_writable(self) -> None:
        if self._endpoint is None or self._endpoint.writable:
            await trio.lowlevel.checkpoint()
        else:
            await self._endpoint.writer.wait()
        if self._closed:
            raise trio.ClosedResourceError("another task closed this socket")

    def shutdown(self, flag: int, /) -> None:
        endpoint = self._connected_endpoint()
        if flag not in (socket.SHUT_RD, socket.SHUT_WR, socket.SHUT_RDWR):
            raise os_error(errno.EINVAL)
        if flag != socket.SHUT_WR:
            endpoint.shut_reading()
        if flag != socket.SHUT_RD:
            endpoint.shut_writing()
            self._did_shut_writing = True

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        del self._process.sockets[self]
        if self._bound is not None:
            self._process.host.vacate(self, self._bound[1])
        endpoint, self._endpoint = self._endpoint, None
        if endpoint is not None:
            if self._options.resets_on_close:
                endpoint.abort()
            endpoint.close()
        backlog, self._backlog = self._backlog, None
        for unaccepted in backlog or ():
            unaccepted.abort()
        self._acceptor.wake()

    def _check_open(self) -> None:
        if self._closed:
            raise os_error(errno.EBADF)

    def _connected_endpoint(self) -> ConnectionEnd:
        self._check_open()
        if self._endpoint is None or not self._endpoint.connected:
            raise os_error(errno.ENOTCONN)
        return self._endpoint

    def _occupy(self, ip: str, port: int) -> SocketAddress:
        self._bound = (ip, port or self._process.host.unused_port())
        self._process.host.occupy(self, self._bound)
        return self._bound

    @staticmethod
    async def _retry(
        wait: Callable[[], Awaitable[None]], attempt: Callable[..., T], *args: object
    ) -> T:
        """Checkpoint as trio's sockets do: a cancelled call has had no effect."""
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            result = attempt(*args)
        except BlockingIOError:
            pass
        except OSError:
            await trio.lowlevel.cancel_shielded_checkpoint()
            raise
        else:
            await trio.lowlevel.cancel_shielded_checkpoint()
            return result
        while True:
            await wait()
            try:
                return attempt(*args)
            except BlockingIOError:
                pass


async def _resolve(address: object) -> SocketAddress:
    if not isinstance(address, tuple) or len(address) != 2:
        raise ValueError("address should be a (host, port) tuple")
    host, port = address
    if isinstance(port, int):
        if not 0 <= port <= 65535:
            raise OverflowError("port must be 0-65535")
        try:
            socket.inet_pton(socket.AF_INET, host)
        except (OSError, TypeError):
            pass
        else:
            return host, port
    found = await trio.socket.getaddrinfo(host or ANY, port, socket.AF_INET, socket.SOCK_STREAM)
    return str(found[0][4][0]), int(found[0][4][1])


def _join(buffers: Sequence[Buffer], wanted: int) -> bytes:
    pieces = []
    for buffer in buffers:
        pieces.append(memoryview(buffer).cast("B")[:wanted])
        wanted -= len(pieces[-1])
        if not wanted:
            break
    return b"".join(pieces)
