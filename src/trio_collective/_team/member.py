"""One member's loop: it waits for a proposal, opens that mesh, and runs the user's body in it.

A member waits only in the user's task. So by the time that it makes a promise, it has left its
last mesh for good, as the protocol in `safety` demands.
"""

import contextlib
import hashlib
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Final, Self

import attrs
import trio

from .._core import (
    Address,
    CollectiveError,
    Endpoint,
    Listener,
    Mesh,
    causes,
    on_stop_request,
    protected_context,
    records,
)
from .._text import printable
from .agreement import Agreement
from .changes import LEFT, Change, describe_departure, logger, rank_to_end
from .generation import Generation
from .handover import HandOver
from .messages import GONE, STOPPED, Introduction, Life, Proposal, address_of
from .presence import Presence
from .safety import Keeper

#: A mesh has `liveness` in which to form, within these bounds.
_FORMING_TIME: Final = (5.0, 30.0)
#: Seconds for which a member that a bug points at waits to hear if it points at a younger too.
_BLAMING_TIME: Final = 1.0
#: A generation that fails sooner than this counts towards the back-off.
_STEADY: Final = 1.0
_FIRST_BACKOFF: Final = 0.02
_LONGEST_BACKOFF: Final = 2.0

#: For the tests' kit. It is called with each member of this context, whenever that has changed.
team_observer: ContextVar["Callable[[Member], None] | None"] = ContextVar("team", default=None)


