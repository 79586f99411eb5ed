"""Sockets: making them, looking up where they should go, and listening."""

import contextlib
import errno
import socket
import sys
from collections.abc import Iterator
from typing import Any, Final, Self

import trio

from ..._checks import as_int
from ..links.kernel import is_kernel_socket, try_option
from ..links.streams import protect_socket
from .address import MAX_PORT, Address, Bind, parse_bind

Sockets = list[trio.socket.SocketType]

_BACKLOG: Final = 4096
# These say that an address is not this machine's, so that the next one is worth a try.
NOT_LOCAL: Final = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def require_trio(what: str) -> None:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            f"trio_collective.{what} must run under trio: under asyncio use "
            "trio_collective.asyncio, and with no event loop trio_collective.blocking"
        )


@contextlib.contextmanager
def _needing_tcp() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise RuntimeError(
            f"this run's fake sockets have no TCP ({error}): pass trio's FakeNet to "
            "trio_collective.testing.run_ranks as network=, or test join_mesh with open_cluster"
        ) from None


def new_socket(family: int, kind: int = socket.SOCK_STREAM) -> trio.socket.SocketType:
    with _needing_tcp():
        sock = trio.socket.socket(family, kind)
    protect_socket(sock)
    return sock


def _allow_reuse(sock: trio.socket.SocketType) -> None:
    """A port in TIME_WAIT can be bound only if the old socket and the new both ask for this.

    The old one may be a dialler's, to which the kernel happened to give the rendezvous's port.
    Windows needs no such option, and there it would let another process take over the port.
    The fake network follows Linux's rules on every platform.
    """
    if sys.platform != "win32" or not is_kernel_socket(sock):
        try_option(sock, socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


async def resolve(address: Address) -> list[tuple[int, Any]]:
    """Each distinct family and socket address. Raises `OSError`."""
    with _needing_tcp():
        found = await trio.socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys((family, target) for family, _, _, _, target in found))


async def open_stream(family: int, target: Any) -> trio.SocketStream:
    """Connect to one socket address. Raises `OSError`."""
    with contextlib.ExitStack() as failing:
        sock = failing.enter_context(new_socket(family))
        _allow_reuse(sock)
        await sock.connect(target)
        if sock.getsockname() == sock.getpeername():
            # With no listener there, the kernel can connect a socket to itself.
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        failing.pop_all()
    return trio.SocketStream(sock)


async def route_to(family: int, target: Any) -> str:
    """The address of this machine from which it would reach `target`. Nothing is sent."""
    with new_socket(family, socket.SOCK_DGRAM) as probe:
        await probe.connect(target)
        return host_of(probe.getsockname())


def close_all(sockets: Sockets) -> None:
    while sockets:
        sockets.pop().close()


def host_of(target: Any) -> str:
    """The host in a socket address, as the other side would write it."""
    return str(target[0]).removeprefix("::ffff:") if "." in target[0] else str(target[0])


class Listener:
    """A rank's listening socket, bound before the ranks exchange their addresses.

    Make one with `Listener.bind`, and pass it to `open_mesh`, which takes it over and closes it.
    """

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self._socket = sock
        self._address = Address(*sock.getsockname()[:2])
        self._taken = False

    @classmethod
    @trio.lowlevel.enable_ki_protection
    async def bind(cls, host: str, port: int = 0) -> Self:
        """Listen on an interface of this machine. If this is cancelled, no socket is left open.

        Args:
            host: A name or an IP address. ``"host:5000-5010"`` takes the first free port of
                that range.
            port: The port. With 0, the system chooses a free one.

        Raises:
            TypeError, ValueError: If an argument is wrong.
            OSError: If the host is not this machine, or no such port is free.
        """
        require_trio("Listener")
        port = as_int(port, "port")
        if not 0 <= port <= MAX_PORT:
            raise ValueError(f"port must be from 0 to {MAX_PORT}, not {port}")
        bind = parse_bind(host, "host").or_port(port)
        if port and list(bind.ports) != [port]:
            raise ValueError(f"host is {host!r} and port is {port}: give one port")
        return cls(await listen_at(bind))

    def __repr__(self) -> str:
        return f"<Listener at {self.address}>"

    @property
    def port(self) -> int:
        """The port that is bound."""
        return self._address.port

    @property
    def address(self) -> str:
        """The ``host:port`` that is bound, for other ranks to dial."""
        return str(self._address)

    def close(self) -> None:
        """Close a listener that no mesh has taken. This may be called more than once."""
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
            _allow_reuse(sock)
            if target[0] == "::":
                try_option(sock, socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            await sock.bind(target)
            sock.listen(_BACKLOG)
        except BaseException:
            sock.close()
            raise
    except OSError as error:
        where = Address(*target[:2])
        raise OSError(error.errno, f"cannot listen on {where}: {error.strerror}") from None
    return sock


async def listen_at(bind: Bind) -> trio.socket.SocketType:
    """Listen at the first free port, on the first of the host's addresses that is this machine's.

    Raises:
        OSError: naming `bind`.
    """
    try:
        *others, last = await resolve(Address(bind.host, bind.ports.start))
    except socket.gaierror as error:
        message = f"cannot listen on {bind}: {error.strerror}"
        raise socket.gaierror(error.errno, message) from None
    for candidate in others:
        try:
            return await _listen_in_range(bind, *candidate)
        except OSError as error:
            if error.errno not in NOT_LOCAL:
                raise
    return await _listen_in_range(bind, *last)


async def _listen_in_range(bind: Bind, family: int, target: Any) -> trio.socket.SocketType:
    for port in bind.ports:
        try:
            return await listen(family, (target[0], port, *target[2:]))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or len(bind.ports) == 1:
                raise
    raise OSError(errno.EADDRINUSE, f"cannot listen on {bind}: every port of the range is in use")


async def listen_everywhere(port: int) -> trio.socket.SocketType:
    try:
        return await listen(socket.AF_INET6, ("::", port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise
    return await listen(socket.AF_INET, ("0.0.0.0", port))
