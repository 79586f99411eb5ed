"""Listening sockets."""

import errno
import socket
import sys
from typing import Any, Final, Self

import trio

from .._engine.fork import close_in_children
from .._engine.tcp import is_kernel_socket
from .address import Address, parse_address

_BACKLOG: Final = 4096
# These say that an address is not this machine's, so that the next one is worth a try.
NOT_LOCAL: Final = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def new_socket(family: int, kind: int = socket.SOCK_STREAM) -> trio.socket.SocketType:
    sock = trio.socket.socket(family, kind)
    if is_kernel_socket(sock):
        close_in_children(sock)
    return sock


def allow_reuse(sock: trio.socket.SocketType) -> None:
    """A port in TIME_WAIT can be bound only if the old socket and the new both ask for this.

    The old one may be a dialler's, to which the kernel happened to give the rendezvous's port.
    """
    if sys.platform != "win32":
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


async def resolve(address: Address) -> list[tuple[int, Any]]:
    """Each distinct family and socket address. Raises `OSError`."""
    found = await trio.socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys((family, target) for family, _, _, _, target in found))


def host_of(target: Any) -> str:
    """The host in a socket address, as the other side would write it."""
    return str(target[0]).removeprefix("::ffff:") if "." in target[0] else str(target[0])


class Listener:
    """A rank's listening socket, bound before the ranks exchange their addresses.

    `open_mesh` takes it over and closes it.
    """

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self._socket = sock
        self._address = Address(*sock.getsockname()[:2])
        self._taken = False

    @classmethod
    async def bind(cls, host: str, port: int = 0) -> Self:
        """Listen on `host`, at `port` or at a free one. Raises `OSError` if that fails."""
        if isinstance(port, bool) or not isinstance(port, int):
            raise TypeError(f"port must be an int, not {port!r}")
        if not 0 <= port < 2**16:
            raise ValueError(f"port must be from 0 to 65535, not {port}")
        address = parse_address(host, "host", default_port=port)
        if port not in (0, address.port):
            raise ValueError(f"host is {host!r} and port is {port}: give one port")
        return cls(await listen_at(address))

    def __repr__(self) -> str:
        return f"<Listener at {self.address}>"

    @property
    def port(self) -> int:
        return self._address.port

    @property
    def address(self) -> str:
        """The `host:port` that is bound, for other ranks to dial."""
        return str(self._address)

    def close(self) -> None:
        self._socket.close()


def take_over(listener: Listener) -> trio.socket.SocketType:
    if listener._taken or listener._socket.fileno() < 0:
        raise trio.ClosedResourceError(f"{listener!r} is closed, or another mesh has taken it")
    listener._taken = True
    return listener._socket


async def listen(family: int, target: Any) -> trio.socket.SocketType:
    try:
        sock = new_socket(family)
        try:
            allow_reuse(sock)
            if target[0] == "::":
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            await sock.bind(target)
            sock.listen(_BACKLOG)
        except BaseException:
            sock.close()
            raise
    except OSError as error:
        where = Address(*target[:2])
        raise OSError(error.errno, f"cannot listen on {where}: {error.strerror}") from None
    return sock


async def listen_at(address: Address) -> trio.socket.SocketType:
    """Listen on the first of the host's addresses that is this machine's."""
    try:
        *others, last = await resolve(address)
    except socket.gaierror as error:
        message = f"cannot listen on {address}: {error.strerror}"
        raise socket.gaierror(error.errno, message) from None
    for candidate in others:
        try:
            return await listen(*candidate)
        except OSError as error:
            if error.errno not in NOT_LOCAL:
                raise
    return await listen(*last)


async def listen_everywhere(port: int) -> trio.socket.SocketType:
    try:
        return await listen(socket.AF_INET6, ("::", port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise
    return await listen(socket.AF_INET, ("0.0.0.0", port))