class Member:
    """What a team and a replica are built on. Iterating over it gives the generations."""

    def __init__(
        self,
        own: Introduction,
        endpoint: Endpoint,
        keeper: Keeper,
        timeout: float,
        give_up_after: float,
    ) -> None:
        self.life, self.settings, self.keeper = own.life, endpoint.settings, keeper
        self._address = address_of(own.life)
        self._endpoint, self._give_up_after = endpoint, give_up_after
        #: Seconds for the next wait for a generation.
        self._wait_limit = timeout
        self._agreement = Agreement(own.life, own.voters, keeper.record, durable=own.durable)
        self.presence = Presence(own, endpoint, self._agreement, self._reacted)
        self._hand_over = HandOver(self._agreement, keeper)
        self._token, self._observer = trio.lowlevel.current_trio_token(), team_observer.get()
        self._latest: Generation | None = None
        self._one_task = trio.Lock()
        self._listener: Listener | None = None
        #: Around a proposal's mesh until its generation begins, and cancelled if it cannot.
        self._trying: trio.CancelScope | None = None
        #: While a body runs: its mesh, and what asks that mesh's ranks to stop.
        self._mesh: Mesh | None = None
        self._stop_mesh: Callable[[], None] | None = None
        self._block_has_ended = False
        self._is_ready = True
        self._backoff, self._pause_until = 0.0, -math.inf

    # From any thread

    @property
    def stop_requested(self) -> bool:
        return self.presence.asked_to_stop or self._agreement.status.ending == STOPPED

    @property
    def in_generation(self) -> bool:
        return self._mesh is not None

    def request_stop(self) -> None:
        self.presence.asked_to_stop = True
        self._interrupt()

    def leave(self) -> None:
        self.presence.asked_to_leave = True
        self._interrupt()

    def _interrupt(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.presence.react_within, 0, idempotent=True)
        # At once, so that the very next tick ends, as in any mesh.
        if (stop_mesh := self._stop_mesh) is not None:
            stop_mesh()

    # From any task

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Tell the others not to wait for this member, or choose it, while the block lasts."""
        self._agreement.update(aside=True)
        self.presence.react_within(0)
        try:
            yield
        finally:
            self._agreement.update(aside=False)
            self.presence.react_within(0)

    @property
    def members(self) -> frozenset[Life]:
        """Those of the last generation that began."""
        return self._agreement.members

    @property
    def settled(self) -> bool:
        """Whether a body runs, in a mesh that has not failed and has no change pending."""
        mesh = self._mesh
        return bool(self._is_ready and mesh and mesh.failure is None and not mesh.stop_requested)

    def set_ready(self, is_ready: bool) -> None:
        """Keep `settled` false while the layer above has yet to enter its user's block."""
        self._is_ready = is_ready
        self.presence.react_within(0)

    @property
    def closed(self) -> bool:
        return self._agreement.status.phase == GONE

    @property
    def waiting_since(self) -> float | None:
        return self.presence.waiting_since

    @property
    def gives_up_at(self) -> float:
        return self.presence.gives_up_at

    def describe(self) -> str:
        return f"waits for a generation, {self.presence.describe()}"

    def _reacted(self) -> None:
        agreement = self._agreement
        for one in agreement.heard.values():
            if one.leaving:
                self._hand_over.note_departure(one.life, LEFT)
        is_too_late = trio.current_time() >= self.presence.gives_up_at
        if self._trying is not None and (is_too_late or agreement.should_give_up()):
            self._trying.cancel()
        if self._stop_mesh and (self.presence.asked_to_leave or agreement.wants_change):
            self._stop_mesh()
        if self._observer is not None:
            self._observer(self)

    # Between generations

    def __aiter__(self) -> Self:
        return self

    @trio.lowlevel.enable_ki_protection
    async def __anext__(self) -> Generation:
        self._check_open()
        if self._one_task.locked() or (self._latest and not self._latest._has_ended):
            raise RuntimeError(
                "run each generation, with `async with generation as mesh`, before the next"
            )
        async with self._one_task:
            if not await self._has_next():
                raise StopAsyncIteration
            self._agreement.update(entering=True)
            self._latest = Generation(self._generation)
        return self._latest

    async def _has_next(self) -> bool:
        self._agreement.update(entering=False)
        self.presence.start_waiting(self._wait_limit)
        try:
            while not self.closed and (invitation := await self._invitation()) is not None:
                if not self.presence.asked_to_leave:
                    return True
                # The others need it for one more generation, in which it runs no body.
                with trio.CancelScope() as scope:
                    async with self._try(*invitation):
                        scope.cancel()
                        await trio.lowlevel.checkpoint()
        finally:
            self.presence.stop_waiting()
        self._agreement.update(phase=GONE)
        self.presence.react()
        return False

    async def _invitation(self) -> tuple[Life, Proposal] | None:
        if trio.current_time() < self._pause_until:
            await trio.sleep_until(self._pause_until)
        if self._listener is None:
            self._listener = await self._endpoint.listen_for_mesh()
        return await self.presence.invitation(self._listener.port)

    # A generation

    @protected_context
    async def _generation(self) -> AsyncIterator[tuple[Mesh, Change]]:
        """Try one proposal after another, until a generation begins."""
        self._check_open()
        self.presence.start_waiting(self._wait_limit)
        try:
            began = None
            while began is None:
                invitation = await self._invitation()
                assert invitation is not None, "a member that is entering cannot go"
                async with self._try(*invitation) as began:
                    if began is not None:
                        self._begin(*began)
                        yield began
        finally:
            self._agreement.update(entering=False)
            self.presence.stop_waiting()

    def _begin(self, mesh: Mesh, change: Change) -> None:
        change.log(self.life)
        if change.founded and self._agreement.durable and not self.keeper.record.position:
            logger.info("%s: no voter had any state, so the team starts anew", self._address)
        # The mesh's own stop now means any planned change, so the user's request must say more.
        self._mesh, self._stop_mesh = mesh, on_stop_request(mesh, self.request_stop)
        self._wait_limit = self._give_up_after
        self._agreement.update(entering=False)
        self.presence.last_trouble = ""
        self.presence.stop_waiting()
        self.presence.react()

    @protected_context
    async def _try(
        self, proposer: Life, proposal: Proposal
    ) -> AsyncIterator[tuple[Mesh, Change] | None]:
        """Take part in one proposal, and absorb losses. Gives None if no generation began."""
        agreement, rank = self._agreement, proposal.members.index(self.life)
        mesh, change, ended_well, began_at = None, None, False, math.inf
        agreement.accept(proposer, proposal)
        try:
            with trio.CancelScope() as self._trying:
                self._reacted()
                await self.keeper.store(attrs.evolve(self.keeper.record, promised=proposal.number))
                await trio.lowlevel.checkpoint_if_cancelled()
                async with self._open_mesh(proposal, rank) as mesh:
                    agreement.has_formed = True
                    change = await self._hand_over.run(mesh, proposal)
                    if change is not None:
                        self._trying, began_at = None, trio.current_time()
                        yield mesh, change
                ended_well = change is not None
        except BaseException as error:
            found = causes((mesh.failure if mesh else error) or Exception())
            self._trying = self._mesh = self._stop_mesh = None
            if not _is_made_of(error, found):
                raise
            for cause in found:
                self._note_failure(cause, proposal, began=change is not None)
            if rank in map(rank_to_end, found) and await self._is_youngest_to_blame(proposal, rank):
                raise
        finally:
            self._trying = self._mesh = self._stop_mesh = None
            self._close_listener()
            self._pace(ended_well, trio.current_time() - began_at)
            finished = ended_well and mesh is not None and not mesh.stop_requested
            agreement.come_out(self.keeper.record, finished=finished)
            self.presence.react_within(0)
        if change is None:
            yield None

    def _open_mesh(self, proposal: Proposal, rank: int) -> AbstractAsyncContextManager[Mesh]:
        assert self._listener is not None
        host_of = self.presence.contacts.host_of
        hosts = ["" if life == self.life else host_of(life) for life in proposal.members]
        addresses = list(map(Address, hosts, proposal.ports.values()))
        timeout = min(max(self.settings.liveness, _FORMING_TIME[0]), _FORMING_TIME[1])
        # A port may still be dialled for an earlier mesh, or for another team's.
        identity = hashlib.sha256(records.dumps(proposal)).hexdigest()[:32]
        return self._endpoint.open_mesh(rank, self._listener, addresses, timeout, identity)

    def _note_failure(self, cause: CollectiveError, proposal: Proposal, *, began: bool) -> None:
        """Keep why a mesh failed, for later reports, and log another member's error at once."""
        ending = rank_to_end(cause)
        culprit = getattr(cause, "rank", None) if ending is None else ending
        if not began:
            trouble = f"the mesh of generation {proposal.number} did not form: {cause}"
            self.presence.last_trouble = printable(trouble, keep_newlines=True)
        if culprit is None or culprit not in range(len(proposal.members)):
            return
        life = proposal.members[culprit]
        if began:
            self._hand_over.note_departure(life, describe_departure(cause, self.settings))
        if ending is not None and life != self.life:
            logger.warning(
                "%s goes on without %s, since %s", self._address, address_of(life), cause
            )

    async def _is_youngest_to_blame(self, proposal: Proposal, rank: int) -> bool:
        """Members can see different causes of one bug, and must not each end for their own."""
        agreement, younger = self._agreement, proposal.members[rank + 1 :]
        agreement.update(blamed=proposal.number)
        self.presence.react()
        with trio.CancelScope(deadline=trio.current_time() + _BLAMING_TIME, shield=True):
            await self.presence.contacts.flush()
            await self.presence.wait_until(lambda: all(map(agreement.has_left_my_mesh, younger)))
        return agreement.blamed.isdisjoint(younger)

    def _pace(self, ended_well: bool, seconds: float) -> None:
        """The first failure is answered at once. Each that soon follows doubles the pause."""
        if ended_well or seconds >= _STEADY:
            self._backoff = 0
        self._pause_until = trio.current_time() + self._backoff
        if not ended_well:
            self._backoff = min(2 * self._backoff or _FIRST_BACKOFF, _LONGEST_BACKOFF)

    # The end

    @trio.lowlevel.enable_ki_protection
    async def finish(self, *, normally: bool) -> None:
        """Leave, unless by an exception. If the team is ending, stay until the others know."""
        try:
            if normally:
                self.presence.asked_to_leave = True
                await self._has_next()
        finally:
            self._block_has_ended = True
            self._close_listener()
            await self.presence.say_goodbye()
        if normally and self._agreement.status.ending:
            await self.presence.outlast_the_team()

    def _check_open(self) -> None:
        if self._block_has_ended:
            raise trio.ClosedResourceError("this team's block has ended")

    def _close_listener(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()


def _is_made_of(error: BaseException, found: list[CollectiveError]) -> bool:
    return isinstance(error, BaseExceptionGroup) and not error.split(lambda leaf: leaf in found)[1]
