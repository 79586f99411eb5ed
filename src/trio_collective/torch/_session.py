"""One process group's mesh: its calls in order, its timeout, and the ways in which it ends.

Invariants:
- Collectives run one at a time, in the order in which they were made.
- A call that was queued either completes or fails the group. torch cannot take a call back, so
  after one was dropped, the next would meet the other ranks' previous one.
"""

import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Final

import trio
from torch.distributed import DistBackendError

from .._core import (
    Abandoned,
    CollectiveError,
    CollectiveErrorGroup,
    Mesh,
    PeerFailed,
    Settings,
    Tag,
    causes,
    depart,
    join_mesh,
    spell,
)
from .._text import name_ranks
from .._threads import Driver
from .._threads.futures import Future
from ._collectives import Step
from ._numbering import Numbering, in_force
from ._transfers import Transfer, Transfers, Unanswered

#: The driver's queue for collectives.
_LANE: Final = ""
_WHY_CANCELLED: Final = "\na call is cancelled by its timeout or by an interrupt"


class Session:
    def __init__(
        self, store: Any, name: str, numbering: Numbering, timeout: float, settings: Settings | None
    ) -> None:
        """Join the group's other members. Raises `DistBackendError` if they cannot be reached."""
        self.name, self.description, self.timeout, self.settings = name, "", timeout, settings
        self._numbering, self._process = numbering, os.getpid()
        #: Why this rank ended the group, where the mesh knows only that an exception was raised.
        self._cause: CollectiveError | None = None
        self._timed_out_after: float | None = None
        #: The running collective's start and timeout, and one timer that serves all in turn.
        self._started, self._allowed = 0.0, math.inf
        self._timer, self._due = trio.CancelScope(), math.inf
        self._driver = Driver(lambda: self._open_mesh(store))
        # torch programs often end without `destroy_process_group`, and gloo lets them.
        self._driver.may_be_left_open = True
        try:
            self._driver.open(lambda driver: driver.submit(self._keep_time, background=True))
        except CollectiveErrorGroup as failure:
            error = self._describe("could not be formed", causes(failure))
            raise error from error.__cause__

    @asynccontextmanager
    async def _open_mesh(self, store: Any) -> AsyncIterator[Mesh]:
        in_force.set(self._numbering)
        rank, size = self._numbering.index, len(self._numbering.ranks)
        async with join_mesh(
            store=store, rank=rank, size=size, timeout=self.timeout, settings=self.settings
        ) as mesh:
            self._group = mesh.group(self.name, range(size))
            self._transfers = Transfers(mesh, self.name)
            depart(mesh)
            yield mesh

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

    def post(self, transfer: Transfer) -> Future:
        # In the background, since closing must not wait for a partner that may never come.
        return self._driver.submit(self._carry_out, self._transfers.post(transfer), background=True)

    async def _take_turn(self, step: Step, timeout: float) -> None:
        self._started, self._allowed = trio.current_time(), timeout
        if self._started + timeout < self._due:
            self._timer.deadline = self._due = self._started + timeout
        try:
            await self._carry_out(step, self._group)
        finally:
            self._allowed = math.inf

    async def _carry_out(self, job: Callable[..., Awaitable[None]], *args: object) -> None:
        try:
            return await job(*args)
        except (CollectiveErrorGroup, Unanswered):
            raise
        except CollectiveError as cause:
            self._give_up(cause, self._numbering.error(cause))
        except Exception as error:
            self._driver.fail(error)
        # The lane stays taken until the block has ended.
        await trio.sleep_forever()

    # Timeouts

    async def _keep_time(self) -> None:
        """A deadline around each call would turn off the search for deadlocks."""
        while trio.current_time() < self._started + self._allowed:
            self._due = self._started + self._allowed
            with trio.CancelScope(deadline=self._due) as self._timer:
                await trio.sleep_forever()
        waits = [wait for wait in self._driver.mesh.statistics().waits if wait.call.sequence]
        call, ranks = (waits[0].call, waits[0].ranks) if waits else (Tag("call", self.name, 0), ())
        self._time_out(call, tuple(ranks), self._allowed)

    def time_out_transfer(self, transfer: Transfer) -> None:
        awaited = tuple(self._transfers.awaited(transfer))
        self._time_out(transfer.call(self.name), awaited, self.timeout)

    def _time_out(self, call: Tag, awaited: tuple[int, ...], seconds: float) -> None:
        cause = Abandoned(self._numbering.index, call, awaited)
        shown = self._numbering.error(cause)
        # Of all exceptions, this one leaves the mesh free to find out who really stayed away.
        error = trio.TooSlowError(
            f"the timeout of {seconds:g} s passed in {spell(shown.call)}, "
            f"waiting for {name_ranks(shown.waiting_for)}"
        )
        if self._driver.mesh.failure is None:
            self._timed_out_after = seconds
        self._give_up(cause, error)

    # Ending

    def _give_up(self, cause: CollectiveError, told_to_peers: Exception) -> None:
        self._cause = self._cause or cause
        self._driver.fail(told_to_peers)

    def close(self, error: BaseException | None = None) -> None:
        """Finish the queued collectives and leave; or with `error`, fail the group at once."""
        self._driver.leave(error)

    def error(self, raised: BaseException | None = None) -> Exception:
        """What a call raises in place of the exception that its job has `raised`."""
        if isinstance(raised, Unanswered):
            return self._describe("has lost a member", raised.causes)
        # The mesh may still be asking who is at fault, and telling the others.
        self.close()
        failure = self._driver.mesh.failure
        if failure is None:
            forked = self._process != os.getpid()
            fate = "cannot be used in a forked child" if forked else "has been destroyed"
            error: Exception = DistBackendError(f"{self._title()} {fate}")
            return error
        found = causes(failure)
        if self._cause and type(found[0]) is PeerFailed and found[0].rank == self._numbering.index:
            found = [self._cause]
        if self._timed_out_after is None or not isinstance(found[0], Abandoned):
            return self._describe("failed", found)
        return self._describe(f"reached its timeout of {self._timed_out_after:g} s", found)

    def _describe(self, fate: str, found: list[CollectiveError]) -> Exception:
        found = [self._numbering.error(cause) for cause in found]
        # Abandoned ends with advice for those who can cancel a call.
        lines = [
            str(cause).rpartition("\n")[0] + _WHY_CANCELLED
            if isinstance(cause, Abandoned)
            else str(cause)
            for cause in found
        ]
        error: Exception = DistBackendError(f"{self._title()} {fate}: " + "\n".join(lines))
        error.__cause__ = CollectiveErrorGroup(f"{self._title()} {fate}", found)
        return error

    def _title(self) -> str:
        described = f" ({self.description})" if self.description not in ("", "undefined") else ""
        return f"process group {self.name!r}{described}"
