"""The connections over which members hear each other's statuses.

A member dials each one that it wants to hear, and sends its own status to whoever dials it. So a
pair has two connections, and a status proves that its sender's address can be dialled. A dialler
writes nothing after its introduction, so the kernel's keepalive always covers what it hears.
"""

import contextlib
import math
import struct
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Final, TypeVar

import attrs
import trio

from .._core import (
    Address,
    Contexts,
    Conversation,
    HandshakeError,
    HungUp,
    Settings,
    Stranger,
    WireError,
    guard,
    is_literal,
    open_stream,
    parse_address,
    records,
    resolve,
)
from .._text import printable
from .agreement import Agreement
from .changes import logger
from .messages import (
    MAX_CONTACTS,
    MAX_MESSAGE,
    Introduction,
    Life,
    Status,
    address_of,
    read_introduction,
    read_status,
)

T = TypeVar("T")

#: Seconds that the other side has for each answer in a handshake.
HANDSHAKE_TIME: Final = 10.0
#: Callers that may be in their handshake at once. The oldest makes room for the next.
MAX_HANDSHAKES: Final = MAX_CONTACTS
#: Seconds for which a status that nobody waits for is held back, to go with the next.
UNHURRIED: Final = 0.25
_FIRST_PAUSE: Final = 0.01
_LONGEST_PAUSE: Final = 0.5
#: Signs of life that are sent within a listener's patience.
_BEATS: Final = 4
_NOTES_KEPT: Final = 16
_LENGTH: Final = struct.Struct("<I")


@attrs.define(eq=False)
class _Contact:
    """An address that this member dials."""

    address: Address
    #: Who last called from it.
    caller: Life | None = None
    #: Who is heard there, and at which IP address.
    life: Life | None = None
    host: str = ""
    #: Around the current try or pause, which a new caller may cut short from `stale_at` on.
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    stale_at: float = math.inf


@attrs.define(eq=False)
class _Listener:
    """A member that hears this one."""

    life: Life
    knows: Status | None = None
    #: Its deadline is when the next message is due.
    pause: trio.CancelScope = attrs.Factory(trio.CancelScope)


