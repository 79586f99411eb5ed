"""Streams over the datagrams of trio's own `FakeNet`, which may drop, repeat and reorder them.

Invariants:

- Each direction has one numbered packet in flight, and sends it until it is acknowledged. A
  receiver takes only the number that it expects, so bytes arrive once and in order.
- An idle stream sends empty packets. One with no acknowledgement for `liveness` seconds fails as
  a socket's keepalive would.
- The tasks outlive their rank, since a kernel too goes on sending what a closed socket held.
"""

import enum
import errno
import ipaddress
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, runtime_checkable

import attrs
import trio

from ._ranks import RankSet
from ._tcp import SocketAddress, os_error

#: A rank's port is this plus its rank, which is how `route_packet` tells the ranks apart.
_FIRST_PORT = 10000
_FIRST_IP = ipaddress.IPv4Address("127.3.0.1")
_HEADER = struct.Struct("!BQ")
_MOST_DATA = 60000
_FIRST_RETRY = 0.002
_LONGEST_RETRY = 0.5

# Each mesh has an IP address of its own, so that it never gets an earlier one's late packets.
_meshes_made: trio.lowlevel.RunVar[int] = trio.lowlevel.RunVar("meshes on a FakeNet", default=0)


@runtime_checkable
class TrioFakeNet(Protocol):
    """`trio.testing._fake_net.FakeNet`, which is private, and so is known only by its shape."""

    def enable(self) -> None: ...

    def deliver_packet(self, packet: Any) -> None: ...


class _Kind(enum.IntEnum):
    DATA = enum.auto()
    END = enum.auto()
    ACK = enum.auto()


class _DatagramStream(trio.abc.Stream):
    def __init__(self, sock: trio.socket.SocketType, peer: SocketAddress, liveness: float) -> None:
        self._sock, self._peer, self._liveness = sock, peer, liveness
        self._unsent, self._unread = bytearray(), bytearray()
        self._acknowledged = self._taken = 0  # How many packets, in each direction.
        self._closed = self._peer_closed = self._lost = False
        self._changed = trio.lowlevel.ParkingLot()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self.wait_send_all_might_not_block()
        self._unsent += data
        self._changed.unpark_all()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()
        self._check_usable()
        while len(self._unsent) >= _MOST_DATA:
            await self._changed.park()
            self._check_usable()

    async def receive_some(self, max_bytes: int | None = None) -> bytearray:
        await trio.lowlevel.checkpoint()
        while self._closed or not (self._unread or self._peer_closed):
            self._check_usable()
            await self._changed.park()
        data = self._unread[:max_bytes]
        del self._unread[:max_bytes]
        return data

    async def aclose(self) -> None:
        self._closed = True
        self._changed.unpark_all()
        await trio.lowlevel.checkpoint()

    def _check_usable(self) -> None:
        if self._closed:
            raise trio.ClosedResourceError("this stream is closed")
        if self._lost:
            raise trio.BrokenResourceError from os_error(errno.ETIMEDOUT)

    async def transmit(self) -> None:
        """Send what is written, and then the end of the stream."""
        kind = _Kind.DATA
        while kind is _Kind.DATA and not self._lost:
            with trio.move_on_after(self._liveness / 4):
                while not (self._unsent or self._closed):
                    await self._changed.park()
            data = self._unsent[:_MOST_DATA]
            del self._unsent[:_MOST_DATA]
            kind = _Kind.END if self._closed and not data else _Kind.DATA
            self._lost = not await self._send_until_acknowledged(kind, data)
            self._changed.unpark_all()

    async def _send_until_acknowledged(self, kind: _Kind, data: bytearray) -> bool:
        # Counted in tries and not by the clock: a rank that blocks the loop has lost no packet.
        number, pause, patience = self._acknowledged, _FIRST_RETRY, self._liveness * 3 / 4
        while patience > 0:
            await self._sock.sendto(_HEADER.pack(kind, number) + data, self._peer)
            # Often enough that mere bad luck does not use up the patience.
            pause = min(pause, _LONGEST_RETRY, self._liveness / 100, patience)
            with trio.move_on_after(pause):
                while self._acknowledged == number:
                    await self._changed.park()
                return True
            patience -= pause
            pause *= 2
        return False

    async def take(self, packet: bytes) -> None:
        if self._lost:
            return
        kind, number = _HEADER.unpack_from(packet)
        if kind == _Kind.ACK:
            self._acknowledged = max(self._acknowledged, number)
        else:
            if number == self._taken:
                self._taken += 1
                self._unread += packet[_HEADER.size :]
                self._peer_closed = kind == _Kind.END
            await self._sock.sendto(_HEADER.pack(_Kind.ACK, self._taken), self._peer)
        self._changed.unpark_all()


@attrs.define
class _Enabled:
    net: TrioFakeNet
    factory_before: trio.abc.SocketFactory | None
    resolver_before: trio.abc.HostnameResolver | None
    users: int = 0


_enabled: trio.lowlevel.RunVar[_Enabled | None] = trio.lowlevel.RunVar("FakeNet", default=None)


@contextmanager
def enabled(net: TrioFakeNet) -> Iterator[None]:
    """Enable `net` until the last of its blocks ends. It has no way of its own to be disabled."""
    state = _enabled.get()
    if state is None:
        factory = trio.socket.set_custom_socket_factory(None)
        _enabled.set(
            state := _Enabled(net, factory, trio.socket.set_custom_hostname_resolver(None))
        )
        net.enable()
    elif state.net is not net:
        raise RuntimeError("trio can enable only one FakeNet at a time; give both calls the same")
    state.users += 1
    try:
        yield
    finally:
        state.users -= 1
        if not state.users:
            _enabled.set(None)
            trio.socket.set_custom_socket_factory(state.factory_before)
            trio.socket.set_custom_hostname_resolver(state.resolver_before)


class DatagramStreams:
    """The streams between every two ranks. `sockets` must outlast the daemons of `ranks`."""

    def __init__(self, ranks: RankSet, liveness: float, sockets: ExitStack) -> None:
        self._ranks, self._liveness, self._sockets = ranks, liveness, sockets
        self._ip = str(_FIRST_IP + _meshes_made.get())
        _meshes_made.set(_meshes_made.get() + 1)

    async def open(self, rank: int) -> dict[int, _DatagramStream]:
        """This rank's streams, by peer. Peers may be later: their packets are sent again."""
        sock = self._sockets.enter_context(trio.socket.socket(type=trio.socket.SOCK_DGRAM))
        await sock.bind((self._ip, _FIRST_PORT + rank))
        streams = {
            peer: _DatagramStream(sock, (self._ip, _FIRST_PORT + peer), self._liveness)
            for peer in range(len(self._ranks.hosts))
            if peer != rank
        }

        async def receive() -> None:
            while True:
                packet, (_, port) = await sock.recvfrom(_HEADER.size + _MOST_DATA)
                await streams[port - _FIRST_PORT].take(packet)

        for task in receive, *(stream.transmit for stream in streams.values()):
            self._ranks.start_daemon(task)
        return streams
