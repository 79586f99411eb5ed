"""One process group's mesh: its calls in order, its timeout, and the ways in which it ends.

Each group has a mesh of its own, so that a failure of one leaves the others alone. Its collectives
run one at a time, in the order in which they were made. A call that has been queued either
completes or fails the whole group, because torch cannot take a call back: if one were dropped, the
next would meet the other ranks' previous one.

The mesh counts its members from 0. It is told their global ranks, which its messages show.
"""

import math
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, Final, TypeVar

import attrs
import trio
from torch.distributed import DistBackendError

from .._core import (
    Abandoned,
    CollectiveError,
    CollectiveErrorGroup,
    Desync,
    LengthMismatch,
    Mesh,
    MeshHandle,
    Settings,
    causes,
    join_process_group,
)
from .._threads import Driver, Future
from . import _internals as internals
from ._tensors import Step, Tensors
from ._transfers import Transfer, Transfers, Unanswered

T = TypeVar("T")

#: The driver's queue for collectives.
_LANE: Final = ""


@attrs.define(kw_only=True)
class GroupRequest:
    """The group that torch has asked for."""

    store: Any
    name: str
    #: Each member's global rank, and this process's position among them.
    ranks: tuple[int, ...]
    index: int
    timeout: timedelta
    settings: Settings | None
    #: The name by which the program knows the backend, which is "trio" or "gloo".
    backend_name: str


