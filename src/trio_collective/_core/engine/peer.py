"""The other ranks: each one's link, the two tasks that serve it, and what that rank has said.

A peer's receive task is the only reader of its link. It feeds what it reads to a decoder, which
calls back here: `admit` for a message, which then goes into the memory channel of its route, and
`control` for a control message, which goes to the session.
"""

from collections.abc import Callable, Hashable
from typing import Final, Protocol

import trio

from ..errors import PeerClosed, PeerLost, TransportError
from ..links.base import BROKEN, Link, Pause, diagnose
from ..wire.base import Format
from ..wire.control import Control
from ..wire.limits import OVERHEAD, WireError
from ..wire.native import control_frame
from .channel import Channel
from .writer import Writer

#: Seconds for which one direction of a connection may go on, once the other has ended.
OTHER_DIRECTION: Final = 1.0


class Supervisor(Protocol):
    """The session, as its peers see it."""

    wire: Format
    max_payload: int
    peers: "Peers"

    def open_channel(self, peer: "Peer", key: bytes) -> Channel: ...
    def pause_for(self, peer: "Peer") -> Pause | None: ...
    def on_control(self, peer: "Peer", message: Control) -> None: ...
    def on_fault(self, cause: TransportError) -> None: ...
    async def on_ended(self, peer: "Peer", cause: PeerClosed | TransportError) -> None: ...


class Peer:
    """Owns one link, with its writer, decoder and channels. The session decides what events mean.

    Invariants:
    - Only `receive` reads the link, and only the writer writes to it. Neither starts until the
      link has settled, which may replace it with a faster one.
    - `read_to_end` is set however `receive` ends.
    """

    def __init__(
        self, session: Supervisor, rank: int, link: Link, window: int, round_trip: float
    ) -> None:
        self._session, self.rank, self.link = session, rank, link
        #: How many unconsumed bytes the peer accepts on each route.
        self.window = window
        #: The seconds that its quickest answer in the handshake took.
        self.round_trip = round_trip
        self.writer = Writer(session.wire, session.peers.changed)
        self.decoder = session.wire.decoder(self, session.max_payload)
        self.channels: dict[bytes, Channel] = {}
        self._settled = trio.Event()
        #: The peer has said that it is connected to every rank.
        self.ready = False
        #: Its body has ended, so no more data will come from it.
        self.finished = False
        #: It has said goodbye, or why it failed, so its connection may now close.
        self.signed_off = False
        #: It has finished and closed without waiting for this rank.
        self.departed = False
        #: The receive task has ended its reading, for whatever reason.
        self.read_to_end = False
        #: It has stopped answering, so closing the link must not wait for it.
        self.lost = False

    def channel(self, key: bytes) -> Channel:
        if key not in self.channels:
            self.channels[key] = self._session.open_channel(self, key)
        return self.channels[key]

    def tell(self, message: Control, *key: Hashable) -> None:
        """Send a control message, in place of any unsent one of its type and `key`."""
        self.writer.send_control(control_frame(message), (type(message).__name__, key))

    def admit(self, route: bytes, size: int) -> Channel:
        """Count an arriving message against the window, and return the channel that it goes to."""
        channel = self.channels.get(route) or self.channel(route)
        if self.finished:
            raise WireError("data after the end of its block")
        if channel.admitted - channel.consumed > channel.window:
            channel.overrun()
        channel.admitted += size + OVERHEAD
        return channel

    def control(self, message: Control) -> None:
        self._session.on_control(self, message)

    async def receive(self) -> None:
        """The receive task: read frames into the channels until the connection ends."""
        session, error = self._session, None
        try:
            try:
                self.link = await self.link.settle()
            finally:
                self._settled.set()
            await self.link.read_all(self.decoder, session.pause_for(self))
        except WireError as fault:
            session.on_fault(TransportError(f"it sent {fault}", self.rank))
        except BROKEN as broken:
            error = broken
        finally:
            self.read_to_end = True
            session.peers.changed()
        cause = diagnose(self.rank, error or self.writer.error)
        self.lost |= isinstance(cause, PeerLost)
        await session.on_ended(self, cause)

    async def send(self) -> None:
        """The writer task."""
        await self._settled.wait()
        await self.writer.run(self.link)
        if self.writer.error is not None:
            # Give the receive task time to read what the peer said last, which may be the cause.
            await trio.sleep(OTHER_DIRECTION)
            if not self.read_to_end:
                await self._session.on_ended(self, diagnose(self.rank, self.writer.error))


class Peers(dict[int, Peer]):
    """The connected peers by rank, with a way to wait for something about them."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__()
        self.rank, self.size = rank, size
        self._changes = trio.lowlevel.ParkingLot()

    def unconnected(self) -> tuple[int, ...]:
        return tuple(r for r in range(self.size) if r != self.rank and r not in self)

    def changed(self) -> None:
        """Have the tasks that wait here look at their conditions again."""
        if self._changes:
            self._changes.unpark_all()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changes.park()

    async def wait_until_each(self, condition: Callable[[Peer], bool]) -> None:
        """Wait until a condition has held of every peer. Once true, it must stay true."""
        for peer in list(self.values()):
            while not condition(peer):
                await self._changes.park()

    def tell_all(self, message: Control) -> None:
        frame, key = control_frame(message), (type(message).__name__, ())
        for peer in self.values():
            peer.writer.send_control(frame, key)
