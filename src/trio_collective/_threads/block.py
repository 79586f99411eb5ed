"""The task that holds a mesh's `async with` for a body that runs on another thread.

Apart from the constructor, all of this is for the trio thread, or for any once that has retired.

Invariants:
- The block is left only when the real body has ended, even after a failure, and with that
  body's exception. So the engine decides what peers are told and what is raised, as for trio.
- Once `ended` is set, no method touches trio.
"""

import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import trio

from .._core import CollectiveErrorGroup, Mesh, without
from .futures import FORKED
from .jobs import Job, Reply
from .timeouts import describe_waits, failure_of, own_abandonment
from .workers import Workers

Opener = Callable[[], AbstractAsyncContextManager[Mesh]]


class Block:
    def __init__(self, opener: Opener, deadlines: tuple[type[BaseException], ...]) -> None:
        #: `deadlines` are the exceptions that stand where trio has `Cancelled` and `TooSlowError`.
        self._opener, self._deadlines = opener, deadlines
        #: Settled with the mesh, or with why there is none.
        self.joined = Reply()
        self.begun = self.ended = self._forked = False
        self._mesh: Mesh | None = None
        self._workers: Workers | None = None
        self._scope, self._body_ended = trio.CancelScope(), trio.Event()
        self._leaving = False
        #: What the body raised, if anything; and whether that stands for a cancelled call.
        self._error: BaseException | None = None
        self._error_is_deadline = False
        #: What the `async with` raises.
        self._outcome: BaseException | None = None
        self._watchers: list[Callable[[CollectiveErrorGroup], object]] = []
        #: Those who wait for the end, each with the error that it brought, if any.
        self._waiting: dict[Reply, BaseException | None] = {}

    async def hold(self) -> None:
        with self._scope:
            try:
                async with self._opener() as mesh:
                    await self._stand_in_for_body(mesh)
                    # Here, since a `StopIteration` that left a coroutine would be replaced.
                    if self._error is not None and not self._error_is_deadline:
                        raise self._error
            except BaseException as outcome:
                if not (isinstance(outcome, trio.Cancelled) and self._scope.cancel_called):
                    self._outcome = outcome
                else:
                    self._outcome = self._error

    async def _stand_in_for_body(self, mesh: Mesh) -> None:
        self._mesh, self._workers = mesh, Workers(mesh, self._refusal)
        # The engine raises a failure whether or not its cancellation gets out of the body.
        try:
            await self._workers.serve(lambda: self.joined.settle(mesh))
        except* trio.Cancelled:
            pass
        self._announce_failure()
        with trio.CancelScope(shield=True):
            await self._body_ended.wait()
        self._leaving = True

    def conclude(self) -> None:
        """Called when `hold` has returned."""
        self.ended, self._workers = True, None
        if self._error_is_deadline and self._mesh is not None and self._error is not None:
            with contextlib.suppress(Exception):  # it may be frozen
                self._error.add_note(str(own_abandonment(self._mesh)))
            self._outcome = self._error
        self._announce_failure()
        self._watchers.clear()
        if not self.joined.done:
            self.joined.settle(error=self._outcome)
        for reply, error in self._waiting.items():
            # The outcome is for whoever ended the body: one thread's exception is not another's.
            reply.settle(self._outcome if error is self._error else self._told_late(error))
        self._waiting.clear()
        # From now on a failure is told by the mesh, and these would only keep frames alive.
        self._error = self._outcome = None

    def disown(self) -> None:
        self.ended, self._forked = True, True
        self._watchers = []

    # Jobs

    def start(self, job: Job) -> None:
        if self.ended or self._workers is None:
            job.settle(error=self._refusal())
        else:
            self._workers.start(job)

    def cancel(self, job: Job) -> None:
        """Settle a job with `Withdrawn`. If it completes first, try to salvage its result."""
        job.unwanted = True
        if self.ended or self._workers is None:
            if not job.done:
                job.settle(error=Withdrawn())
        elif job.done:
            self._workers.salvage(job)
        else:
            self._workers.cancel(job, Withdrawn)

    def take_back(self, job: Job, interrupt: BaseException, verdict: Reply | None = None) -> None:
        """Cancel a job whose caller must raise `interrupt`, and so can be given no result.

        It may be repeated.
        """
        reply = Reply() if verdict is None else verdict

        def judge() -> None:
            if job.error is None and job.salvage is None:
                # Going on would put the caller one call behind its peers, without its knowing.
                self.end(interrupt, reply)
            else:
                reply.settle()

        self.cancel(job)
        if job.done:
            judge()
        else:
            job.wake = judge

    def _refusal(self) -> BaseException:
        if self._forked:
            return trio.ClosedResourceError(FORKED)
        failure = None if self._mesh is None else failure_of(self._mesh)
        return failure or trio.ClosedResourceError("this mesh has been closed")

    # Failing and ending

    def watch(self, watcher: Callable[[CollectiveErrorGroup], object]) -> None:
        """Call `watcher`, which must not raise or block, if the mesh fails or has failed."""
        self._watchers.append(watcher)
        if not self._forked:
            self._announce_failure()

    def _announce_failure(self) -> None:
        while self._watchers and self._mesh is not None and (failure := failure_of(self._mesh)):
            self._watchers.pop(0)(failure)

    def end(self, error: BaseException | None, reply: Reply) -> None:
        """End the body, and settle `reply` with what the block raises, as a value.

        An error also cuts short a block that is still joining, or that waits to end. One that
        has not begun never will: its caller was interrupted before it could ask for that.
        """
        if reply.done:
            return
        if self.ended or not self.begun:
            reply.settle(self._told_late(error))
            return
        if self._waiting.get(reply) is None:
            self._waiting[reply] = error
        self._body_ended.set()
        if error is None:
            if self._workers is not None:
                self._workers.finish()
        elif self._error is None:
            self._error = error
            if self._mesh is None or self._workers is None or self._leaving:
                self._scope.cancel()
            else:
                # The peers then hear who stayed away, rather than that this rank lost patience.
                self._error_is_deadline = own_abandonment(self._mesh) is not None and (
                    without(error, lambda leaf: isinstance(leaf, self._deadlines)) is None
                )
                self._workers.stop()

    def _told_late(self, error: BaseException | None) -> BaseException | None:
        if error is None and self._mesh is not None and not self._forked:
            return failure_of(self._mesh)
        return error

    def time_out(self, reply: Reply) -> None:
        """Give up waiting for the block to end."""
        if not self.ended and self._mesh is not None and self._mesh.failure is None:
            waits = describe_waits(self._mesh)
            self.end(TimeoutError("closing timed out" + (waits and f" in {waits}")), reply)


class Withdrawn(Exception):
    """How a cancelled job ends. It never reaches the user, who is given their own exception."""