class GroupMesh:
    def __init__(self, request: GroupRequest) -> None:
        """Join the group's other members. Raises `DistBackendError` if they cannot be reached."""
        self.request, self.description, self.calls = request, "", 0
        self._process = os.getpid()
        self._timed_out_after: float | None = None
        #: When the running collective began, and for how many seconds it may run.
        self._started, self._allowed = 0.0, math.inf
        #: One timer serves all collectives in turn. It is moved only to make it ring sooner.
        self._timer, self._due = trio.CancelScope(), math.inf
        self._driver = Driver(self._open)
        # torch programs often end without `destroy_process_group`, and gloo lets them.
        self._driver.may_be_left_open = True
        try:
            self._driver.open(lambda driver: driver.submit(self._keep_time, background=True))
        except CollectiveErrorGroup as failure:
            error = self._describe("could not be formed", [c.renumbered() for c in causes(failure)])
            raise error from error.__cause__

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Mesh]:
        request = self.request
        async with join_process_group(
            request.store,
            index=request.index,
            ranks=request.ranks,
            timeout=self.seconds(None),
            settings=request.settings,
        ) as mesh:
            self._group, self._handle = mesh.group(request.name, range(mesh.size)), MeshHandle(mesh)
            exact_sizes = request.backend_name != "gloo"
            self.transfers = Transfers(mesh, request.name, exact_sizes=exact_sizes)
            yield mesh

    def split(
        self, store: Any, name: str, members: Sequence[int], timeout: timedelta
    ) -> "GroupMesh":
        """Join a new group of some of this one's members, who are given by their positions."""
        ranks = tuple(self.request.ranks[member] for member in members)
        index = members.index(self.request.index)
        changes = {"store": store, "name": name, "ranks": ranks, "index": index, "timeout": timeout}
        return GroupMesh(attrs.evolve(self.request, **changes))

    # Calls

    def run(self, step: Step, timeout: float) -> None:
        """Make a collective call, and wait for it."""
        try:
            self._driver.run(self._take_turn, step, timeout, lane=_LANE)
        except (CollectiveErrorGroup, trio.ClosedResourceError):
            pass
        except BaseException as interrupt:
            self.close(interrupt)
            raise
        else:
            return
        raise self.error()

    def submit(self, step: Step, timeout: float) -> Future:
        return self._driver.submit(self._take_turn, step, timeout, lane=_LANE)

    def post(self, transfer: Transfer, step: Step) -> Future:
        self.transfers.post(transfer)
        # In the background, since closing must not wait for a partner that may never come.
        return self._driver.submit(self._carry_out, step, background=True)

    def profiled(
        self, function: Callable[..., T], title: str, inputs: Tensors = ()
    ) -> Callable[..., T]:
        """`function`, with an event around it if torch's profiler is running on this thread.

        The event must end before its caller goes on, even if the call itself does not. The caller
        might stop the profiler, and torch would then write the end into memory that it has freed.
        """
        if not internals.is_profiling():
            return function
        # gloo has one title for all the forms of a call.
        title = title.removesuffix("_single").removesuffix("_coalesced")

        def with_event(*args: object) -> T:
            end = internals.begin_profiler_event(f"{self.request.backend_name}:{title}", inputs)
            try:
                return function(*args)
            finally:
                try:
                    # Ending it on another thread marks it as asynchronous, as gloo's events are.
                    self._driver.run_sync(end)
                except BaseException:
                    # After an interrupt the end is still queued, so wait behind it.
                    self._driver.run_sync(lambda: None)
                    raise

        return with_event

    async def _take_turn(self, step: Step, timeout: float) -> None:
        self._started, self._allowed = trio.current_time(), timeout
        if self._started + timeout < self._due:
            self._timer.deadline = self._due = self._started + timeout
        try:
            await self._carry_out(step)
        finally:
            self._allowed = math.inf

    async def _carry_out(self, step: Step) -> None:
        try:
            return await step(self._group)
        except (CollectiveErrorGroup, Unanswered):
            raise
        except (Desync, LengthMismatch) as cause:
            self._handle.fail(cause)
        except Exception as error:
            self._driver.fail(error)
        # Keep the next call from starting before the failure has cancelled them all.
        await trio.sleep_forever()

    # Timeouts

    def seconds(self, timeout: timedelta | None) -> float:
        """A call's own timeout, or else the group's. torch marks one as unset by 0 or by -1 ms."""
        for given in (timeout, self.request.timeout):
            if given is not None and (seconds := given.total_seconds()) > 0:
                return seconds
        return math.inf

    async def _keep_time(self) -> None:
        """Time the collectives. A deadline around each would turn off the search for deadlocks."""
        while True:
            self._due = self._started + self._allowed
            with trio.CancelScope(deadline=self._due) as self._timer:
                await trio.sleep_forever()
            if trio.current_time() >= self._started + self._allowed:
                await self._time_out_collective()

    async def _time_out_collective(self) -> None:
        started, allowed = self._started, self._allowed
        absent = await self._handle.find_absent()
        # The call may have completed while the others were being asked.
        if (self._started, self._allowed) == (started, allowed):
            self._allowed = math.inf
            waits = [w for w in self._driver.mesh.statistics().waits if w.call.sequence]
            if not waits:
                self._driver.fail(TimeoutError(f"a tensor was not ready within {allowed:g} s"))
                return
            awaited = tuple(absent or waits[0].ranks)
            activity = {rank: doing for rank, doing in absent.items() if doing}
            self._time_out(Abandoned(self.request.index, waits[0].call, awaited, activity), allowed)

    def time_out_transfer(self, transfer: Transfer) -> None:
        call, awaited = transfer.call(self.request.name), tuple(self.transfers.awaited(transfer))
        cause = Abandoned(self.request.index, call, awaited)
        self._driver.run_sync(self._time_out, cause, self.seconds(None))

    def _time_out(self, cause: Abandoned, seconds: float) -> None:
        if self._driver.mesh.failure is None:
            self._timed_out_after = seconds
            self._handle.fail(cause)

    # Ending

    def close(self, error: BaseException | None = None) -> None:
        """Finish the queued collectives and leave; or with `error`, fail the group at once."""
        self._driver.leave(error)

    def error(self, raised: BaseException | None = None) -> Exception:
        """What a call raises in place of the exception that its job has `raised`."""
        if isinstance(raised, Unanswered):
            return self._describe("has lost a member", [*map(self._handle.renumber, raised.causes)])
        # The mesh may still be asking who is at fault, and telling the others.
        self.close()
        failure = self._driver.mesh.failure
        if failure is None:
            forked = self._process != os.getpid()
            fate = "cannot be used in a forked child" if forked else "has been destroyed"
            error: Exception = DistBackendError(f"{self._title()} {fate}")
            return error
        found = [cause.renumbered() for cause in causes(failure)]
        if self._timed_out_after is not None:
            return self._describe(f"reached its timeout of {self._timed_out_after:g} s", found)
        if isinstance(found[0], Abandoned):
            return self._describe("failed, because of a timeout or an interrupt", found)
        return self._describe("failed", found)

    def _describe(self, fate: str, found: list[CollectiveError]) -> Exception:
        summary = f"{self._title()} {fate}"
        error: Exception = DistBackendError(f"{summary}: " + "\n".join(map(str, found)))
        error.__cause__ = CollectiveErrorGroup(summary, found)
        return error

    def _title(self) -> str:
        described = f" ({self.description})" if self.description not in ("", "undefined") else ""
        return f"process group {self.request.name!r}{described}"
