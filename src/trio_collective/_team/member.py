"""Carries out the agreement for one process: waits for each plan, and opens its mesh.

Invariants:
- `_react` follows every change, and is the only place where a status is published.
- The phase leaves INSIDE only once the mesh is closed, and becomes WAITING only in the user's task.
- A member that owes its user a generation does not say that it leaves until that has begun.
"""

import contextlib
import hmac
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Final

import attrs
import trio

from .._core import (
    Address,
    Bind,
    CollectiveError,
    CollectiveErrorGroup,
    ConnectTimeout,
    Contexts,
    HandshakeError,
    Mesh,
    NoQuorum,
    Settings,
    causes,
    listen_at,
    open_listening,
    protected_context,
    raise_unchanged,
)
from .._text import printable
from .agreement import Agreement
from .changes import LEFT, Change, interruption_in_disguise, logger, loss_in
from .contacts import Contacts
from .messages import INSIDE, OUTSIDE, WAITING, Introduction, Plan, address_of
from .state import Roster, State, Undecodable, wait_until_all_hold_it

#: Seconds for which one that goes waits for the others to know, unless a member is still busy.
LINGER: Final = 10.0
#: Seconds for which even one that is cancelled waits, to pass on a stop request or a failure.
_LAST_WORDS: Final = 1.0
#: Seconds in which a newcomer may find a team that works, after meeting a voter that disagrees.
_DISPUTE_TIME: Final = 1.0
#: A mesh has `liveness` in which to form, within these bounds.
_FORMING_TIME: Final = (5.0, 30.0)
#: A generation that fails sooner than this counts towards the backoff.
_STEADY: Final = 1.0
_FIRST_BACKOFF: Final = 0.02
_LONGEST_BACKOFF: Final = 2.0


@attrs.frozen
class Options:
    own: Introduction
    #: Where this member listens for each mesh.
    meshes: Bind
    timeout: float
    settings: Settings
    tls: Contexts | None


