"""The connections over which members hear each other's statuses.

A member dials each one that it wants to hear, and sends its own status to whoever dials it. So a
pair has two connections, and a status proves that its sender's address can be dialled. A dialler
writes nothing after its introduction, so the kernel's keepalive always covers what it hears.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Final

import attrs
import trio

from .._core import Address, Conversation, Endpoint, HandshakeError, HungUp, hooks, records
from .._text import printable
from .agreement import Agreement, delay_for
from .changes import logger
from .messages import (
    MAX_CONTACTS,
    MAX_MESSAGE,
    Introduction,
    Life,
    MemberStatus,
    address_of,
    read_introduction,
    read_status,
)

#: Signs of life that are sent within a listener's patience.
_BEATS: Final = 4
#: The most seconds between two of them. Some proxies close a connection that stays quiet.
_LONGEST_BEAT: Final = 60.0
#: A dial that has taken this many seconds begins again when that member calls.
_STALE_DIAL: Final = 0.5
#: The try from which the back-off starts after a loss. A member that restarts calls by itself, so
#: dialling any sooner would only slow the regroup.
_TRIES_AFTER_LOSS: Final = 4


@attrs.define(eq=False)
class _Contact:
    """An address that this member dials."""

    address: str
    #: Who last called from it, or was named there by another member.
    expected: Life = ""
    #: Who is heard there, and at which IP address.
    life: Life = ""
    host: str = ""
    #: Around the current try or pause, which a new caller may cut short from `stale_at` on.
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    stale_at: float = math.inf


@attrs.define(eq=False)
class _Listener:
    """A member that hears this one."""

    life: Life
    scope: trio.CancelScope
    #: The last status that was given to its connection, and the last that was written in full.
    knows: MemberStatus | None = None
    written: MemberStatus | None = None
    next_message: hooks.RoutineTimer = attrs.Factory(hooks.RoutineTimer)


class Contacts:
    """Keeps what an agreement hears up to date, and sends its status.

    `changed` is called with the seconds within which the agreement should take its next step.
    Nothing that another side sends raises here. It goes into the endpoint's notes, and into
    `disputes` if that side is a voter which this member cannot work with.
    """

    def __init__(
        self,
        own: Introduction,
        endpoint: Endpoint,
        agreement: Agreement,
        changed: Callable[[float], None],
    ) -> None:
        self._own, self._endpoint, self._agreement = own, endpoint, agreement
        self._changed = changed
        #: By voter: since when it and this member have disagreed, and on what.
        self.disputes: dict[str, tuple[float, str]] = {}
        self._logged: set[str] = set()
        self._status = agreement.status
        self._encoded: bytes | None = None
        self._listeners: list[_Listener] = []
        self._flushing = trio.lowlevel.ParkingLot()
        self._contacts: dict[str, _Contact] = {}
        self._nursery: trio.Nursery
        endpoint.on_dispute = self._log_dispute

    def start(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        nursery.start_soon(self._endpoint.serve, self._introduce, self._speak, name="team: accept")
        for voter in self._own.voters:
            self._contact(voter)

    def publish(self) -> None:
        if self._status is self._agreement.status:
            return
        self._status, self._encoded, now = self._agreement.status, None, trio.current_time()
        for listener in self._listeners:
            if listener.knows is not None:
                delay = delay_for(listener.knows, self._status, listener.life)
                listener.next_message.ring_by(now + delay)

    async def flush(self) -> None:
        """Wait until the published status has been written to every listener."""
        for listener in self._listeners:
            listener.next_message.ring_by(-math.inf)
        while any(listener.written is not self._status for listener in self._listeners):
            await self._flushing.park()

    def host_of(self, life: Life) -> str:
        """Where a member that is heard was reached. Its name may resolve otherwise by now."""
        return self._contacts[address_of(life)].host

    # Hearing

    def _contact(self, address: str) -> _Contact | None:
        is_new = address not in self._contacts and address != address_of(self._own.life)
        if is_new and len(self._contacts) < MAX_CONTACTS:
            contact = self._contacts[address] = _Contact(address)
            self._nursery.start_soon(self._keep_dialling, contact, name=f"team: hear {address}")
        return self._contacts.get(address)

    def _expect(self, life: Life, *, has_called: bool) -> None:
        contact = self._contact(address_of(life))
        if contact is not None:
            contact.expected = life
            # Whatever the dialler waits for is from before that member was there to be reached.
            if has_called and contact.life != life and trio.current_time() >= contact.stale_at:
                contact.scope.cancel()

    def _is_wanted(self, contact: _Contact) -> bool:
        return (
            contact.address in self._own.voters
            or any(address_of(one.life) == contact.address for one in self._listeners)
            or any(contact.expected in one.hears for one in self._agreement.heard.values())
        )

    @trio.lowlevel.enable_ki_protection
    async def _keep_dialling(self, contact: _Contact) -> None:
        tries = 0
        while self._is_wanted(contact):
            began = trio.current_time()
            contact.scope, contact.stale_at = trio.CancelScope(), began + _STALE_DIAL
            with contact.scope:
                if await self._dial(contact, tries):
                    tries, began = _TRIES_AFTER_LOSS, trio.current_time()
                contact.stale_at = began
                await trio.sleep_until(began + self._endpoint.pause(tries))
                tries += 1
        del self._contacts[contact.address]
        # Take up any that called when there was no room.
        for listener in reversed(self._listeners):
            self._expect(listener.life, has_called=False)

    async def _dial(self, contact: _Contact, tries: int) -> bool:
        """Hear the member at this address until the connection ends. False if none answered."""
        who, hear = contact.address, functools.partial(self._hear, contact)
        # The kernel redials a silent host ever more rarely, and a voter whose host has rebooted
        # must be found within `GATHERING_TIME`. Only a few tries allow for a longer round trip.
        connect_within = _STALE_DIAL if tries % 8 < 7 else 4 * _STALE_DIAL
        try:
            address = Address.parse(who, "an address")
            return await self._endpoint.dial(
                who, address, self._introduce, hear, tries=tries, connect_within=connect_within
            )
        except HandshakeError as error:
            self._log_dispute(error)
            # A founding needs only the voters, so nobody else may end one.
            if who in self._own.voters and who not in self.disputes:
                self.disputes[who] = (trio.current_time(), error.reason)
                self._changed(0)
            return False

    async def _hear(self, contact: _Contact, talk: Conversation, other: Introduction) -> None:
        agreement, patience = self._agreement, self._endpoint.settings.unresponsive or math.inf
        self._check_identity(other, contact.address)
        contact.life, contact.expected, contact.host = other.life, other.life, talk.host
        self.disputes.pop(contact.address, None)
        try:
            while True:
                with trio.move_on_after(patience) as silence:
                    body = await talk.receive_bytes(MAX_MESSAGE)
                if silence.cancelled_caught:
                    raise HungUp(f"it was silent for Settings.unresponsive, of {patience:g} s")
                if body:
                    self._take(read_status(body, other.life))
        finally:
            contact.life = ""
            agreement.lose(other.life)
            self._changed(0)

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

    def _take(self, status: MemberStatus) -> None:
        known = self._agreement.heard.get(status.life)
        self._agreement.hear(status)
        for life in status.hears - self._agreement.heard.keys():
            self._expect(life, has_called=False)
        self._changed(0 if known is None else delay_for(known, status, self._own.life))

    # Being heard

    async def _speak(self, talk: Conversation, other: Introduction) -> None:
        # One life may have two connections, when some name leads it here by mistake.
        for oldest in self._listeners[: 1 - 2 * MAX_CONTACTS]:
            oldest.scope.cancel()
        async with trio.open_nursery() as nursery:
            self._listeners.append(listener := _Listener(other.life, nursery.cancel_scope))
            self._expect(other.life, has_called=True)
            nursery.start_soon(self._send_statuses, talk, listener, other)
            try:
                await talk.wait_for_hang_up()
            finally:
                self._listeners.remove(listener)
                self._flushing.unpark_all()
                nursery.cancel_scope.cancel()
                # Only this ends a write under TLS to a listener that has stopped reading.
                await talk.close()

    @trio.lowlevel.enable_ki_protection
    async def _send_statuses(self, talk: Conversation, to: _Listener, other: Introduction) -> None:
        beat = min(max(other.patience / 1000 / _BEATS, 0.01), _LONGEST_BEAT)
        with contextlib.suppress(HungUp):
            while True:
                self._encoded = self._encoded or records.dumps(self._status)
                message = b"" if to.knows is self._status else self._encoded
                # Before the write, during which there may be more to publish.
                to.knows = self._status
                to.next_message.set(trio.current_time() + beat)
                await talk.send_bytes(message)
                to.written = to.knows
                self._flushing.unpark_all()
                await to.next_message.wait()

    # Both sides

    async def _introduce(self, talk: Conversation) -> Introduction:
        # Each speaks before it checks, so that both can name what they disagree on.
        # It signs, or a stranger at a dead member's address could relay the handshake to a live
        # member, and then introduce itself as the dead one.
        await talk.send_signed(records.dumps(self._own))
        ours, theirs = self._own, read_introduction(await talk.receive_signed(MAX_MESSAGE))
        for what, our, their in [
            ("speaks the team protocol's version", ours.version, theirs.version),
            ("has the name", ours.name, theirs.name),
            ("has the voters", sorted(ours.voters), sorted(theirs.voters)),
            ("keeps its state", _where(ours), _where(theirs)),
        ]:
            if our != their:
                raise HandshakeError(
                    f"{address_of(theirs.life)} {what} {their!r}, but {address_of(ours.life)} "
                    f"{what} {our!r}; every member of a team needs the same"
                )
        return theirs

    def _log_dispute(self, error: HandshakeError) -> None:
        if error.reason not in self._logged and len(self._logged) < MAX_CONTACTS:
            self._logged.add(error.reason)
            logger.warning("%s: %s", address_of(self._own.life), printable(error.reason))


def _where(member: Introduction) -> str:
    return "on disk" if member.durable else "in memory"
