"""Connects every pair of ranks: each dials the lower ranks, and accepts the higher.

On each connection the dialler sends its hello, and the acceptor checks that claim and answers with
its own. Both then attach the connection to their engines, so from that moment a failure on either
side reaches the other. Once a rank has all its peers, it waits until each of them has too.
"""

import contextlib
import functools
import itertools
from collections.abc import Mapping
from typing import NoReturn

import trio

from ..engine.session import GRACE
from ..errors import HandshakeError
from ..links.base import diagnose
from ..settings import Wire
from ..wire import ts
from ..wire.control import Failure
from ..wire.hello import Handshake, Hello, TryLater
from ..wire.limits import WireError
from .address import Address, parse_address
from .attempt import Attempt
from .connector import no_introduction
from .conversation import Conversation, HungUp, Stranger


def check_claim(attempt: Attempt, caller: Hello, earlier: Hello | None) -> str | None:
    """What is wrong with a caller's claim, given any earlier claim to the same rank."""
    own, claimant = attempt.hello(), attempt.claimant
    if caller.size != own.size:
        return (
            f"{claimant(caller)} says that the mesh has {caller.size} ranks, "
            f"but {claimant(own)} says {own.size}"
        )
    earlier = own if caller.rank == own.rank else earlier
    if earlier is not None:
        return f"two processes claim one rank: {claimant(earlier)} and {claimant(caller)}"
    if not own.rank < caller.rank < own.size:
        return (
            f"{claimant(caller)} dialled {claimant(own)} in a mesh of {own.size}, "
            "where only higher ranks should; every rank needs the same addresses, in rank order"
        )
    return None


async def refuse(conversation: Conversation, reason: str) -> NoReturn:
    """Tell the caller why the mesh cannot form, and fail for the same reason."""
    with contextlib.suppress(HungUp):
        await conversation.send(Failure((HandshakeError(reason),)))
    raise HandshakeError(reason)


def peer_address(host: str, port: int) -> Address:
    """Check an address that a peer sent: for a malformed name the resolver raises no `OSError`."""
    try:
        return parse_address(str(Address(host, port)), "an address")
    except ValueError:
        raise WireError(f"an address that cannot be dialled: {host[:100]!r}") from None


def act_on_refusal(
    attempt: Attempt, conversation: Conversation, answer: Handshake, sender: int
) -> None:
    """Act on an answer that is not the one hoped for. `HungUp` means: try again."""
    if isinstance(answer, TryLater):
        # Under a key of its own, since the next try's "connection refused" would explain less.
        attempt.note(conversation.where, f"{conversation.where}: {answer.reason}")
        raise HungUp(answer.reason)
    if not isinstance(answer, Failure) or not answer.causes:
        raise WireError(f"an unexpected {type(answer).__name__}")
    attempt.engine.fail_as_told(sender, answer.causes)


