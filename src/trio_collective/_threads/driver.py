"""A mesh on the trio thread, as other threads use it.

Python runs a signal handler as a function begins, as a builtin returns, or as a loop goes round,
and whatever the handler raises appears at that point. A caller can therefore be interrupted almost
anywhere between posting a job and returning its result. Each method here then asks the trio thread,
which alone knows how far the job got, to take it back. It asks twice: first by a single
builtin call, which is done before a second handler can raise, as one does at once if two signals
came together; and then in the ordinary way, which also waits for the answer.
"""

import functools
import math
import threading
from collections.abc import Awaitable, Callable, Hashable
from time import perf_counter
from typing import Any, Final, TypeVar

from .._core import CollectiveErrorGroup, Mesh
from . import exits, gil
from .block import Block, Opener
from .futures import Callbacks, Future
from .jobs import Job, Reply
from .thread import TrioThread, on_trio_thread, refuse_trio_thread, spawn
from .timeouts import failure_of

T = TypeVar("T")

#: Turns of the event loop for which `submit` waits. A call sends in its first turn, and ends in its
#: second if it needs nothing from the peers.
_TURNS_TO_SEND: Final = 2
#: Seconds after which `submit` returns anyway, as when a slow codec holds up the trio thread.
_SEND_WITHIN: Final = 0.25


