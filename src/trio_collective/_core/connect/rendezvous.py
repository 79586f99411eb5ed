"""Rank 0's side of the rendezvous: collects every rank's address, and hands out the table.

A rank's connection to the rendezvous stays on as its connection to rank 0. So from the moment
the table goes out, a failure has a way to reach every rank. If the mesh is to run on another
interface, callers are first sent to register there.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Final

import attrs
import trio

from ..engine.session import GRACE
from ..errors import Cause, ConnectTimeout, HandshakeError
from ..links.base import diagnose
from ..wire.control import Failure
from ..wire.hello import Handshake, Redirect, Register, RollCall, Table, TryLater
from ..wire.limits import WireError
from .address import Address, is_own_machine
from .attempt import Attempt
from .conversation import Conversation, HungUp, Stranger
from .forming import check_claim, peer_address, refuse
from .request import JoinRequest

#: Seconds, beyond a round trip, in which a registered rank must answer or lose its place.
_STALE_AFTER: Final = 2.0


@attrs.define(eq=False)
class _Entry:
    conversation: Conversation
    claim: Register
    #: Equal for ranks that called from one machine.
    machine: str
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    unanswered: int = 0
    #: Whether it has been asked since the last rank arrived.
    called: bool = False


class Rendezvous:
    """Invariants:

    - A rank has one entry at most, which gives way to a new claim only if it no longer answers.
    - The table goes out when every rank has answered since the last arrival or departure, and no
      claim is in dispute.
    - Every kept connection is attached to the engine, or hears why the mesh failed.
    """

    def __init__(
        self, attempt: Attempt, request: JoinRequest, redirect: Address | None, *, published: bool
    ) -> None:
        #: The only address at which ranks may register, if there is such a limit.
        self._redirect = redirect
        self._attempt, self._engine = attempt, attempt.engine
        self._name, self._job, self._advice = request.name, request.launch.job, request.advice
        #: What callers must name as their attempt. They know it only if it was published.
        self._identity = attempt.identity if published else ""
        self._entries: dict[int, _Entry] = {}
        #: Connections that outlive the tasks that accepted them, to hear a table or a failure.
        self._kept: dict[_Entry, None] = {}
        #: Ranks that registered and then left, in the order of leaving.
        self._left: dict[int, None] = {}
        self._disputes = 0
        self._changes = trio.lowlevel.ParkingLot()

    async def serve(self, sockets: Sequence[trio.socket.SocketType]) -> None:
        """Attach every other rank, or fail the engine."""
        self._engine.session.overdue = self._timed_out
        try:
            async with trio.open_nursery() as nursery:
                for sock in sockets:
                    nursery.start_soon(self._attempt.accept, sock, self._identify, self._admit)
                with trio.move_on_at(self._attempt.deadline) as timeout:
                    await self._until_all_answer()
                    self._check_reach()
                if timeout.cancelled_caught:
                    self._engine.fail(self._timed_out())
                entries = [self._keep(self._entries[rank]) for rank in sorted(self._entries)]
                nursery.cancel_scope.cancel()
            await trio.lowlevel.checkpoint()
            await self._hand_out_table(entries)
        finally:
            await self._dismiss(list(self._kept))

    def _keep(self, entry: _Entry) -> _Entry:
        entry.conversation.kept = True
        self._kept[entry] = None
        return entry

    async def _wait(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changes.park()

    async def _until_all_answer(self) -> None:
        """Call the roll, so that no table names a rank that vanished while it waited."""
        entries = self._entries.values()
        while True:
            await self._wait(lambda: len(entries) == self._engine.size - 1)
            uncalled = [entry for entry in entries if not entry.called]
            for entry in uncalled:
                entry.called = True
                await self._call(entry)
            if not uncalled:
                if not self._disputes and not any(entry.unanswered for entry in entries):
                    return
                await self._changes.park()

    def _check_reach(self) -> None:
        """Fail if a rank listens on loopback, and one that must dial it is on another machine."""
        diallers: dict[str, int] = {}
        for rank, entry in sorted(self._entries.items(), reverse=True):
            address = peer_address(*entry.claim.address)
            elsewhere = (other for machine, other in diallers.items() if machine != entry.machine)
            if is_own_machine(address.host) and (other := next(elsewhere, None)) is not None:
                name, claimant = self._attempt.name, self._attempt.claimant(entry.claim.hello)
                reason = (
                    f"{claimant} listens at {address}, which {name(other)} cannot reach from "
                    f"another machine: on {name(rank)}, {self._advice}"
                )
                return self._engine.fail(HandshakeError(reason))
            diallers[entry.machine] = rank

    async def _call(self, entry: _Entry) -> None:
        entry.unanswered += 1
        with contextlib.suppress(HungUp):
            await entry.conversation.send(RollCall())

    async def _hand_out_table(self, entries: list[_Entry]) -> None:
        addresses = tuple(entry.claim.address for entry in entries)
        hello, sent = self._attempt.hello(), 0
        broken: dict[int, HungUp] = {}
        try:
            with trio.move_on_at(self._attempt.deadline + GRACE):
                for entry in entries:
                    try:
                        await entry.conversation.send(Table(hello, addresses[:sent]))
                    except HungUp as error:
                        broken[sent + 1] = error
                    sent += 1
        finally:
            # Attach only after all the sends. A failure that the engine found would otherwise
            # cut a table short, and a rank that has half a message cannot be told the cause.
            for rank, entry in enumerate(entries[:sent], start=1):
                stream, round_trip = entry.conversation.hand_over(), entry.conversation.round_trip
                self._engine.attach(rank, stream, entry.claim.hello, round_trip)
                del self._kept[entry]
        if broken:
            # The kernel reports an error once, so the engine would see only an end of stream.
            self._engine.fail(*(diagnose(rank, error) for rank, error in broken.items()))
        elif sent < len(entries):
            self._engine.fail(self._attempt.timed_out([sent + 1]))

    async def _dismiss(self, entries: list[_Entry]) -> None:
        """Tell the waiting ranks of a failure. If rank 0 is only cancelled, they dial again."""
        try:
            if self._engine.state.causes:
                with trio.move_on_after(GRACE, shield=True):
                    async with trio.open_nursery() as nursery:
                        for entry in entries:
                            nursery.start_soon(
                                _tell_failure, entry.conversation, self._engine.state.causes
                            )
        finally:
            for entry in entries:
                self._attempt.drop(entry.conversation)

    def _timed_out(self) -> ConnectTimeout:
        absent = set(range(1, self._engine.size)) - self._entries.keys()
        silent = {rank for rank, entry in self._entries.items() if entry.unanswered}
        # Those who came and left have most likely run out of time waiting for an earlier absence.
        left = list(self._left)
        note = f"{self._engine.names.several(sorted(left))} registered, then left"
        self._attempt.note("left", note if left else None)
        return self._attempt.timed_out(absent.difference(left) | silent or left[:1])

    async def _identify(self, conversation: Conversation) -> Register:
        claim = await conversation.receive()
        if not isinstance(claim, Register) or claim.hello.attempt != self._identity:
            await conversation.send(TryLater("it serves another mesh, or another attempt"))
            raise Stranger("belongs to another mesh, or another attempt")
        if claim.job and self._job and claim.job != self._job:
            reason = f"the rendezvous serves job {self._job!r}, and this is job {claim.job!r}"
            await conversation.send(Failure((HandshakeError(reason),)))
            raise Stranger(f"belongs to job {claim.job!r}")
        if claim.name != self._name:
            await conversation.send(TryLater(f"it serves the mesh named {self._name!r}"))
            raise Stranger(f"looks for the mesh named {claim.name!r}")
        peer_address(*claim.address)
        if self._redirect is not None and conversation.own_address() != self._redirect:
            await conversation.send(Redirect((self._redirect.host, self._redirect.port)))
            raise HungUp("it was sent to the mesh's interface")
        return claim

    async def _admit(self, conversation: Conversation, claim: Register) -> None:
        attempt, rank, wire = self._attempt, claim.hello.rank, self._engine.settings.wire
        here, there = conversation.own_address().host, conversation.host
        machine = "" if there == here or is_own_machine(there) else there
        entry = _Entry(conversation, claim, machine)
        if claim.wire != wire.name:
            speaks = f"speaks Wire.{claim.wire}, and {attempt.name(0)} {wire}"
            await refuse(conversation, f"{attempt.claimant(claim.hello)} {speaks}")
        self._disputes += 1
        try:
            if problem := check_claim(attempt, claim.hello, None):
                await refuse(conversation, problem)
            while earlier := self._entries.get(rank):
                if await self._is_alive(earlier):
                    problem = check_claim(attempt, claim.hello, earlier.claim.hello)
                    await refuse(conversation, str(problem))
                self._remove(earlier)
        except HandshakeError as error:
            # Before the dispute counts as settled, or the table could still go out.
            self._engine.fail(error)
            return
        finally:
            self._disputes -= 1
            self._changes.unpark_all()
        self._entries[rank] = entry
        self._left.pop(rank, None)
        await self._listen_to(entry)

    async def _is_alive(self, entry: _Entry) -> bool:
        with trio.move_on_after(_STALE_AFTER + entry.conversation.round_trip):
            await self._call(entry)
            await self._wait(lambda: not entry.unanswered or entry.scope.cancel_called)
        return not entry.unanswered and not entry.scope.cancel_called

    async def _listen_to(self, entry: _Entry) -> None:
        """Listen to a registered rank until it leaves, is replaced, or the table goes out."""
        try:
            with entry.scope:
                while True:
                    _expect_answer(await entry.conversation.receive(), entry)
                    entry.unanswered -= 1
                    self._changes.unpark_all()
        except (HungUp, WireError):
            entry.unanswered = 0
            self._remove(entry)
            # A rank whose time is up half-closes, and wants to know who was missing.
            # Shielded, since rank 0's time is often up at the same moment.
            with trio.move_on_after(GRACE, shield=True):
                await entry.conversation.send(Failure((self._timed_out(),)))
        finally:
            if not entry.scope.cancel_called:
                self._keep(entry)

    def _remove(self, entry: _Entry) -> None:
        entry.scope.cancel()
        if self._entries.get(entry.claim.hello.rank) is entry:
            del self._entries[entry.claim.hello.rank]
            self._left[entry.claim.hello.rank] = None
        for other in self._entries.values():
            other.called = False
        self._changes.unpark_all()


@trio.lowlevel.enable_ki_protection
async def _tell_failure(conversation: Conversation, causes: tuple[Cause, ...]) -> None:
    with contextlib.suppress(HungUp):
        await conversation.send(Failure(causes))
    await conversation.wait_for_hang_up()


def _expect_answer(message: Handshake, entry: _Entry) -> None:
    if not isinstance(message, RollCall) or not entry.unanswered:
        raise WireError(f"an unexpected {type(message).__name__}")
