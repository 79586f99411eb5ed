"""One rank's attempt to form a mesh: its deadline, what went wrong, and dialling and accepting."""

import contextlib
import errno
import itertools
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from typing import Any, Final, TypeVar

import trio

from ..engine.engine import Engine
from ..engine.session import logger
from ..errors import ConnectTimeout, HandshakeError, TransportError
from ..links.streams import guard
from ..wire.hello import Hello
from ..wire.limits import WireError
from .address import Address, is_loopback
from .conversation import Conversation, HungUp, Stranger
from .listener import host_of, open_stream, resolve
from .tls import Contexts

T = TypeVar("T")

#: Seconds that either side of a handshake has for each answer.
HANDSHAKE_TIME: Final = 10.0
#: The same, once that has proved too short.
_SLOW_HANDSHAKE_TIME: Final = 60.0
#: Callers that may be in their handshake at once, beyond one for each rank.
SPARE_HANDSHAKES: Final = 64
_DETAILS_KEPT: Final = 16


class Attempt:
    """Invariants:

    - Every connection that it makes or accepts goes to the engine, or is closed by `close`.
    - A caller that has not proved the secret and TLS, where they are set, cannot fail the engine.
    - What strangers can make it hold is bounded: in number, in time, and in the details kept.
    - Its tasks are protected from Ctrl-C, which therefore arrives only where the caller awaits.
    """

    def __init__(self, engine: Engine, timeout: float, tls: Contexts | None = None) -> None:
        self.engine = engine
        self.deadline = trio.current_time() + timeout
        #: Shared by the ranks that met at one rendezvous. Empty without one.
        self.identity = ""
        #: The settings' secret, or else one that came through a store.
        self.secret = engine.settings.secret
        self.tls = tls
        #: Whether the log has been told that strangers could join.
        self.warned = False
        self._details: dict[Hashable, str] = {}
        self._handshakes: dict[trio.CancelScope, None] = {}
        self._conversations: set[Conversation] = set()
        self._patience = HANDSHAKE_TIME

    def close(self) -> None:
        """Close what the engine has not got. It does not await, so Ctrl-C cannot cut it short."""
        for conversation in list(self._conversations):
            self.drop(conversation)

    def drop(self, conversation: Conversation) -> None:
        self._conversations.discard(conversation)
        if not conversation.handed_over:
            conversation.socket.close()

    def _converse(self, stream: trio.SocketStream, where: str) -> Conversation:
        guard(stream, self.engine.settings.liveness)
        conversation = Conversation(stream, where)
        self._conversations.add(conversation)
        return conversation

    def hello(self) -> Hello:
        engine, settings = self.engine, self.engine.settings
        host, pid = engine.places[engine.rank]
        limits = (settings.window, settings.max_payload)
        return Hello(engine.rank, engine.size, self.identity, host, pid, *limits, engine.features)

    def note(self, key: Hashable, detail: str | None) -> None:
        """Keep the latest word on `key` for a `ConnectTimeout`, or with None forget it."""
        self._details.pop(key, None)
        if detail is not None:
            self._details[key] = detail[:500]
        if len(self._details) > _DETAILS_KEPT:
            del self._details[next(iter(self._details))]

    def timed_out(self, missing: Iterable[int]) -> ConnectTimeout:
        return ConnectTimeout(tuple(sorted(missing)), tuple(self._details.values()))

    def fail_for(self, error: OSError) -> None:
        reason = error.strerror or str(error)
        if _out_of_descriptors(error) and hasattr(os, "sysconf"):
            # Not the resource module, since importing it would take a descriptor.
            limit = os.sysconf("SC_OPEN_MAX")
            reason = (
                f"rank {self.engine.rank} ran out of file descriptors ({reason}): the limit, "
                f"RLIMIT_NOFILE, is {limit}, and a mesh of {self.engine.size} needs one for each "
                "rank; raise it with `ulimit -n`"
            )
        cause = TransportError(reason)
        cause.__cause__ = error
        self.engine.fail(cause)

    def warn_if_exposed(self, sock: trio.socket.SocketType) -> None:
        where = Address(*sock.getsockname()[:2])
        guarded = self.engine.settings.secret is not None or self.tls is not None
        if not guarded and not is_loopback(where.host) and not self.warned:
            self.warned = True
            logger.warning(
                "rank %d listens on %s with no secret, so whoever can reach %s can join the mesh; "
                "set Settings.secret or, for join_mesh, TRIO_COLLECTIVE_SECRET",
                self.engine.rank,
                where,
                "it" if self.secret is None else "the store",
            )

    # Dialling

    @contextlib.asynccontextmanager
    async def dial(
        self, who: str, address: Address, tries: int, *, greet: bool
    ) -> AsyncIterator[Conversation | None]:
        """Try each of the host's addresses once. Yields None, having noted why, if all fail."""
        conversation, where = None, f"{who} at {address}"
        try:
            targets = await resolve(address)
        except OSError as error:
            targets = []
            self._dial_failed(who, where, error)
        # One that is silent must not keep the others waiting for long.
        limit = math.inf if len(targets) == 1 else 2.0 ** min(tries, 9)
        for family, target in targets:
            # A try that the deadline cuts short says less than the one before it.
            if who not in self._details:
                self.note(who, f"{where}: no answer")
            try:
                # Most tries are short: the kernel redials a silent host ever more rarely.
                patience = min(limit, self._patience if tries % 3 == 2 else HANDSHAKE_TIME)
                if conversation := await self._connect(where, family, target, patience, greet):
                    self.note(who, None)
                    break
                if patience >= HANDSHAKE_TIME:
                    self._patience = _SLOW_HANDSHAKE_TIME
                self.note(who, f"{where}: no answer")
            except (OSError, HungUp, WireError) as error:
                self._dial_failed(who, where, error)
        try:
            yield conversation
            if conversation is not None and conversation.handed_over:
                self.note(where, None)
        except (HungUp, WireError) as error:
            self._dial_failed(where, where, error)
        finally:
            if conversation is not None:
                self.drop(conversation)

    async def _connect(
        self, where: str, family: int, target: Any, patience: float, greet: bool
    ) -> Conversation | None:
        """None if some answer took longer than `patience`."""
        with trio.move_on_after(patience) as timeout:
            conversation = self._converse(await open_stream(family, target), where)
        if timeout.cancelled_caught:
            return None
        with contextlib.ExitStack() as failing, conversation.patience(patience):
            failing.callback(self.drop, conversation)
            if greet:
                borrowed = self.secret != self.engine.settings.secret
                await conversation.greet(self.secret, self.tls, stale=borrowed)
            failing.pop_all()
            return conversation
        return None

    def _dial_failed(self, key: str, where: str, error: Exception) -> None:
        if isinstance(error, OSError) and _out_of_descriptors(error):
            self.fail_for(error)
        reason = f"it sent {error}" if isinstance(error, WireError) else error
        self.note(key, f"{where}: {reason}")

    # Accepting

    @trio.lowlevel.enable_ki_protection
    async def serve(
        self,
        sock: trio.socket.SocketType,
        identify: Callable[[Conversation], Awaitable[T]],
        admit: Callable[[Conversation, T], Awaitable[None]],
    ) -> None:
        """Accept callers until cancelled. `identify` is bounded in time and number.

        A connection is closed when `admit` ends, unless it is handed over or kept.
        """
        self.warn_if_exposed(sock)
        listener = trio.SocketListener(sock)
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    stream = await listener.accept()
                except OSError as error:
                    self.fail_for(error)
                    return
                try:
                    host = host_of(stream.socket.getpeername())
                except OSError:
                    host = "an unknown host"
                conversation = self._converse(stream, f"a caller from {host}")
                place = trio.CancelScope()
                self._handshakes[place] = None
                if len(self._handshakes) > self.engine.size + SPARE_HANDSHAKES:
                    # The oldest goes, so that silent callers cannot keep the ranks out.
                    oldest = next(iter(self._handshakes))
                    del self._handshakes[oldest]
                    oldest.cancel()
                nursery.start_soon(self._receive_caller, conversation, place, identify, admit)

    @trio.lowlevel.enable_ki_protection
    async def _receive_caller(
        self,
        conversation: Conversation,
        place: trio.CancelScope,
        identify: Callable[[Conversation], Awaitable[T]],
        admit: Callable[[Conversation, T], Awaitable[None]],
    ) -> None:
        try:
            try:
                with place, conversation.patience(self._patience) as timeout:
                    claim = await identify(conversation)
            finally:
                self._handshakes.pop(place, None)
            if timeout.cancelled_caught:
                self._patience = _SLOW_HANDSHAKE_TIME
            elif not place.cancelled_caught:
                await admit(conversation, claim)
        except HandshakeError as error:
            self.engine.fail(error)
        except Stranger as error:
            detail = f"{conversation.where} was turned away: it {error}"
            self.note(detail, detail)
        except WireError as error:
            self.note("stray", f"{conversation.where} was turned away: it sent {error}")
        except HungUp:
            pass
        finally:
            if not conversation.kept:
                self.drop(conversation)


def pauses() -> Iterator[tuple[int, float]]:
    """Each try's number, and the seconds to wait if it fails."""
    return ((tries, min(0.01 * 2 ** min(tries, 9), 0.5)) for tries in itertools.count())


def _out_of_descriptors(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)