class Driver:
    """Every method is safe from any thread, and from a signal handler.

    A method that blocks can be interrupted by a handler's exception. It lets that exception out
    only once its arguments are the caller's again.
    """

    #: Whether the process's exit closes the mesh, rather than fails it.
    may_be_left_open = False
    #: From `begin` on.
    thread: TrioThread

    def __init__(self, opener: Opener, *cancellations: type[BaseException]) -> None:
        self.block = Block(opener, (TimeoutError, *cancellations))
        self._callbacks = Callbacks()
        self._closed_by: set[threading.Thread] = set()

    def open(self, wrap: Callable[["Driver"], T]) -> T:
        """Enter the opener's context manager, and return `wrap(self)`, or leave nothing open."""
        refuse_trio_thread()
        try:
            self.begin()
            self.block.joined.wait()
            self.block.joined.unwrap()
            return wrap(self)
        except BaseException as error:
            if hasattr(self, "thread"):
                self.leave(error)
            raise

    @property
    def mesh(self) -> Mesh:
        """Its properties may be read anywhere; its methods are for the trio thread."""
        mesh: Mesh = self.block.joined.value
        return mesh

    # What does not wait for a peer

    def begin(self) -> None:
        """Start to join. The outcome is `block.joined`."""
        spawn(self._hold, self._conclude, functools.partial(setattr, self, "thread"))

    def _hold(self) -> Awaitable[None]:
        exits.register(self)
        self.block.begun = True
        return self.block.hold(self.thread)

    def _conclude(self) -> None:
        exits.open_meshes.pop(self)
        self.block.conclude()

    def submit(
        self,
        function: Callable[..., Awaitable[object]],
        *args: object,
        lane: Hashable = None,
        background: bool = False,
    ) -> Future:
        """Queue `function(*args)` on `lane`. Closing waits for it, unless it is `background`.

        If nothing is queued before it, it has run up to its first `await` when this returns.
        """
        job = Job(function, args, {}, lane)
        job.holds_open = not background
        return self.submit_job(job)

    def submit_job(self, job: Job) -> Future:
        future = Future(job, self._callbacks, self.wait)
        try:
            if on_trio_thread() or self.block.ended or self.block.workers.is_busy(job.lane):
                self.thread.post(self.block.workers.start, job)
            else:
                # Otherwise nothing would be sent until the caller next gave up the GIL.
                self.wait(job, perf_counter() + _SEND_WITHIN, self.start(job, _TURNS_TO_SEND))
        except BaseException as interrupt:
            # Nobody would get its future. The module's docstring says why this asks twice.
            try:
                self.thread.posted.append((self.block.take_back, (job, interrupt)))
            finally:
                self.take_back(job, interrupt)
            raise
        return future

    def start(self, job: Job, turns: int) -> Reply:
        """Queue a job, without waking the thread.

        The reply comes once the job has ended, has gone to sleep, or has had so many `turns`.
        """
        paused = Reply()
        job.listeners.append(paused.settle)
        self.thread.posted.append((self.block.workers.start, (job,)))
        self.thread.posted.append((self.thread.settle_after_turns, (paused, turns)))
        return paused

    def on_failure(self, callback: Callable[[CollectiveErrorGroup], object]) -> None:
        """Call `callback` once, off the trio thread, if the mesh fails or has failed."""
        if not on_trio_thread() and (failure := failure_of(self.mesh)):
            callback(failure)
        else:
            self.thread.post(self.block.watch, functools.partial(self._callbacks.run, [callback]))

    def fail(self, error: BaseException) -> None:
        """End the block with `error`, without waiting."""
        self.thread.post(self.block.end, error, Reply())

    # What blocks

    def run(self, function: Callable[..., Awaitable[T]], *args: object, lane: Hashable = None) -> T:
        """Await `function(*args)` inside the mesh's block, in its turn on `lane`.

        Raises what it raises; the error group, once the mesh has failed; and
        `trio.ClosedResourceError`, once it has been closed.
        """
        result: T = self.run_job(Job(function, args, {}, lane))
        return result

    def run_job(self, job: Job) -> Any:
        refuse_trio_thread()
        try:
            self.thread.posted.append((self.block.workers.start, (job,)))
            if not self.wait(job, job.deadline, job):
                self.thread.post(self.block.workers.time_out, job)
                job.wait()
        except BaseException as interrupt:
            # The module's docstring says why this asks twice.
            try:
                self.thread.posted.append((self.block.take_back, (job, interrupt)))
            finally:
                self.take_back(job, interrupt)
            raise
        # No handler can run between here and the caller, so the result cannot be lost.
        if job.error is None:
            return job.value
        try:
            raise job.error
        finally:
            job.error = job.cancelled_with = None

    def wait(self, job: Job, deadline: float, reply: Reply) -> bool:
        """Wake the thread, and wait until `deadline` for a `reply` that tells of `job`."""
        if self.block.forked:
            raise self.block.refusal()
        refuse_trio_thread()
        try:
            gil.begin_wait(job)
            return self.thread.wait(reply, deadline)
        finally:
            gil.awaited.discard(job)
            gil.restore()

    def take_back(self, job: Job, interrupt: BaseException) -> None:
        """Wait until a job whose caller must raise `interrupt` is undone, or fails the mesh."""
        reply = Reply()
        self.thread.post(self.block.take_back, job, interrupt, reply)
        if not on_trio_thread():
            reply.wait()

    def run_sync(self, function: Callable[..., T], *args: object) -> T:
        """Call `function(*args)` on the trio thread, also after the mesh has ended."""
        if on_trio_thread():
            return function(*args)
        reply = Reply()
        self.thread.post(reply.capture, function, *args)
        reply.wait()
        result: T = reply.unwrap()
        return result

    def leave(
        self, error: BaseException | None, timeout: float | None = None
    ) -> BaseException | None:
        """Leave the block, and return what that raises. A thread is told of a failure once."""
        if threading.current_thread() in self._closed_by:
            return error
        refuse_trio_thread()
        deadline = perf_counter() + (math.inf if timeout is None else timeout)
        traceback = None if error is None else error.__traceback__
        ended = Reply()
        try:
            self.thread.post(self.block.end, error, ended)
            if not ended.wait(deadline):
                self.thread.post(self.block.time_out_closing, ended)
                ended.wait()
        except BaseException as interrupt:
            ended = Reply()
            self.thread.post(self.block.end, interrupt, ended)
            ended.wait()
            raise
        finally:
            if ended.done:
                self._closed_by.add(threading.current_thread())
                self.join_threads()
        if error is not None:
            # Raising it on the trio thread has added that thread's frames.
            BaseException.with_traceback(error, traceback)
        outcome: BaseException | None = ended.value
        return outcome

    def join_threads(self) -> None:
        """Once the block has ended, wait the moment that its threads take to follow."""
        self.thread.join_if_idle()
        if not self.block.forked:
            self._callbacks.join()
