"""Dials and accepts authenticated connections, for a mesh that is forming and for a team.

A connection goes through the same steps on either side. First come TLS, the version and the
secret. Then the owner's `introduce` finds out who is there. Up to this point the other side may
be anyone, so each of its answers has a time limit, and only so many callers are served at once.
Last, the owner's `talk` has the connection for as long as it likes.

Most failures are normal while processes start, so they are not raised. The latest are kept in
`notes`, from which the owner explains a long wait.
"""

import errno
import math
from collections.abc import Awaitable, Callable, Hashable
from typing import Final, TypeVar

import trio

from ..._text import printable
from ..errors import HandshakeError
from ..links.streams import guard
from ..wire.limits import WireError
from .address import Address, is_literal
from .conversation import Conversation, HungUp, Stranger
from .credentials import Credentials
from .listener import host_of, open_stream, resolve

T = TypeVar("T")
Introduce = Callable[[Conversation], Awaitable[T]]
Talk = Callable[[Conversation, T], Awaitable[object]]

#: Seconds that either side of a handshake has for each answer.
HANDSHAKE_TIME: Final = 10.0
#: The same, once that has proved too short.
_SLOW_HANDSHAKE_TIME: Final = 60.0
#: Callers that may be in their handshake at once, beyond one for each expected peer.
SPARE_HANDSHAKES: Final = 64
_FIRST_PAUSE: Final = 0.01
_LONGEST_PAUSE: Final = 0.5
_NOTES_KEPT: Final = 16


