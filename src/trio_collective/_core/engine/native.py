"""The native wire's session: its control messages, and beginning and ending together.

A body starts once every rank has said `Ready`, or a failure's notice shows that they all have.

Ending takes two rounds. A rank whose body has ended says `Finished`, after which it sends no more
data. Once it has heard that from everyone, it has all that was ever sent to it, and can check that
nothing is left over. If so it says `Goodbye`, and its block ends normally when every peer has said
that too.
"""

import contextlib
from typing import Final, assert_never

import trio

from ..errors import Cause, ConnectTimeout, Desync, PeerClosed, TransportError
from ..settings import Settings
from ..tag import END, MAIL_SEND, Tag
from ..wire import control
from ..wire.control import Control
from ..wire.limits import WireError
from ..wire.native import NativeFormat
from .blame import Blame
from .call import Call
from .channel import Channel
from .deadlock import DeadlockFinder
from .inquiry import Inquirer, two_round_trips
from .mismatch import explain_mismatch
from .peer import Peer, Peers
from .session import GRACE, Session
from .state import State
from .waits import SimpleWait, Waits

_END: Final = Tag(END, 0, 0)
#: Seconds to wait for a notice of the cause, when a peer hangs up before the mesh has formed.
_NOTICE_WHILE_FORMING: Final = 0.5