class Forming:
    """Invariants:

    - A rank is attached at most once, and only after both sides have accepted the other's claim.
    - Each way in ends with every rank ready, or with the engine failed.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._engine = attempt, attempt.engine
        self._native = attempt.engine.settings.wire is Wire.NATIVE
        self._claims: dict[int, Hello] = {}
        self._first_tries: dict[int, trio.Event] = {}
        engine = attempt.engine
        engine.session.overdue = lambda: attempt.timed_out(
            engine.peers.unconnected() or self._unready()
        )

    def _unready(self) -> list[int]:
        return [rank for rank, peer in self._engine.peers.items() if not peer.ready]

    async def over_tcp(
        self, sock: trio.socket.SocketType | None, addresses: Mapping[int, Address]
    ) -> None:
        engine = self._engine
        self._first_tries = {rank: trio.Event() for rank in addresses}
        with trio.move_on_at(self._attempt.deadline) as timeout:
            async with trio.open_nursery() as nursery:
                if sock is not None:
                    accept = functools.partial(self._attempt.accept, greet=self._native)
                    nursery.start_soon(accept, sock, self._identify, self._admit)
                for rank, address in addresses.items():
                    nursery.start_soon(self._dial, rank, address)
                await engine.peers.wait_until(lambda: len(engine.peers) == engine.size - 1)
                await engine.session.begin()
                nursery.cancel_scope.cancel()
        if timeout.cancelled_caught:
            await self._time_out()

    async def _time_out(self) -> None:
        engine = self._engine
        if unconnected := engine.peers.unconnected():
            return engine.fail(self._attempt.timed_out(unconnected))
        # Ranks that are not ready may only be waiting for another, and they know which.
        engine.session.give_up()
        with trio.move_on_after(GRACE):
            return await engine.session.begin()
        if unready := self._unready():
            engine.fail(self._attempt.timed_out(unready))

    async def over_streams(self, conversations: Mapping[int, Conversation]) -> None:
        async with trio.open_nursery() as nursery:
            for rank, conversation in conversations.items():
                nursery.start_soon(self._shake_hands, rank, conversation)
        await trio.lowlevel.checkpoint()
        await self._engine.session.begin()

    @trio.lowlevel.enable_ki_protection
    async def _shake_hands(self, rank: int, conversation: Conversation) -> None:
        engine = self._engine
        try:
            if self._native:
                shake = conversation.answer if rank > engine.rank else conversation.greet
                await shake(*self._attempt.credentials)
            if rank > engine.rank:
                await self._admit(conversation, await self._identify(conversation), expected=rank)
            else:
                await self._introduce(conversation, rank)
        except HandshakeError as error:
            engine.fail(error)
        except Stranger as error:
            engine.fail(HandshakeError(f"{conversation.where} {error}"))
        except WireError as error:
            engine.fail(HandshakeError(f"{conversation.where} sent {error}"))
        except HungUp as error:
            await engine.session.suspect(diagnose(rank, error if error.__cause__ else None))

    @trio.lowlevel.enable_ki_protection
    async def _dial(self, rank: int, address: Address) -> None:
        attempt, who = self._attempt, self._attempt.name(rank)

        async def talk(conversation: Conversation, _: None) -> None:
            await self._introduce(conversation, rank)

        for tries in itertools.count():
            try:
                await attempt.dial(
                    who, address, no_introduction, talk, tries=tries, greet=self._native
                )
            except HandshakeError as error:
                self._first_tries[rank].set()
                return await self._give_up(error)
            finally:
                self._first_tries[rank].set()
            if rank in self._engine.peers:
                return
            await trio.sleep(attempt.pause(tries))

    async def _give_up(self, error: HandshakeError) -> None:
        """Let the other dials arrive first, so that each of those ranks learns what is wrong."""
        try:
            with trio.move_on_after(GRACE):
                for tried in self._first_tries.values():
                    await tried.wait()
        finally:
            self._engine.fail(error)

    async def _introduce(self, conversation: Conversation, rank: int) -> None:
        engine = self._engine
        if not self._native:
            await conversation.write(ts.MAGIC + ts.CLAIM.pack(engine.rank, engine.size))
            engine.attach(rank, conversation.hand_over(), None)
            return
        await conversation.send(self._attempt.hello())
        answer = await conversation.receive()
        if not isinstance(answer, Hello):
            return act_on_refusal(self._attempt, conversation, answer, rank)
        if answer.rank != rank:
            # Attached all the same, so that it hears why this rank leaves.
            if answer.rank not in engine.peers and 0 <= answer.rank < engine.rank:
                engine.attach(answer.rank, conversation.hand_over(), answer)
            raise HandshakeError(
                f"{self._attempt.name(engine.rank)} expected {conversation.where}, but found "
                f"{self._attempt.claimant(answer)}; "
                "every rank needs the same addresses, in rank order"
            )
        self._attempt.note(conversation.where, None)
        if rank not in engine.peers:
            engine.attach(rank, conversation.hand_over(), answer, conversation.round_trip)

    async def _identify(self, conversation: Conversation) -> Hello:
        if not self._native:
            rank, size = await conversation.read_ts_claim()
            return Hello(rank, size, self._attempt.identity, "", 0, 1, 1)
        message = await conversation.receive()
        if not isinstance(message, Hello) or message.attempt != self._attempt.identity:
            await conversation.send(TryLater("it belongs to another mesh, or another attempt"))
            raise Stranger("belongs to another mesh, or another attempt")
        return message

    async def _admit(
        self, conversation: Conversation, caller: Hello, expected: int | None = None
    ) -> None:
        attempt, own = self._attempt, self._attempt.hello()
        problem = check_claim(attempt, caller, self._claims.get(caller.rank))
        if problem is None and expected not in (None, caller.rank):
            problem = f"rank {own.rank}'s stream to rank {expected} leads to "
            problem += attempt.claimant(caller)
        if problem is not None:
            if not self._native:
                raise HandshakeError(problem)
            await refuse(conversation, problem)
        self._claims[caller.rank] = caller
        if self._native:
            try:
                await conversation.send(own)
            except HungUp:
                del self._claims[caller.rank]
                raise
        hello = caller if self._native else None
        self._engine.attach(caller.rank, conversation.hand_over(), hello, conversation.round_trip)