class Connector:
    """Invariants:

    - Every connection that it makes or accepts is handed over, or is closed by `close`.
    - A caller that has not proved the credentials reaches neither `introduce` nor `on_dispute`.
    - What strangers can make it hold is bounded: in number, in time, and in the notes kept.
    - Its tasks are protected from Ctrl-C, which therefore arrives only where the owner awaits.
    """

    def __init__(self, credentials: Credentials, liveness: float, peers: int) -> None:
        self.credentials = credentials
        #: The latest trouble with each address or caller, oldest first.
        self.notes: dict[Hashable, str] = {}
        #: Told when a caller that has proved the credentials disagrees with this side.
        self.on_dispute: Callable[[HandshakeError], object] = lambda error: None
        #: Told when this process cannot accept a connection, or has no descriptor to make one.
        self.on_os_error: Callable[[OSError], object] = lambda error: None
        self._liveness, self._most_handshakes = liveness, peers + SPARE_HANDSHAKES
        self._handshakes: dict[trio.CancelScope, None] = {}
        self._conversations: set[Conversation] = set()
        self._patience = HANDSHAKE_TIME

    def close(self) -> None:
        """Close what was not handed over. This does not await, so Ctrl-C cannot cut it short."""
        for conversation in list(self._conversations):
            self.drop(conversation)

    def drop(self, conversation: Conversation) -> None:
        self._conversations.discard(conversation)
        if not conversation.handed_over:
            conversation.socket.close()

    def note(self, key: Hashable, text: str | None) -> None:
        """Keep the latest word on `key`, or with `None` forget it."""
        self.notes.pop(key, None)
        if text is not None:
            self.notes[key] = printable(text[:500])
        if len(self.notes) > _NOTES_KEPT:
            del self.notes[next(iter(self.notes))]

    @staticmethod
    def pause(tries: int) -> float:
        """The seconds to wait after a failure, given how many tries failed before it."""
        return min(_FIRST_PAUSE * 2.0 ** min(tries, 9), _LONGEST_PAUSE)

    def _converse(self, stream: trio.SocketStream, where: str, host: str) -> Conversation:
        guard(stream, self._liveness)
        conversation = Conversation(stream, where, host)
        self._conversations.add(conversation)
        return conversation

    # Dialling

    async def dial(
        self,
        who: str,
        address: Address,
        introduce: Introduce[T],
        talk: Talk[T],
        *,
        tries: int = 0,
        connect_within: float = math.inf,
        greet: bool = True,
    ) -> bool:
        """Try each of the host's addresses once, and talk to the first that introduces itself.

        Returns whether one did. `tries` counts the earlier rounds that failed. `connect_within`
        limits only the wait for TCP to connect. `greet=False` is for the Rust crate's wire.

        Raises:
            HandshakeError: if the two sides disagree, so that another try would do no better.
        """
        where = who if who == str(address) else f"{who} at {address}"
        try:
            targets = await resolve(address)
        except OSError as error:
            self._note_failure(who, where, error)
            return False
        # Most tries are short, since the kernel redials a silent host ever more rarely.
        patience = self._patience if tries % 3 == 2 else HANDSHAKE_TIME
        # An address that is silent must not keep the host's other addresses waiting for long.
        patience = min(patience, math.inf if len(targets) == 1 else 2.0 ** min(tries, 9))
        for family, target in targets:
            # If the owner's deadline cuts this try short, the last one's failure says more.
            if who not in self.notes:
                self.note(who, f"{where}: no answer")
            try:
                with trio.move_on_after(min(patience, connect_within)) as connecting:
                    stream = await open_stream(family, target)
            except OSError as error:
                self._note_failure(who, where, error)
                continue
            if connecting.cancelled_caught:
                self._note_silence(who, where, min(patience, connect_within))
                continue
            # A literal address is kept as it was given, since it may have an IPv6 zone.
            host = address.host if is_literal(address.host) else host_of(target)
            conversation = self._converse(stream, where, host)
            if await self._call(who, conversation, patience, introduce, talk, greet):
                return True
        return False

    async def _call(
        self,
        who: str,
        conversation: Conversation,
        patience: float,
        introduce: Introduce[T],
        talk: Talk[T],
        greet: bool,
    ) -> bool:
        introduced = False
        try:
            with conversation.patience(patience) as timeout:
                if greet:
                    await conversation.greet(*self.credentials)
                claim = await introduce(conversation)
            if timeout.cancelled_caught:
                self._note_silence(who, conversation.where, patience)
            else:
                introduced = True
                self.note(who, None)
                await talk(conversation, claim)
        except HandshakeError as error:
            self.note(who, str(error))
            raise
        except (HungUp, WireError) as error:
            self._note_failure(who, conversation.where, error)
        finally:
            self.drop(conversation)
        return introduced

    def _note_silence(self, who: str, where: str, patience: float) -> None:
        if patience >= HANDSHAKE_TIME:
            self._patience = _SLOW_HANDSHAKE_TIME
        self.note(who, f"{where}: no answer")

    def _note_failure(self, who: str, where: str, error: Exception) -> None:
        if isinstance(error, OSError) and out_of_descriptors(error):
            self.on_os_error(error)
        reason = f"it sent {error}" if isinstance(error, WireError) else error
        self.note(who, f"{where}: {reason}")

    # Accepting

    @trio.lowlevel.enable_ki_protection
    async def accept(
        self,
        sock: trio.socket.SocketType,
        introduce: Introduce[T],
        talk: Talk[T],
        *,
        greet: bool = True,
    ) -> None:
        """Serve callers until cancelled.

        A connection is closed when `talk` ends, unless it was handed over or marked as kept.
        """
        listener = trio.SocketListener(sock)
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    stream = await listener.accept()
                except OSError as error:
                    self.on_os_error(error)
                    self.note("accept", f"this process could not accept a connection: {error}")
                    await trio.sleep(_LONGEST_PAUSE)
                    continue
                try:
                    host = host_of(stream.socket.getpeername())
                except OSError:
                    host = "an unknown host"
                conversation = self._converse(stream, f"a caller from {host}", host)
                place = self._make_room()
                nursery.start_soon(self._serve_caller, conversation, place, introduce, talk, greet)

    def _make_room(self) -> trio.CancelScope:
        """The oldest handshake gives way, so that silent callers cannot keep the ranks out."""
        if len(self._handshakes) >= self._most_handshakes:
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.cancel()
        place = trio.CancelScope()
        self._handshakes[place] = None
        return place

    @trio.lowlevel.enable_ki_protection
    async def _serve_caller(
        self,
        conversation: Conversation,
        place: trio.CancelScope,
        introduce: Introduce[T],
        talk: Talk[T],
        greet: bool,
    ) -> None:
        try:
            try:
                with place, conversation.patience(self._patience) as timeout:
                    if greet:
                        await conversation.answer(*self.credentials)
                    claim = await introduce(conversation)
            finally:
                self._handshakes.pop(place, None)
            if timeout.cancelled_caught:
                self._patience = _SLOW_HANDSHAKE_TIME
            elif not place.cancelled_caught:
                await talk(conversation, claim)
        except HandshakeError as error:
            self.on_dispute(error)
            self.note(conversation.where, str(error))
        except Stranger as error:
            text = f"{conversation.where} was turned away: it {error}"
            self.note(text, text)
        except WireError as error:
            self.note("stray", f"{conversation.where} was turned away: it sent {error}")
        except HungUp:
            pass
        finally:
            if not conversation.kept:
                self.drop(conversation)


async def no_introduction(conversation: Conversation) -> None:
    """For a dialler whose first answer may be long in coming, and so belongs in `talk`."""


def out_of_descriptors(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)