class Contacts:
    """Keeps what an agreement hears up to date, calling `changed` each time, and sends its status.

    Nothing that another side sends raises here. It goes into `notes`, and into `disputes` if that
    side is a voter which this member cannot work with.

    Like a mesh's, these tasks outlive a cancelled block, to say its last words. `stop` ends them.
    """

    def __init__(
        self,
        own: Introduction,
        settings: Settings,
        tls: Contexts | None,
        agreement: Agreement,
        changed: Callable[[], None],
    ) -> None:
        self._own, self._settings, self._tls = own, settings, tls
        self._agreement, self._heard, self._changed = agreement, agreement.heard, changed
        #: The latest trouble with each address or caller.
        self.notes: dict[str, str] = {}
        #: By voter: since when it and this member have disagreed, and on what.
        self.disputes: dict[str, tuple[float, str]] = {}
        self._logged: set[str] = set()
        self._status = Status(own.life)
        self._encoded: bytes | None = None
        self._listeners: dict[_Listener, None] = {}
        self._contacts: dict[str, _Contact] = {}
        self._handshakes: dict[Conversation, trio.CancelScope] = {}
        self._callers: dict[Life, trio.CancelScope] = {}
        self._nursery: trio.Nursery
        self._tasks: set[trio.CancelScope] = set()
        self._is_stopped = False

    def start(self, nursery: trio.Nursery, sock: trio.socket.SocketType) -> None:
        self._nursery = nursery
        self._spawn("accept", self._accept, sock)
        for voter in self._own.voters:
            self._contact(voter)

    def stop(self) -> None:
        self._is_stopped = True
        for scope in self._tasks:
            scope.cancel()

    def _spawn(self, name: str, task: Callable[[T], Awaitable[None]], argument: T) -> None:
        @trio.lowlevel.enable_ki_protection
        async def run() -> None:
            with trio.CancelScope(shield=True) as scope:
                self._tasks.add(scope)
                # It runs even so, since it may have a socket to close.
                if self._is_stopped:
                    scope.cancel()
                try:
                    await task(argument)
                finally:
                    self._tasks.remove(scope)

        self._nursery.start_soon(run, name=f"team: {name}")

    def publish(self) -> None:
        if self._status is self._agreement.status:
            return
        self._status, self._encoded = self._agreement.status, None
        for listener in self._listeners:
            if listener.knows is None or self._agreement.is_urgent(listener.knows, listener.life):
                listener.pause.cancel()
            elif listener.pause.deadline > (due := trio.current_time() + UNHURRIED):
                listener.pause.deadline = due

    def host_of(self, life: Life) -> str:
        """Where a member that is heard was reached. Its name may resolve otherwise by now."""
        contact = self._contacts[address_of(life)]
        return contact.address.host if is_literal(contact.address.host) else contact.host

    # Hearing

    def _contact(self, address: str) -> _Contact | None:
        is_new = address not in self._contacts and address != address_of(self._own.life)
        if is_new and len(self._contacts) < MAX_CONTACTS:
            contact = self._contacts[address] = _Contact(parse_address(address, "an address"))
            self._spawn(f"hear {address}", self._keep_dialling, contact)
        return self._contacts.get(address)

    def _is_wanted(self, contact: _Contact) -> bool:
        address = str(contact.address)
        return (
            address in self._own.voters
            or contact.caller in self._callers
            or any(address in map(address_of, status.reach) for status in self._heard.values())
        )

    async def _keep_dialling(self, contact: _Contact) -> None:
        pause = _FIRST_PAUSE
        while self._is_wanted(contact):
            began = trio.current_time()
            contact.scope, contact.stale_at = trio.CancelScope(), began + _LONGEST_PAUSE
            with contact.scope:
                was_heard = await self._dial(contact)
                if was_heard and trio.current_time() > began + _LONGEST_PAUSE:
                    pause = _FIRST_PAUSE
                contact.stale_at = began
                await trio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        del self._contacts[str(contact.address)]
        self._fill_vacancy()

    def _fill_vacancy(self) -> None:
        """Take up those that called, or were named, when there was no room."""
        for life in reversed(self._callers):
            if address_of(life) not in self._contacts:
                self._call_back(life)
        for status in self._heard.values():
            for life in status.reach:
                self._contact(address_of(life))

    async def _dial(self, contact: _Contact) -> bool:
        """Try each of the host's addresses once, and hear the first member to answer to its end."""
        key = str(contact.address)
        try:
            targets = await resolve(contact.address)
        except OSError as error:
            self._note(key, f"{key}: {error}")
            return False
        for family, target in targets:
            if key not in self.notes:
                self._note(key, f"{key}: no answer")
            try:
                await self._hear(contact, family, target, HANDSHAKE_TIME / len(targets))
            except HandshakeError as error:
                self._dispute(key, str(error))
            except (OSError, HungUp, WireError) as error:
                self._note(key, f"{key}: {'it sent ' * isinstance(error, WireError)}{error}")
            finally:
                life, contact.life = contact.life, None
                if life is not None and self._heard.pop(life, None) is not None:
                    self._changed()
            if life is not None:
                return True
        return False

    async def _hear(self, contact: _Contact, family: int, target: Any, patience: float) -> None:
        key, settings = str(contact.address), self._settings
        with trio.move_on_after(patience) as connecting:
            stream = await open_stream(family, target)
        if connecting.cancelled_caught:
            raise HungUp("no answer")
        guard(stream, settings.liveness)
        conversation = Conversation(stream, f"the member at {key}")
        try:
            with conversation.patience(HANDSHAKE_TIME) as greeting:
                await conversation.greet(settings.secret, self._tls)
                other = await self._introduce(conversation)
            if greeting.cancelled_caught:
                raise HungUp("it accepts connections, but does not answer")
            self._check_identity(other, key)
            contact.life, contact.host = other.life, conversation.hosts()[1]
            self.notes.pop(key, None)
            self.disputes.pop(key, None)
            while True:
                with trio.move_on_after(settings.unresponsive) as silence:
                    body = await _receive(conversation)
                if silence.cancelled_caught:
                    raise HungUp(f"it has not answered for {settings.unresponsive:g} s")
                if body:
                    self._take(read_status(body, other.life))
        finally:
            await conversation.close()

    def _check_identity(self, other: Introduction, dialled: str) -> None:
        found = address_of(other.life)
        if other.life == self._own.life:
            raise HandshakeError(
                f"{dialled} leads to this member, whose address is given as {found}; "
                "spell each address in the same way everywhere"
            )
        if found != dialled:
            # Not a dispute: a name may for a while resolve to what is now another pod's address.
            raise HungUp(f"the member there has the address {found}")

    def _take(self, status: Status) -> None:
        before = self._heard.get(status.life)
        self._heard[status.life] = status
        if before is None or before.reach != status.reach:
            for life in status.reach:
                self._contact(address_of(life))
        self._changed()

    # Being heard

    async def _accept(self, sock: trio.socket.SocketType) -> None:
        listener = trio.SocketListener(sock)
        while True:
            try:
                stream = await listener.accept()
            except OSError as error:
                # Such as a lack of descriptors, which need not end a generation that runs well.
                self._note("accept", f"this member could not accept a connection: {error}")
                await trio.sleep(_LONGEST_PAUSE)
            else:
                self._spawn("be heard", self._receive_caller, stream)

    async def _receive_caller(self, stream: trio.SocketStream) -> None:
        guard(stream, self._settings.liveness)
        conversation = Conversation(stream, "a caller")
        try:
            conversation.where = f"a caller from {conversation.hosts()[1]}"
            with (
                conversation.patience(HANDSHAKE_TIME) as greeting,
                _one_of(self._handshakes, conversation, greeting, MAX_HANDSHAKES),
            ):
                await conversation.answer(self._settings.secret, self._tls)
                other = await self._introduce(conversation)
            if not greeting.cancelled_caught:
                await self._speak(conversation, other)
        except HandshakeError as error:
            self._dispute(conversation.where, str(error))
        except (Stranger, WireError) as error:
            what = f"it {'sent ' * isinstance(error, WireError)}{error}"
            self._note(conversation.where, f"{conversation.where} was turned away: {what}")
        except HungUp:
            pass
        finally:
            await conversation.close()

    async def _speak(self, conversation: Conversation, other: Introduction) -> None:
        async with trio.open_nursery() as nursery:
            with _one_of(self._callers, other.life, nursery.cancel_scope, 2 * MAX_CONTACTS):
                self._call_back(other.life)
                nursery.start_soon(self._send_statuses, conversation, other)
                try:
                    await conversation.wait_for_hang_up()
                finally:
                    # Only this ends a write under TLS to a listener that has stopped reading.
                    await conversation.close()
            nursery.cancel_scope.cancel()

    def _call_back(self, life: Life) -> None:
        contact = self._contact(address_of(life))
        if contact is not None and contact.caller != life:
            contact.caller = life
            # Whatever the dialler waits for, it is from before this start of that member.
            if contact.life != life and trio.current_time() >= contact.stale_at:
                contact.scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _send_statuses(self, conversation: Conversation, other: Introduction) -> None:
        beat = max(other.patience / 1000 / _BEATS, _FIRST_PAUSE) if other.patience else math.inf
        listener = _Listener(other.life)
        self._listeners[listener] = None
        try:
            while True:
                if self._encoded is None:
                    self._encoded = _framed(records.dumps(self._status))
                message = _framed(b"") if listener.knows is self._status else self._encoded
                # Before the write, during which there may be more to publish.
                listener.knows = self._status
                listener.pause = trio.CancelScope(deadline=trio.current_time() + beat)
                await conversation.write(message)
                with listener.pause:
                    await trio.sleep_forever()
        except HungUp:
            pass
        finally:
            del self._listeners[listener]

    # Both sides

    async def _introduce(self, conversation: Conversation) -> Introduction:
        # Each speaks before it checks, so that both can name what they disagree on.
        await conversation.write(_framed(records.dumps(self._own)))
        ours, theirs = self._own, read_introduction(await _receive(conversation))
        for what, our, their in [
            ("speaks the team protocol's version", ours.version, theirs.version),
            ("has the name", ours.name, theirs.name),
            ("has the voters", sorted(ours.voters), sorted(theirs.voters)),
        ]:
            if our != their:
                raise HandshakeError(
                    f"{address_of(theirs.life)} {what} {their!r}, but {address_of(ours.life)} "
                    f"{what} {our!r}; every member of a team needs the same"
                )
        return theirs

    def _note(self, key: str, text: str) -> None:
        self.notes.pop(key, None)
        self.notes[key] = printable(text[:500])
        if len(self.notes) > _NOTES_KEPT:
            del self.notes[next(iter(self.notes))]

    def _dispute(self, key: str, reason: str) -> None:
        self._note(key, reason)
        if reason not in self._logged and len(self._logged) < MAX_CONTACTS:
            self._logged.add(reason)
            logger.warning("%s: %s", address_of(self._own.life), printable(reason))
        # A founding needs nobody else, so nobody else may end one.
        if key in self._own.voters and key not in self.disputes:
            self.disputes[key] = (trio.current_time(), reason)
            self._changed()


@contextlib.contextmanager
def _one_of(
    scopes: dict[T, trio.CancelScope], key: T, scope: trio.CancelScope, most: int
) -> Iterator[None]:
    """Be among at most `most`, at the cost of one with the same key, or else of the oldest."""
    if key in scopes or len(scopes) >= most:
        scopes.pop(key if key in scopes else next(iter(scopes))).cancel()
    scopes[key] = scope
    try:
        yield
    finally:
        if scopes.get(key) is scope:
            del scopes[key]


def _framed(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


async def _receive(conversation: Conversation) -> bytes:
    (length,) = _LENGTH.unpack(await conversation.read(_LENGTH.size))
    if length > MAX_MESSAGE:
        raise WireError(f"a message of {length} bytes, over the limit of {MAX_MESSAGE}")
    return await conversation.read(length)
