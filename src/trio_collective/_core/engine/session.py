"""What ranks say to each other besides calls: how a mesh begins, ends and fails.

The two wires differ here. The native wire has control messages, and `NativeSession` uses them to
begin and end together and to explain a failure. The Rust crate's wire has none, so in a
`BareSession` a rank simply closes. `Session` has what they share, and its empty methods are the
steps that only one wire takes. Nothing else in the engine knows which wire is spoken.
"""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Final

import attrs
import trio

from ..errors import (
    Cause,
    ConnectTimeout,
    Desync,
    InvalidGroup,
    LengthMismatch,
    PeerClosed,
    TransportError,
)
from ..links.base import Pause
from ..settings import Settings
from ..tag import Tag
from ..wire.base import Format
from ..wire.control import Control, Stop
from ..wire.ts import TsFormat, unsupported
from .blame import blame_suspects
from .call import Call
from .channel import Channel, Inbox, UncreditedChannel
from .inquiry import summarise
from .peer import OTHER_DIRECTION, Peer, Peers
from .state import Phase, State
from .stop import StopRequest
from .waits import Route, Waits

logger: Final = logging.getLogger("trio_collective")

#: Seconds for which connections stay open so that what was sent last can arrive.
GRACE: Final = 1.0
#: Seconds between checks of whether it has, since no event says so.
_DELIVERY_CHECK: Final = 0.02
#: Seconds in which the body may yet raise the error for which one of its calls was cancelled.
_UNWINDING: Final = 1.0


