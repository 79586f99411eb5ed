"""trio's socket and resolver hooks, serving the fake network to the tasks that are on it.

The hooks belong to the whole run, so a task's process is kept in its context. A task with no
process gets what it would have got without them.
"""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import trio

from ._fabric import LOOPBACK, Process, is_loopback
from ._socket import FakeSocket

current_process: ContextVar[Process | None] = ContextVar("current_process", default=None)


class _Resolver(trio.abc.HostnameResolver):
    previous: trio.abc.HostnameResolver | None = None

    async def getaddrinfo(
        self,
        host: bytes | None,
        port: bytes | str | int | None,
        family: int = 0,
        type: int = 0,
        proto: int = 0,
        flags: int = 0,
    ) -> Any:
        process = current_process.get()
        if process is None:
            query = (host, port, family, type, proto, flags)
            if self.previous is not None:
                return await self.previous.getaddrinfo(*query)
            return await trio.to_thread.run_sync(socket.getaddrinfo, *query, abandon_on_cancel=True)
        await trio.lowlevel.checkpoint()
        name = (host or b"").decode("ascii", "replace").lower()
        known = process.fabric.hosts.get(name)
        ip = LOOPBACK if name == "localhost" else known.ip if known else None
        if ip is None or flags & socket.AI_NUMERICHOST or family not in (0, socket.AF_INET):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        # With a numeric host this only fills in the records: it asks nobody.
        return socket.getaddrinfo(ip, port, socket.AF_INET, type, proto, socket.AI_NUMERICHOST)

    async def getnameinfo(
        self, sockaddr: tuple[str, int] | tuple[str, int, int, int], flags: int
    ) -> tuple[str, str]:
        process = current_process.get()
        if process is None:
            if self.previous is not None:
                return await self.previous.getnameinfo(sockaddr, flags)
            return await trio.to_thread.run_sync(
                socket.getnameinfo, sockaddr, flags, abandon_on_cancel=True
            )
        await trio.lowlevel.checkpoint()
        ip, port = sockaddr[:2]
        known = process.fabric.hosts.get(ip)
        name = "localhost" if is_loopback(ip) else known.name if known else None
        if name is None and flags & socket.NI_NAMEREQD:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return ip if name is None or flags & socket.NI_NUMERICHOST else name, str(port)


class _Factory(trio.abc.SocketFactory):
    previous: trio.abc.SocketFactory | None = None

    def socket(
        self, family: int = socket.AF_INET, type: int = socket.SOCK_STREAM, proto: int = 0
    ) -> trio.socket.SocketType:
        process = current_process.get()
        if process is None:
            if self.previous is not None:
                return self.previous.socket(family, type, proto)
            return trio.socket.from_stdlib_socket(socket.socket(family, type, proto))
        if family != socket.AF_INET:
            raise OSError(errno.EAFNOSUPPORT, "the fake network has only IPv4")
        if type != socket.SOCK_STREAM or proto not in (0, socket.IPPROTO_TCP):
            raise OSError(errno.EPROTONOSUPPORT, "the fake network has only TCP")
        return FakeSocket(process)


class _Installation:
    def __init__(self) -> None:
        self.users = 0
        self.resolver = _Resolver()
        self.factory = _Factory()


_installation: trio.lowlevel.RunVar[_Installation | None] = trio.lowlevel.RunVar(
    "fake network hooks", default=None
)


@contextmanager
def hooks_installed() -> Iterator[None]:
    """Install the hooks. Blocks may overlap: the last to end restores what the first found."""
    hooks = _installation.get() or _Installation()
    if not hooks.users:
        _installation.set(hooks)
        hooks.resolver.previous = trio.socket.set_custom_hostname_resolver(hooks.resolver)
        hooks.factory.previous = trio.socket.set_custom_socket_factory(hooks.factory)
    hooks.users += 1
    try:
        yield
    finally:
        hooks.users -= 1
        if not hooks.users:
            trio.socket.set_custom_hostname_resolver(hooks.resolver.previous)
            trio.socket.set_custom_socket_factory(hooks.factory.previous)


@contextmanager
def running_as(process: Process) -> Iterator[None]:
    """Put this task, and those it starts, on the fake network until the process ends."""
    token = current_process.set(process)
    try:
        yield
    finally:
        process.end()
        current_process.reset(token)
