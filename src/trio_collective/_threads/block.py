"""The task that holds a mesh's `async with` open for a body that runs on another thread.

The task leaves the block only when the real body has ended, even after a failure, and it leaves
with that body's exception. So the engine decides what the peers are told and what is raised,
exactly as it does for a trio program.

Apart from the constructor, all of this is for the trio thread, or for any thread once that one has
retired. This is safe because no method touches trio once `ended` is set.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import trio

from .._core import CollectiveErrorGroup, Mesh, MeshHandle, Message, without
from .jobs import Job, Reply
from .thread import TrioThread, logger
from .timeouts import failure_of, own_abandonment
from .workers import Workers

Opener = Callable[[], AbstractAsyncContextManager[Mesh]]


class Block:
    def __init__(self, opener: Opener, deadlines: tuple[type[BaseException], ...]) -> None:
        """`deadlines` are the body's counterparts of trio's `Cancelled` and `TooSlowError`."""
        self._opener, self._deadlines = opener, deadlines
        #: Settled with the mesh, or with why there is none.
        self.joined = Reply()
        self.begun = self.ended = self.forked = False
        self._mesh: Mesh | None = None
        self.workers = Workers(self.refusal)
        #: By mailbox and source: messages that were taken for a caller who had just given up.
        self.put_back: dict[str, dict[int, deque[Message]]] = {}
        self._scope, self._body_ended = trio.CancelScope(), trio.Event()
        self._leaving = False
        #: What the body raised, if anything; and whether that stands for a cancelled call.
        self._error: BaseException | None = None
        self._error_is_deadline = False
        #: What the `async with` raises.
        self._outcome: BaseException | None = None
        self._watchers: list[Callable[[CollectiveErrorGroup], object]] = []
        #: The callers that wait for the end, each with the error that it brought, if any.
        self._closers: dict[Reply, BaseException | None] = {}

    async def hold(self, thread: TrioThread) -> None:
        with self._scope:
            try:
                async with self._opener() as mesh:
                    self._mesh = mesh
                    # The engine raises a failure even if the body swallows its cancellation.
                    try:
                        await self.workers.serve(mesh, thread, self.joined)
                    except* trio.Cancelled:
                        pass
                    with trio.CancelScope(shield=True):
                        if not self._body_ended.is_set():
                            await MeshHandle(mesh).explained()
                        self._announce_failure()
                        await self._body_ended.wait()
                    self._leaving = True
                    if self._error is not None and not self._error_is_deadline:
                        raise self._error
            except BaseException as outcome:
                cut_short = isinstance(outcome, trio.Cancelled) and self._scope.cancel_called
                self._outcome = self._error if cut_short else outcome

    def conclude(self) -> None:
        """Called when `hold` has returned."""
        self.ended = True
        if self._error_is_deadline and self._mesh is not None and self._error is not None:
            with contextlib.suppress(Exception):  # The error may be frozen.
                self._error.add_note(str(own_abandonment(self._mesh)))
            self._outcome = self._error
        self._announce_failure()
        self._watchers.clear()
        for name, by_source in self.put_back.copy().items():
            if by_source and self._mesh is not None and self._mesh.failure is None:
                count = sum(map(len, by_source.values()))
                logger.warning("rank %d left %d unread in mailbox %r", self._mesh.rank, count, name)
        if not self.joined.done:
            self.joined.settle(error=self._outcome)
        for reply, error in self._closers.items():
            # The outcome is for whoever ended the body: one thread's exception is not another's.
            reply.settle(self._outcome if error is self._error else self._late_outcome(error))
        self._closers.clear()
        # From now on the mesh itself tells of a failure, and these would only keep frames alive.
        self._error = self._outcome = None

    def disown(self) -> None:
        self.ended = self.forked = True
        self.workers, self._watchers = Workers(self.refusal), []

    # Jobs

    def take_back(self, job: Job, interrupt: BaseException, caller: Reply | None = None) -> None:
        """Cancel a job whose caller must raise `interrupt`, and so can be given no result.

        `caller` is settled once the job is undone, or has failed the mesh. This may be repeated.
        """
        reply = caller or Reply()

        def decide() -> None:
            if job.error is None and job.put_back is None:
                # The call has happened, but its caller does not know, and might make it again.
                self.end(interrupt, reply)
            else:
                reply.settle()

        self.workers.withdraw(job)
        if job.done:
            decide()
        else:
            job.listeners.append(decide)

    def refusal(self) -> BaseException:
        """Why no more jobs can run."""
        if self.forked:
            return trio.ClosedResourceError("a mesh cannot be used in a forked child")
        failure = None if self._mesh is None else failure_of(self._mesh)
        return failure or trio.ClosedResourceError("this mesh has been closed")

    # Failing and ending

    def watch(self, watcher: Callable[[CollectiveErrorGroup], object]) -> None:
        """Call `watcher`, which must not raise or block, if the mesh fails or has failed."""
        self._watchers.append(watcher)
        if not self.forked:
            self._announce_failure()

    def _announce_failure(self) -> None:
        while self._watchers and self._mesh is not None and (failure := failure_of(self._mesh)):
            self._watchers.pop(0)(failure)

    def end(self, error: BaseException | None, reply: Reply) -> None:
        """End the body, and settle `reply` with what the block raises, as a value.

        An error also cuts short a block that is still joining, or that waits for its peers to end.
        A block that has not begun never will: its caller was interrupted before it could ask.
        """
        if reply.done:
            return
        if self.ended or not self.begun:
            reply.settle(self._late_outcome(error))
            return
        if self._closers.get(reply) is None:
            self._closers[reply] = error
        self._body_ended.set()
        if error is None:
            self.workers.finish()
        elif self._error is None:
            self._error = error
            if self._mesh is None or self._leaving:
                self._scope.cancel()
            else:
                # The peers then hear who stayed away, rather than that this rank lost patience.
                abandoned = own_abandonment(self._mesh) is not None
                self._error_is_deadline = abandoned and without(error, self._deadlines) is None
                self.workers.stop()

    def _late_outcome(self, error: BaseException | None) -> BaseException | None:
        """What the block raises for a caller that was not the one to end it."""
        if error is None and self._mesh is not None and not self.forked:
            return failure_of(self._mesh)
        return error

    def time_out_closing(self, reply: Reply) -> None:
        if not self.ended and self._mesh is not None and self._mesh.failure is None:
            waits = MeshHandle(self._mesh).describe_waits()
            self.end(TimeoutError("closing timed out" + (waits and f" in {waits}")), reply)