class Member:
    def __init__(self, options: Options, state: State) -> None:
        self._options, self.state, self.life = options, state, options.own.life
        self._agreement = agreement = Agreement(self.life, options.own.voters)
        self.contacts = Contacts(options.own, options.settings, options.tls, agreement, self._react)
        self._token = trio.lowlevel.current_trio_token()
        self._sleepers = trio.lowlevel.ParkingLot()
        # Set from any thread, and read by `_react`.
        self._asked_to_stop = self._asked_to_leave = False
        #: While a body runs: its mesh's own `request_stop`.
        self.stop_mesh: Callable[[], None] | None = None
        #: While a mesh forms: cancelled if it cannot.
        self._forming: trio.CancelScope | None = None
        self._listener: trio.socket.SocketType | None = None
        self._owes_generation = self._has_left = self._is_closed = False
        self._failure_was_raised = False
        self._backoff = 0.0
        self._pause_until = self._rest_until = -math.inf
        self._last_trouble: str | None = None

    # From any thread

    @property
    def stop_requested(self) -> bool:
        return self._asked_to_stop or self._agreement.status.stopping

    def request_stop(self) -> None:
        self._asked_to_stop = True
        self._interrupt()

    def leave(self) -> None:
        self._asked_to_leave = True
        self._interrupt()

    def _interrupt(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._react, idempotent=True)
        # At once, so that the very next tick ends, as in any mesh.
        if (stop_mesh := self.stop_mesh) is not None:
            stop_mesh()

    # Reacting

    @trio.lowlevel.enable_ki_protection
    def _react(self) -> None:
        agreement = self._agreement
        agreement.update(
            stopping=self.stop_requested,
            leaving=self._asked_to_leave and not self._owes_generation,
            entering=self._owes_generation,
        )
        agreement.step()
        self.contacts.publish()
        roster = self.state.roster
        for life in agreement.status.leavers:
            if life in roster.members:
                roster.reasons.setdefault(life, LEFT)
        if self._forming is not None and (agreement.absent() or agreement.status.is_over):
            self._forming.cancel()
        if self.stop_mesh is not None and agreement.wants_change():
            self.stop_mesh()
        self._sleepers.unpark_all()

    def _become(self, **changes: object) -> None:
        self._agreement.update(**changes)
        self._react()

    async def _sleep_until(self, deadline: float) -> None:
        """Or until anything changes."""
        with trio.move_on_at(deadline):
            await self._sleepers.park()

    # Between generations

    @trio.lowlevel.enable_ki_protection
    async def next_generation(self) -> bool:
        """Wait until a plan names this member. False if its loop is over instead."""
        self._owes_generation = False
        self._react()
        await trio.lowlevel.checkpoint()
        if not self._has_left:
            deadline = trio.current_time() + self._options.timeout
            self._owes_generation = await self._await_plan(deadline)
            self._has_left = not self._owes_generation
        return self._owes_generation

    async def _await_plan(self, deadline: float) -> bool:
        agreement = self._agreement
        while await self._await_invitation(deadline):
            plan = agreement.status.plan
            assert plan is not None
            if plan.passing:
                async with self._open(plan, deadline):
                    pass
            elif agreement.status.leaving:
                self._become(phase=OUTSIDE)
            else:
                return True
        failure = agreement.status.failure
        if failure is not None and not self._failure_was_raised:
            self._failure_was_raised = True
            raise CollectiveErrorGroup("another member's failure ended the team", [failure])
        return False

    async def _await_invitation(self, deadline: float) -> bool:
        agreement = self._agreement
        if agreement.status.phase == OUTSIDE and not agreement.status.is_over:
            await trio.sleep_until(min(self._pause_until, deadline))
            if self._listener is None:
                self._listener = await listen_at(self._options.meshes)
            resting = trio.current_time() < self._rest_until
            self._become(phase=WAITING, port=self._listener.getsockname()[1], resting=resting)
        try:
            return await self._wait(deadline)
        finally:
            if agreement.status.phase == WAITING:
                self._become(phase=OUTSIDE)

    async def _wait(self, deadline: float) -> bool:
        agreement = self._agreement
        patient, linger_until = True, math.inf
        report_at = trio.current_time() + self._options.settings.stall_warning
        while not (agreement.status.is_over or agreement.may_go()):
            now, status = trio.current_time(), agreement.status
            if patient:
                linger_until = now + LINGER
            patient = not self._asked_to_leave or bool(agreement.awaited())
            if status.leaving and now >= min(deadline, linger_until):
                logger.warning("%s leaves without the others' knowing", address_of(self.life))
                return False
            if now >= deadline:
                raise self._no_quorum()
            if status.phase == INSIDE:
                return True
            if now >= linger_until:
                raise self._no_quorum("this member was asked to leave, and so waits no longer")
            if now >= report_at:
                report_at = math.inf
                self._report_wait()
            if status.resting and now >= self._rest_until:
                self._become(resting=False)
                continue
            await self._sleep_until(
                min(
                    deadline,
                    report_at,
                    math.inf if patient else linger_until,
                    self._rest_until if status.resting else math.inf,
                    self._check_disputes(now),
                )
            )
        return False

    def _check_disputes(self, now: float) -> float:
        """Returns when to look again. A team that works is not ended by one that disagrees."""
        if self._agreement.status.founding or not self.contacts.disputes:
            return math.inf
        since, reason = min(self.contacts.disputes.values())
        if now >= since + _DISPUTE_TIME:
            raise self._could_not_go_on(HandshakeError(reason))
        return since + _DISPUTE_TIME

    def _report_wait(self) -> None:
        cause = self._explain_wait()
        unreached = [voter for voter in cause.voters if voter not in cause.reached]
        logger.warning(
            "%s has waited %.3g s for a generation, with %d of %d voters%s%s",
            address_of(self.life),
            self._options.settings.stall_warning,
            len(cause.reached),
            len(cause.voters),
            printable(f"; it lacks {', '.join(unreached)}") if unreached else "",
            "".join(f"\n  {note}" for note in getattr(cause, "__notes__", ())),
        )

    def _no_quorum(self, why: str | None = None) -> CollectiveErrorGroup:
        return self._could_not_go_on(self._explain_wait(why))

    def _explain_wait(self, why: str | None = None) -> NoQuorum:
        agreement = self._agreement
        here = {self.life, *agreement.heard}
        voters = tuple(map(address_of, agreement.voters)) or self._options.own.voters
        reached = set(map(address_of, here.intersection(agreement.voters or here)))
        cause = NoQuorum(tuple(voter for voter in voters if voter in reached), voters)
        notes = [
            f"{voter} has restarted, and has no vote until a quorum admits it, "
            "or every voter has restarted"
            for voter in voters
            if voter not in reached and voter in map(address_of, here)
        ]
        notes += [f"{address_of(life)} has not come round its loop" for life in agreement.awaited()]
        for note in filter(None, [why, *notes, self._last_trouble, *self.contacts.notes.values()]):
            cause.add_note(note)
        return cause

    def _could_not_go_on(self, cause: CollectiveError) -> CollectiveErrorGroup:
        return CollectiveErrorGroup(f"{address_of(self.life)} could join no generation", [cause])

    # A generation

    @protected_context
    async def generation(self) -> AsyncIterator[tuple[Mesh, Change]]:
        """The first generation to begin, from the plan that `next_generation` found."""
        deadline = trio.current_time() + self._options.timeout
        while await self._await_plan(deadline):
            plan = self._agreement.status.plan
            assert plan is not None
            async with self._open(plan, deadline) as mesh:
                if mesh is not None:
                    yield mesh, self._begin(plan, mesh)
            if mesh is not None:
                return
        raise self._no_quorum("the team ended while this member was cut off")

    def _begin(self, plan: Plan, mesh: Mesh) -> Change:
        change = Change.between(self.state.roster, plan)
        change.log(self.life)
        self.state.roster = Roster(plan.members)
        self._owes_generation, self._last_trouble = False, None
        self.stop_mesh = mesh.request_stop
        # The mesh's own stop now means any planned change, so the user's must say more.
        mesh.request_stop = self.request_stop  # type: ignore[method-assign]
        self._react()
        return change

    @protected_context
    async def _open(self, plan: Plan, deadline: float) -> AsyncIterator[Mesh | None]:
        """One try at a plan's mesh, which absorbs losses. Gives None if no body is to run."""
        mesh, began, ended_well = None, False, False
        # What this member alone raises, once the mesh has told the others that it is lost.
        own: BaseException | None = None
        is_new, since = self._agreement.status.held < plan.floor, trio.current_time()
        try:
            with trio.CancelScope() as scope:
                self._forming = scope
                self._react()
                async with self._form(plan, await self._addresses(plan, scope, deadline)) as mesh:
                    # From here on the mesh itself reports whoever goes, and for what cause.
                    self._forming, scope.deadline = None, deadline
                    own = await self._take_state(mesh)
                    if own is not None:
                        scope.cancel()
                    await _lift_deadline(scope)
                    if not plan.passing:
                        began, since = True, trio.current_time()
                        try:
                            yield mesh
                        except BaseException as error:
                            if (own := interruption_in_disguise(error)) is None:
                                raise
                            raise SystemExit from None
                ended_well = True
        except BaseException as error:
            if not self._absorbs(error, plan, mesh, began) and not (began and own is not None):
                raise
        finally:
            self._forming = self.stop_mesh = None
            self._close_listener()
            self._pace(ended_well, began, is_new, trio.current_time() - since)
            finished = began and ended_well and mesh is not None and not mesh.stop_requested
            self._become(phase=OUTSIDE, finished=finished)
        if own is not None:
            raise_unchanged(own)
        if not began:
            yield None

    async def _addresses(
        self, plan: Plan, scope: trio.CancelScope, deadline: float
    ) -> list[Address]:
        scope.deadline = deadline
        while (ports := self._agreement.ports()) is None:
            await self._sleepers.park()
        # The engine would take a deadline around its block for one that the body cannot outlive.
        scope.deadline = math.inf
        hosts = [self.contacts.host_of(life) if life != self.life else "" for life in plan.members]
        return list(map(Address, hosts, ports))

    def _form(self, plan: Plan, addresses: list[Address]) -> AbstractAsyncContextManager[Mesh]:
        settings, tls, listener = self._options.settings, self._options.tls, self._listener
        assert listener is not None
        # A port may still be dialled for an earlier mesh, or another team's.
        generation = f"{self._agreement.status.founding} {plan.number}".encode(errors="replace")
        ticket = hmac.digest(_as_bytes(settings.secret or b""), generation, "sha256")
        shortest, longest = _FORMING_TIME
        timeout = min(max(settings.liveness, shortest), longest, self._options.timeout)
        rank = plan.members.index(self.life)
        return open_listening(rank, listener, addresses, timeout, settings, tls, ticket=ticket)

    async def _take_state(self, mesh: Mesh) -> CollectiveErrorGroup | None:
        """Returns the error to raise if this member alone cannot read the state."""
        try:
            await self.state.hand_over(mesh, self._agreement.status.held)
        except Undecodable as undecodable:
            return undecodable.group
        self._agreement.hold_state()
        await wait_until_all_hold_it(mesh)
        return None

    def _absorbs(self, error: BaseException, plan: Plan, mesh: Mesh | None, began: bool) -> bool:
        """Take note of why a mesh failed, and say whether `error` is no more than a loss."""
        failure = error if mesh is None else mesh.failure
        found = [] if failure is None else causes(failure)
        for cause in found:
            loss, rank = loss_in(cause), getattr(cause, "rank", -1)
            if not began:
                self._last_trouble = printable(
                    f"the mesh of generation {plan.number} did not form: {cause}",
                    keep_newlines=True,
                )
            if loss is None and (began or not isinstance(cause, ConnectTimeout | HandshakeError)):
                self._agreement.update(failure=cause)
                self._failure_was_raised = True
                return False
            if began and loss is not None and rank in range(len(plan.members)):
                self.state.roster.reasons.setdefault(plan.members[rank], loss)
        return isinstance(error, BaseExceptionGroup) and not error.split(lambda e: e in found)[1]

    def _pace(self, ended_well: bool, began: bool, is_new: bool, seconds: float) -> None:
        """The first failure is answered at once. Each that soon follows doubles the pause."""
        if ended_well or (began and seconds >= _STEADY):
            self._backoff = 0
        now, pause = trio.current_time(), self._backoff
        self._pause_until = now + pause
        if not ended_well:
            self._backoff = min(2 * pause or _FIRST_BACKOFF, _LONGEST_BACKOFF)
        # The fault may be this newcomer's, such as a firewall, and must not stall the others.
        if is_new and not (began or ended_well) and (pause or seconds >= _STEADY):
            self._rest_until = now + 2 * seconds + 10 * pause

    # The end

    @trio.lowlevel.enable_ki_protection
    async def finish(self, *, normally: bool) -> None:
        """Leave, unless by an exception. If the team is over, stay until the others know."""
        try:
            if normally:
                self._asked_to_leave = True
                await self.next_generation()
        finally:
            self._react()
            with trio.CancelScope(deadline=trio.current_time() + _LAST_WORDS, shield=True):
                while not self._agreement.others_know_of_ending():
                    await self._sleepers.park()
        with trio.move_on_after(LINGER):
            while self._agreement.status.is_over and not self._agreement.may_go():
                await self._sleepers.park()

    def check_open(self) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError("this team's block has ended")

    def close(self) -> None:
        self._is_closed = True
        self._close_listener()

    def _close_listener(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()


async def _lift_deadline(scope: trio.CancelScope) -> None:
    if scope.cancel_called:
        await trio.lowlevel.checkpoint()
    scope.deadline = math.inf


def _as_bytes(secret: str | bytes) -> bytes:
    return secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret
