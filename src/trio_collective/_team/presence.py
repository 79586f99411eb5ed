"""Runs one member's agreement in real time, whatever the user's code is doing.

`react` takes the agreement's next step and publishes the status. A task of its own calls it after
each batch of news, and at each of the timers. The user's task waits here, and has no timers.
"""

import logging
import math
from collections.abc import Callable
from typing import Final

import trio

from .._core import CollectiveError, CollectiveErrorGroup, Endpoint, HandshakeError, NoQuorum
from .agreement import Agreement
from .changes import logger
from .contacts import Contacts
from .explaining import explain_wait
from .messages import GONE, OUTSIDE, STOPPED, WAITING, Introduction, Life, Proposal

#: Seconds for which a member that is to stop or leave goes on waiting, once no other is busy.
LINGER: Final = 10.0
#: Seconds for which even a member that is cancelled waits, to pass on a stop request.
_LAST_WORDS: Final = 1.0
#: Seconds in which a newcomer may find a team that works, after meeting a voter that disagrees.
_DISPUTE_TIME: Final = 1.0
#: Seconds after which a wait is first reported. It is again at `stall_warning`, and as it doubles.
_FIRST_REPORT: Final = 5.0


class Presence:
    def __init__(
        self,
        own: Introduction,
        endpoint: Endpoint,
        agreement: Agreement,
        reacted: Callable[[], None],
    ) -> None:
        self._endpoint, self._agreement, self._reacted = endpoint, agreement, reacted
        self.contacts = Contacts(own, endpoint, agreement, self.react_within)
        #: Any thread may set these two.
        self.asked_to_stop = self.asked_to_leave = False
        #: Why the last mesh did not form, if it did not.
        self.last_trouble = ""
        self.waiting_since: float | None = None
        self._deadline = self._linger_until = self._report_at = math.inf
        self._alarm = trio.CancelScope()
        self._sleepers = trio.lowlevel.ParkingLot()

    @trio.lowlevel.enable_ki_protection
    async def run(self, scope: trio.CancelScope) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                self.contacts.start(nursery)
                while True:
                    with trio.CancelScope() as self._alarm:
                        self.react()
                        await trio.sleep_forever()

    def react_within(self, seconds: float) -> None:
        self._alarm.deadline = min(self._alarm.deadline, trio.current_time() + seconds)
        if not seconds:
            self._alarm.cancel()

    @trio.lowlevel.enable_ki_protection
    def react(self) -> None:
        agreement, now = self._agreement, trio.current_time()
        if self.asked_to_stop:
            agreement.update(ending=STOPPED)
        if self.asked_to_leave:
            agreement.ask_to_leave()
        agreement.step(now)
        self.contacts.publish()

        is_to_end = self.asked_to_leave or agreement.status.ending
        if is_to_end and self.waiting_since is not None and not agreement.is_awaiting_members():
            self._linger_until = min(self._linger_until, now + LINGER)
        else:
            self._linger_until = math.inf
        if self.waiting_since is not None and now >= self._report_at:
            self._report(self.waiting_since, now)
        timers = (agreement.wake_at, self.gives_up_at, self._report_at, self._dispute()[0])
        self._alarm.deadline = min((at for at in timers if at > now), default=math.inf)
        self._sleepers.unpark_all()
        self._reacted()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._sleepers.park()

    # Waiting for a generation

    def start_waiting(self, limit: float) -> None:
        """Time a wait for a generation, which may last through several proposals."""
        self.waiting_since = now = trio.current_time()
        self._deadline = now + limit
        self._report_at = now + min(_FIRST_REPORT, self._endpoint.settings.stall_warning)

    def stop_waiting(self) -> None:
        self.waiting_since = None
        self._deadline = self._linger_until = self._report_at = math.inf

    @property
    def gives_up_at(self) -> float:
        return min(self._deadline, self._linger_until)

    async def invitation(self, port: int) -> tuple[Life, Proposal] | None:
        """Wait until a proposal names this member. None if its loop is over instead."""
        agreement = self._agreement
        agreement.update(phase=WAITING, port=port)
        try:
            self.react()
            while not agreement.may_go():
                now, status = trio.current_time(), agreement.status
                self._check_fit(now)
                if now >= self.gives_up_at:
                    if (self.asked_to_leave or status.ending) and not status.entering:
                        break
                    raise self._failure(self._explain())
                if (invitation := agreement.invitation()) is not None:
                    return invitation
                await self._sleepers.park()
            return None
        finally:
            # The others hear of this only if the caller awaits before it takes up the invitation.
            agreement.update(phase=OUTSIDE)
            self.react_within(0)

    def _report(self, since: float, now: float) -> None:
        """An early report is a warning only if the majority is lost, since a start may be slow."""
        status, stall_warning = self._agreement.status, self._endpoint.settings.stall_warning
        is_down = status.began and not status.leader and stall_warning < math.inf
        level = logging.WARNING if is_down or now >= since + stall_warning else logging.INFO
        self._report_at = since + max(2 * (now - since), stall_warning)
        text = "%s has waited %.0f s for a generation, %s"
        logger.log(level, text, status.address, now - since, self.describe())

    def _check_fit(self, now: float) -> None:
        due, reason = self._dispute()
        if now >= due:
            raise self._failure(HandshakeError(reason))
        if self._agreement.is_foreign():
            reason = "this member's directory belongs to another team than the one its voters run"
            raise self._failure(HandshakeError(reason))

    def _dispute(self) -> tuple[float, str]:
        """When to fail for a voter that disagrees, and why. It cannot end a team that works."""
        agreement, disputes = self._agreement, self.contacts.disputes
        if not disputes or agreement.status.began:
            return math.inf, ""
        if any(one.record.established for one in agreement.heard.values()):
            return math.inf, ""
        since, reason = min(disputes.values())
        return since + _DISPUTE_TIME, reason

    def describe(self) -> str:
        cause = self._explain()
        notes = "".join(f"\n  {note}" for note in getattr(cause, "__notes__", ()))
        return f"and can count on {len(cause.reached)} of {len(cause.voters)} voters{notes}"

    def _explain(self) -> NoQuorum:
        troubles = [self.last_trouble, *self._endpoint.notes.values()]
        if trio.current_time() >= self._linger_until:
            troubles.append("this member is to stop or leave, and so waits no longer")
        return explain_wait(self._agreement, troubles)

    def _failure(self, cause: CollectiveError) -> CollectiveErrorGroup:
        address = self._agreement.status.address
        return CollectiveErrorGroup(f"{address} could join no generation", [cause])

    # The end

    async def say_goodbye(self) -> None:
        """Make sure that the others know why this member goes, if it is by choice."""
        self._agreement.update(phase=GONE)
        self.react()
        status, others = self._agreement.status, self._agreement.companions
        with trio.CancelScope(deadline=trio.current_time() + _LAST_WORDS, shield=True):
            if status.ending or status.leaving:
                await self.contacts.flush()
            if status.ending:
                await self.wait_until(lambda: all(o.ending or o.phase == GONE for o in others()))

    async def outlast_the_team(self) -> None:
        """Stay until every loop has ended, or a new team at this address would catch the stop."""
        others = self._agreement.companions
        with trio.move_on_after(LINGER):
            await self.wait_until(lambda: all(o.phase == GONE or not o.ending for o in others()))
