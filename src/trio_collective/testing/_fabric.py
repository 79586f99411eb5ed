"""The state of a fake network during one trio run: hosts, ports, processes and hops."""

import errno
import itertools
from collections.abc import Iterable
from typing import Protocol

import attrs

from ._medium import Hop, Medium
from ._tcp import ListeningSocket, SocketAddress, os_error

ANY = "0.0.0.0"
LOOPBACK = "127.0.0.1"
_EPHEMERAL_PORTS = range(32768, 61000)
_FIRST_PID = 1000


class Socket(ListeningSocket, Protocol):
    """What a host needs to know about a socket."""

    @property
    def listening(self) -> bool: ...

    @property
    def reuses_address(self) -> bool: ...

    def close(self) -> None: ...


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.0.")


@attrs.define(eq=False)
class Host:
    name: str
    ip: str
    #: The sockets on each port, with the address that each is bound to.
    _ports: dict[int, dict[Socket, str]] = attrs.Factory(dict)
    _ports_tried: int = 0

    def owns(self, ip: str) -> bool:
        return ip in (self.ip, ANY) or is_loopback(ip)

    def unused_port(self) -> int:
        for _ in _EPHEMERAL_PORTS:
            port = _EPHEMERAL_PORTS[self._ports_tried % len(_EPHEMERAL_PORTS)]
            self._ports_tried += 1
            if port not in self._ports:
                return port
        raise os_error(errno.EADDRINUSE)

    def check_free(self, sock: Socket, address: SocketAddress) -> None:
        """Raise unless `sock` may bind to `address`, or listen on it."""
        ip, port = address
        for other, other_ip in self._ports.get(port, {}).items():
            overlaps = other is not sock and (ip == other_ip or ANY in (ip, other_ip))
            if overlaps and (other.listening or not (sock.reuses_address and other.reuses_address)):
                raise os_error(errno.EADDRINUSE)

    def occupy(self, sock: Socket, address: SocketAddress) -> None:
        self._ports.setdefault(address[1], {})[sock] = address[0]

    def vacate(self, sock: Socket, port: int) -> None:
        del self._ports[port][sock]
        if not self._ports[port]:
            del self._ports[port]

    def find_listener(self, address: SocketAddress) -> Socket | None:
        ip, port = address
        for sock, bound_ip in self._ports.get(port, {}).items():
            if sock.listening and bound_ip in (ip, ANY):
                return sock
        return None


@attrs.define(eq=False)
class Process:
    """The owner of sockets: a rank from one start to its end, or the test's own code."""

    fabric: "Fabric"
    host: Host
    pid: int
    alive: bool = True
    sockets: dict[Socket, None] = attrs.Factory(dict)

    def end(self) -> None:
        """Close what is still open, as a kernel does, and allow no new socket."""
        self.alive = False
        for sock in list(self.sockets):
            sock.close()


class Fabric:
    """Hosts are numbered inside 127/8, so an address that escapes reaches no other machine."""

    def __init__(self, seed: int, medium: Medium) -> None:
        self.seed, self.medium = seed, medium
        #: How many blocks are using the network.
        self.users = 0
        #: Hosts by name, and by address.
        self.hosts: dict[str, Host] = {}
        self._hops: dict[tuple[Host, Host], Hop] = {}
        self._cuts: dict[tuple[Host, Host], None] = {}
        self._pids = itertools.count(_FIRST_PID)

    def rank_host(self, rank: int) -> Host:
        return self._host(f"rank{rank}", f"127.1.{rank // 250}.{rank % 250 + 1}")

    def test_host(self) -> Host:
        return self._host("test", "127.2.0.1")

    def _host(self, name: str, ip: str) -> Host:
        if name not in self.hosts:
            self.hosts[name] = self.hosts[ip] = Host(name, ip)
        return self.hosts[name]

    def spawn(self, host: Host) -> Process:
        return Process(self, host, next(self._pids))

    def hop(self, source: Host, target: Host) -> Hop:
        if (source, target) not in self._hops:
            slow = source is not target and self.medium.latency[1] > 0
            self._hops[source, target] = Hop(self.medium, slow)
        return self._hops[source, target]

    @property
    def partitioned(self) -> bool:
        return bool(self._cuts)

    def cut(self, pairs: Iterable[tuple[Host, Host]]) -> None:
        self._set_cut([pair for pair in pairs if pair not in self._cuts], True)

    def heal(self, pairs: Iterable[tuple[Host, Host]] | None = None) -> None:
        """Heal the cuts between these hosts, by default every cut."""
        chosen = self._cuts if pairs is None else pairs
        self._set_cut([pair for pair in chosen if pair in self._cuts], False)

    def _set_cut(self, pairs: list[tuple[Host, Host]], cut: bool) -> None:
        for pair in pairs:
            self.hop(*pair).cut = cut
            if cut:
                self._cuts[pair] = None
            else:
                del self._cuts[pair]
        for source, target in pairs:
            self.hop(source, target).notify()
            self.hop(target, source).notify()
