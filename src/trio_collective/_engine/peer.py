"""One other rank: its connection, the receive task that alone reads it, and what it has said."""

from collections.abc import Callable
from typing import Final, Protocol

import trio

from .._errors import PeerClosed, PeerLost, TransportError
from .._settings import Settings
from .._wire.base import Format
from .._wire.control import Cause, Control, Credit, Finished, Goodbye, Ready, WantCredit
from .._wire.limits import OVERHEAD, WireError
from .channel import Channel, UncreditedChannel
from .link import Link, diagnose
from .waiting import Route
from .writer import Writer

#: Seconds for which one direction of a connection may go on, once the other has ended.
_OTHER_DIRECTION: Final = 1.0


class Owner(Protocol):
    """The mesh, as its peers see it."""

    settings: Settings
    wire: Format
    finished: bool

    def route(self, key: bytes) -> Route: ...
    def dispatch(self, peer: "Peer", message: Control) -> None: ...
    def wake_all(self) -> None: ...
    def peer_changed(self) -> None: ...
    def fail(self, *causes: Cause) -> None: ...
    async def wait_for_peers(self, condition: Callable[[], bool]) -> None: ...
    async def suspect(self, cause: PeerClosed | TransportError) -> None: ...


class Peer:
    def __init__(self, owner: Owner, rank: int, link: Link, window: int) -> None:
        self._owner, self.rank, self.link, self._window = owner, rank, link, window
        self.writer = Writer(link, owner.wire, owner.peer_changed)
        self.decoder = owner.wire.decoder(self, owner.settings.max_payload)
        self._credited = owner.wire.has_control
        self.channels: dict[bytes, Channel] = {}
        self.ready = False
        #: No more data will come.
        self.finished = False
        #: It has said goodbye, or why it failed, so its connection may now close.
        self.signed_off = False
        self.read_to_end = False
        self.lost = False

    def channel(self, key: bytes) -> Channel:
        channel = self.channels.get(key)
        if channel is None:
            shared = (self.rank, self._owner.route(key), self.writer, self._owner.settings.window)
            channel = self.channels[key] = (
                Channel(*shared, self._window) if self._credited else UncreditedChannel(*shared)
            )
        return channel

    def admit(self, route: bytes, size: int) -> Channel:
        channel = self.channels.get(route) or self.channel(route)
        if self.finished:
            raise WireError("data after the end of its block")
        if channel.admitted - channel.consumed > channel.window and self._credited:
            raise WireError(f"more unconsumed data than the window ({channel.window} bytes)")
        channel.admitted += size + OVERHEAD
        return channel

    def control(self, message: Control) -> None:
        match message:
            case Credit(route, consumed):
                self.channel(route).on_credit(consumed)
            case WantCredit(route):
                self.channel(route).on_want_credit()
            case Ready():
                self.ready = True
                self._owner.peer_changed()
            case Finished():
                if not self.decoder.between_messages:
                    raise WireError("the end of its block inside a payload")
                self._finish()
            case Goodbye():
                if not self.finished or not self._owner.finished:
                    raise WireError("a goodbye before every block had ended")
                self.signed_off = True
                self._owner.peer_changed()
            case _:
                self._owner.dispatch(self, message)

    def _finish(self) -> None:
        self.finished = True
        self._owner.wake_all()
        self._owner.peer_changed()

    async def receive(self) -> None:
        """The receive task: read frames into the channels until the connection ends."""
        only = None if self._credited else self.channel(b"")
        pause = only.wait_for_room if isinstance(only, UncreditedChannel) else None
        error = None
        try:
            await self.link.read_all(self.decoder, pause)
        except WireError as fault:
            self._owner.fail(TransportError(f"it sent {fault}", self.rank))
        except Exception as broken:
            error = broken
        await self._ended(diagnose(self.rank, error or self.writer.error))

    async def send(self) -> None:
        """The writer task."""
        await self.writer.run()
        if self.writer.error is not None:
            # The receive task should judge, once it has read all that the peer said.
            await trio.sleep(_OTHER_DIRECTION)
            if not self.read_to_end and not self.signed_off:
                await self._owner.suspect(diagnose(self.rank, self.writer.error))

    async def _ended(self, cause: PeerClosed | TransportError) -> None:
        self.read_to_end = True
        self.lost |= isinstance(cause, PeerLost)
        self._owner.peer_changed()
        if not self._credited and type(cause) is PeerClosed and self.decoder.between_frames:
            # With no control frames, this is how a rank says that it has finished.
            self.writer.finish()
            # It may have finished because it has our frame, whose send has yet to return.
            with trio.move_on_after(_OTHER_DIRECTION):
                await self._owner.wait_for_peers(lambda: self.writer.ended)
            self._finish()
        elif not self.signed_off:
            await self._owner.suspect(cause)
