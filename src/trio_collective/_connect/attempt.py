"""One rank's attempt to form a mesh: its deadline, what went wrong, and dialling and accepting."""

import errno
import itertools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Any, Final, TypeVar

import trio

from .._engine.core import Engine, logger
from .._engine.link import guard
from .._errors import ConnectTimeout, HandshakeError, TransportError
from .._wire.control import GiveUp
from .._wire.hello import Hello
from .._wire.limits import WireError
from .address import Address, is_loopback
from .conversation import Conversation, HungUp, Stranger
from .listener import allow_reuse, host_of, new_socket, resolve

T = TypeVar("T")

#: Seconds that a caller has to say who it is, and that a dialler waits for a greeting.
HANDSHAKE_TIME: Final = 10.0
#: Callers that may be in their handshake at once, beyond one for each rank.
SPARE_HANDSHAKES: Final = 64
_DETAILS_KEPT: Final = 16


class Attempt:
    def __init__(self, engine: Engine, timeout: float) -> None:
        self.engine = engine
        self.deadline = trio.current_time() + timeout
        #: Shared by the ranks that met at one rendezvous. Empty without one.
        self.identity = ""
        self._details: dict[Hashable, str] = {}
        self._handshakes: dict[trio.CancelScope, None] = {}
        self._warned = False
        engine.handlers[GiveUp] = self._on_give_up

    def hello(self) -> Hello:
        engine, settings = self.engine, self.engine.settings
        host, pid = engine.places[engine.rank]
        limits = (settings.window, settings.max_payload)
        return Hello(engine.rank, engine.size, self.identity, host[:255], pid, *limits)

    def note(self, key: Hashable, detail: str | None) -> None:
        """Keep the latest word on `key` for a `ConnectTimeout`, or with None forget it."""
        self._details.pop(key, None)
        if detail is not None:
            self._details[key] = detail[:500]
        if len(self._details) > _DETAILS_KEPT:
            del self._details[next(iter(self._details))]

    def timed_out(self, missing: Iterable[int]) -> ConnectTimeout:
        return ConnectTimeout(tuple(sorted(missing)), tuple(self._details.values()))

    def _on_give_up(self, *_: object) -> None:
        if unconnected := self.engine.unconnected():
            self.engine.fail(self.timed_out(unconnected))

    def fail_for(self, error: OSError) -> None:
        reason = error.strerror or str(error)
        if _out_of_descriptors(error):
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
        if self.engine.settings.secret is None and not is_loopback(where.host) and not self._warned:
            self._warned = True
            logger.warning(
                "rank %d listens on %s with no secret, so whoever can reach it can join the mesh; "
                "set Settings.secret or TRIO_COLLECTIVE_SECRET",
                self.engine.rank,
                where,
            )

    # Dialling

    @asynccontextmanager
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
        patience = (
            HANDSHAKE_TIME if len(targets) == 1 else min(2.0 ** min(tries, 9), HANDSHAKE_TIME)
        )
        for family, target in targets:
            # A try that the deadline cuts short says less than the one before it.
            if who not in self._details:
                self.note(who, f"{where}: no answer")
            try:
                with trio.move_on_after(patience):
                    conversation = await self._connect(where, family, target, greet)
                    self.note(who, None)
                    break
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
                await conversation.close()

    async def _connect(self, where: str, family: int, target: Any, greet: bool) -> Conversation:
        sock = new_socket(family)
        try:
            allow_reuse(sock)
            await sock.connect(target)
            if sock.getsockname() == sock.getpeername():
                # With no listener there, the kernel can connect a socket to itself.
                raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
            conversation = Conversation(trio.SocketStream(sock), where)
            guard(conversation.stream, self.engine.settings.liveness)
            if greet:
                await conversation.greet(self.engine.settings.secret)
        except BaseException:
            sock.close()
            raise
        return conversation

    def _dial_failed(self, key: str, where: str, error: Exception) -> None:
        if isinstance(error, OSError) and _out_of_descriptors(error):
            self.fail_for(error)
        reason = f"it sent {error}" if isinstance(error, WireError) else error
        self.note(key, f"{where}: {reason}")

    # Accepting

    async def serve(
        self,
        sock: trio.socket.SocketType,
        identify: Callable[[Conversation], Awaitable[T]],
        admit: Callable[[Conversation, T], Awaitable[None]],
    ) -> None:
        """Accept callers until cancelled. `identify` is bounded in time and number."""
        self.warn_if_exposed(sock)
        listener = trio.SocketListener(sock)
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    stream = await listener.accept()
                except OSError as error:
                    self.fail_for(error)
                    return
                guard(stream, self.engine.settings.liveness)
                scope = trio.move_on_after(HANDSHAKE_TIME)
                self._handshakes[scope] = None
                if len(self._handshakes) > self.engine.size + SPARE_HANDSHAKES:
                    # The oldest goes, so that silent callers cannot keep the ranks out.
                    oldest = next(iter(self._handshakes))
                    del self._handshakes[oldest]
                    oldest.cancel()
                nursery.start_soon(self._receive_caller, stream, scope, identify, admit)

    async def _receive_caller(
        self,
        stream: trio.SocketStream,
        scope: trio.CancelScope,
        identify: Callable[[Conversation], Awaitable[T]],
        admit: Callable[[Conversation, T], Awaitable[None]],
    ) -> None:
        try:
            host = host_of(stream.socket.getpeername())
        except OSError:
            host = "an unknown host"
        conversation = Conversation(stream, f"a caller from {host}")
        try:
            try:
                with scope:
                    claim = await identify(conversation)
            finally:
                self._handshakes.pop(scope, None)
            if not scope.cancelled_caught:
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
            await conversation.close()


def pauses() -> Iterator[tuple[int, float]]:
    """Each try's number, and the seconds to wait if it fails."""
    return ((tries, min(0.01 * 2 ** min(tries, 9), 0.5)) for tries in itertools.count())


def _out_of_descriptors(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)