class Session(ABC):
    wire: Format
    #: The most bytes that a member may pass on for others: the least `max_payload` of any rank.
    relay_limit: int

    def __init__(self, settings: Settings, state: State, waits: Waits, peers: Peers) -> None:
        self._state, self._waits, self.peers = state, waits, peers
        self._window, self.max_payload = settings.window, settings.max_payload
        self.stop = StopRequest(state, waits, lambda: peers.tell_all(Stop()))
        #: The mailboxes that this rank has opened, each with the mail that it sent to itself.
        self.mailboxes: dict[Route, Inbox] = {}
        #: While connecting: the error that there would be if time ran out now.
        self.overdue: Callable[[], ConnectTimeout] = lambda: ConnectTimeout(peers.unconnected())
        #: Whether a normal end of the body closes without waiting for the other ranks, as it
        #: always does on the crate's wire. torch needs this, since it ends groups in any order.
        self.departs = False

    # What the wire can carry

    def require(self, feature: str) -> None:  # noqa: B027
        """Raise `ValueError` unless the wire has more than the Rust crate's calls."""

    def check_group_id(self, id: int | str) -> None:  # noqa: B027
        """Raise `InvalidGroup` if the wire cannot carry this id."""

    @abstractmethod
    def wrong_length(self, rank: int, call: Tag, expected: int, found: int) -> Cause:
        """What it means that a frame with the right signature has another number of bytes."""

    # For peers

    @abstractmethod
    def open_channel(self, peer: Peer, key: bytes) -> Channel: ...

    def pause_for(self, peer: Peer) -> Pause | None:
        return None

    def on_control(self, peer: Peer, message: Control) -> None:  # noqa: B027
        """Act on a control message, in the receive task that read it."""

    def on_fault(self, cause: TransportError) -> None:
        self._state.fail(cause)

    @abstractmethod
    async def on_ended(self, peer: Peer, cause: PeerClosed | TransportError) -> None:
        """Judge a connection that has ended."""

    async def suspect(self, cause: PeerClosed | TransportError) -> None:
        """Fail for a connection that has ended, unless an earlier cause turns up."""
        first = not self._state.suspects
        self._state.suspect(cause)
        if first:
            await self._await_late_notice(cause)
            await blame_suspects(self._state, self.peers)

    async def _await_late_notice(self, cause: PeerClosed | TransportError) -> None:  # noqa: B027
        """Wait a little, if another rank may be about to say why this connection ended."""

    async def _let_depart(self, peer: Peer) -> None:
        """Go on without a rank that has finished and closed. Only a call that needs it fails."""
        peer.writer.finish()
        # It may have finished because it has our frame, whose send has yet to return.
        with trio.move_on_after(OTHER_DIRECTION):
            await self.peers.wait_until(lambda: peer.writer.ended)
        peer.finished = peer.departed = True
        self._waits.wake_all()

    # For the watchdog

    def probe(self, call: Call) -> None:  # noqa: B027
        """Look for a deadlock that a call which stands still is part of."""

    def keep_open(self, peer: Peer) -> None:  # noqa: B027
        """Send a few bytes that mean nothing, if the wire has a way to."""

    async def find_absent(self, tag: Tag, awaited: list[int], patience: float) -> dict[int, str]:
        """Return the ranks that hold up a call, each with what it is doing, if that is known."""
        return dict.fromkeys(awaited, "")

    # The life cycle

    async def begin(self) -> None:  # noqa: B027
        """Once connected to every rank: wait until the body may start."""

    def give_up(self) -> None:  # noqa: B027
        """Have the ranks that keep `begin` waiting say whom they lack."""

    async def end(self) -> None:
        """After a body that ended normally."""
        state = self._state
        self.stop.pass_on()
        state.begin_ending()
        while state.phase is Phase.ENDING and any(self._waits):
            # Tasks from outside the block are still in calls. Those end without sleeping again.
            await trio.lowlevel.cancel_shielded_checkpoint()
        if state.phase is Phase.ENDING:
            await self._agree_to_end()
        state.end()

    async def _agree_to_end(self) -> None:  # noqa: B027
        """Wait for the other ranks, and check that nothing is left over."""

    async def explain_failure(self) -> None:
        """Settle what the mesh has failed for, and find out what there is to know of that."""
        state = self._state
        if type(cause := state.causes[0]) is Desync and cause.observer == state.rank:
            # The call that met the mismatch has by now joined the recent ones.
            recent = {**cause.recent, state.rank: summarise(self._waits.recent_calls())}
            state.replace_cause(cause, attrs.evolve(cause, recent=recent))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._ask_then_signal)
            if state.phase is Phase.ABANDONED:
                with trio.move_on_after(_UNWINDING):
                    await state.body_ended.wait()
                state.fail_abandoned()
                if state.causes[0] is not state.abandoned:
                    # The body's own error has become the cause, so the answers no longer matter.
                    nursery.cancel_scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _ask_then_signal(self) -> None:
        await self._ask_about_failure()
        self._state.explained.set()

    async def _ask_about_failure(self) -> None:  # noqa: B027
        """Complete the cause with what only other ranks know."""

    def announce_failure(self) -> None:  # noqa: B027
        """Tell every peer why the mesh has failed."""

    async def drain(self) -> None:
        """Stop sending, and go on reading until the peers have what this rank sent last.

        Closing a socket that has unread data sends a reset, which could destroy that.
        """
        peers = self.peers.values()
        for peer in peers:
            peer.writer.finish()
        period = _DELIVERY_CHECK if any(peer.link.watchable for peer in peers) else GRACE
        with trio.move_on_after(GRACE):
            while not all(map(_may_close, peers)):
                with trio.move_on_after(period):
                    await self.peers.wait_until_each(_may_close)

    def discard_unread(self) -> None:
        """Free what no call took, since the user may keep the mesh object."""
        unread: Counter[str] = Counter()
        channels = [channel for peer in self.peers.values() for channel in peer.channels.values()]
        for inbox in (*self.mailboxes.values(), *channels):
            if inbox.ready and inbox.route.is_mailbox:
                unread[inbox.route.name] += inbox.ready
            inbox.discard()
        for peer in self.peers.values():
            peer.decoder.discard()
        if self._state.failure is None:
            number = self._state.names.number(self._state.rank)
            for name, count in unread.items():
                logger.warning("rank %d left %d unread in mailbox %r", number, count, name)


def _may_close(peer: Peer) -> bool:
    if peer.lost:
        return True
    return peer.writer.ended and (peer.signed_off or peer.read_to_end or peer.link.delivered())


class BareSession(Session):
    """The Rust crate's wire, which has no control messages: a rank ends by closing."""

    wire, relay_limit = TsFormat(), -1

    def require(self, feature: str) -> None:
        raise unsupported(feature)

    def check_group_id(self, id: int | str) -> None:
        if not (isinstance(id, int) and 0 <= id < 2**32):
            raise InvalidGroup(
                f"Wire.TS_COLLECTIVE takes group ids from 0 to 2**32 - 1, not {id!r}"
            )

    def wrong_length(self, rank: int, call: Tag, expected: int, found: int) -> Cause:
        return LengthMismatch(rank, expected // 8, found // 8, self._state.rank, call)

    def open_channel(self, peer: Peer, key: bytes) -> Channel:
        return UncreditedChannel(peer, self._waits.route(key), self._window)

    def pause_for(self, peer: Peer) -> Pause:
        channel = peer.channel(b"")
        assert isinstance(channel, UncreditedChannel)
        return channel.wait_for_room

    async def on_ended(self, peer: Peer, cause: PeerClosed | TransportError) -> None:
        if peer.read_to_end and type(cause) is PeerClosed and peer.decoder.between_frames:
            await self._let_depart(peer)
        else:
            await self.suspect(cause)