class NativeSession(Session):
    wire = NativeFormat()

    def __init__(self, settings: Settings, state: State, waits: Waits, peers: Peers) -> None:
        super().__init__(settings, state, waits, peers)
        self.relay_limit = settings.max_payload
        self._inquirer = Inquirer(peers, waits, state.names)
        self._blame = Blame(state, peers, waits, self._inquirer)
        self._deadlocks = DeadlockFinder(state, peers, waits)
        #: Whether the peers have been told that the body has ended normally.
        self._finished = False

    def wrong_length(self, rank: int, call: Tag, expected: int, found: int) -> Cause:
        # The tags were equal, and they give the shape.
        return TransportError(f"it sent {found} bytes for a call that takes {expected}", rank)

    def open_channel(self, peer: Peer, key: bytes) -> Channel:
        return Channel(peer, self._waits.route(key), self._window, peer.window)

    def on_control(self, peer: Peer, message: Control) -> None:
        match message:
            case control.Credit(route, consumed):
                return peer.channel(route).on_credit(consumed)
            case control.WantCredit(route):
                return peer.channel(route).on_want_credit()
            case control.Ready():
                peer.ready = True
            case control.GiveUp():
                if unconnected := self.peers.unconnected():
                    self._state.fail(ConnectTimeout(unconnected, self.overdue().details))
            case control.Stop():
                self.stop.heard()
            case control.Ping():
                peer.tell(control.Pong())
            case control.Pong():
                pass  # The watchdog sees that something has been read.
            case control.Inquiry():
                self._inquirer.on_inquiry(peer, message)
            case control.Status():
                self._inquirer.on_status(peer, message)
            case control.Probe():
                return self._deadlocks.on_probe(peer.channel(message.route), message)
            case control.CycleFound(route):
                return self._deadlocks.on_cycle_found(self._waits.route(route))
            case control.Finished():
                self._on_finished(peer)
            case control.Departure():
                self._on_finished(peer)
                peer.signed_off = True
            case control.Goodbye():
                if not peer.finished or not self._finished:
                    raise WireError("a goodbye before every block had ended")
                peer.signed_off = True
            case control.Failure():
                if message.formed and not self._state.entered.is_set():
                    self._take_all_as_ready()
                self._blame.on_notice(peer, message)
            case _:
                assert_never(message)
        self.peers.changed()

    def _take_all_as_ready(self) -> None:
        """Another rank has heard every `Ready`, so its notice need not wait for a slow link.

        That link may not even have settled, which does no harm, since no call will start.
        """
        if self.peers.unconnected():
            raise WireError("a failure in its block before every rank was connected")
        for peer in self.peers.values():
            peer.ready = True

    def _on_finished(self, peer: Peer) -> None:
        if not peer.decoder.between_messages:
            raise WireError("the end of its block inside a payload")
        peer.finished = True
        self._waits.wake_all()

    async def on_ended(self, peer: Peer, cause: PeerClosed | TransportError) -> None:
        if not peer.signed_off:
            await self.suspect(cause)
        elif (finder := self._blame.referred_to(peer)) is not None:
            await self._wait_for_notice(GRACE)
            await self.suspect(PeerClosed(finder))
        elif not self._state.decided.is_set():
            await self._let_depart(peer)

    async def _await_late_notice(self, cause: PeerClosed | TransportError) -> None:
        peer = self.peers.get(-1 if cause.rank is None else cause.rank)
        if peer is not None and not peer.ready and not peer.lost:
            # A rank that hears of a failure in mid-handshake hangs up without passing it on.
            await self._wait_for_notice(_NOTICE_WHILE_FORMING)

    async def _wait_for_notice(self, seconds: float) -> None:
        # Usually it has come, and `two_round_trips` would look at every peer for nothing.
        if not self._state.decided.is_set():
            with trio.move_on_after(seconds + two_round_trips(self.peers.values())):
                await self._state.decided.wait()

    def probe(self, call: Call) -> None:
        self._deadlocks.probe(call)

    def keep_open(self, peer: Peer) -> None:
        peer.tell(control.Pong())

    async def find_absent(self, tag: Tag, awaited: list[int], patience: float) -> dict[int, str]:
        return await self._inquirer.find_absent(tag, awaited, patience)

    async def begin(self) -> None:
        self.peers.tell_all(control.Ready())
        await self.peers.wait_until_each(lambda peer: peer.ready)

    def give_up(self) -> None:
        self.peers.tell_all(control.GiveUp())

    async def _agree_to_end(self) -> None:
        peers = self.peers
        with self._waits.during(SimpleWait(_END, self._yet_to_end, self._waits.now(), quiet=False)):
            for channel in self._channels():
                # Return all credit first. A sender that is still short of it once it has heard
                # `Finished` then knows that no more will come, and fails instead of hanging.
                channel.report()
            self._finished = True
            if self.departs:
                peers.tell_all(control.Departure())
                return await peers.wait_until_each(lambda peer: peer.writer.flushed)
            peers.tell_all(control.Finished())
            await peers.wait_until_each(lambda peer: peer.finished)

            # This check comes late so that a rank whose call still needs this one can fail first,
            # since its error names that call.
            stopped = self.stop.requested
            for channel in self._channels():
                if channel.ready and not channel.route.is_mailbox:
                    return self._fail_for_leftover(channel)
                # A stop may come before a rank has got as far as opening its mailboxes.
                if channel.ready and channel.route not in self.mailboxes and not stopped:
                    sent = Tag(MAIL_SEND, channel.route.name, 0)
                    return self._state.fail(Desync(channel.rank, _END, sent, self._state.rank))
            if self._state.failure is None:
                peers.tell_all(control.Goodbye())
                await peers.wait_until_each(lambda peer: peer.signed_off and peer.writer.flushed)

    def _channels(self) -> list[Channel]:
        return [channel for peer in self.peers.values() for channel in peer.channels.values()]

    def _yet_to_end(self) -> list[int]:
        working = [rank for rank, peer in self.peers.items() if not peer.finished]
        return sorted(working or [rank for rank, p in self.peers.items() if not p.signed_off])

    def _fail_for_leftover(self, channel: Channel) -> None:
        signature, sequence, _ = channel.take()
        ours = _END
        with contextlib.suppress(WireError):
            theirs = self.wire.tag(signature, sequence, channel.route.name)
            # If this rank made that call too, but took nothing in it, show how the two differ.
            for tag in self._waits.recent_calls():
                if (tag.lane, tag.group, tag.sequence) == (theirs.lane, theirs.group, sequence):
                    ours = tag
        found = (channel, signature, sequence)
        self._state.fail(explain_mismatch(self.wire, self._state.rank, self._waits, ours, *found))

    async def _ask_about_failure(self) -> None:
        await self._blame.explain()

    def announce_failure(self) -> None:
        self._blame.announce()
