"""A mesh on the trio thread, as other threads use it."""

import functools
import math
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from .._checks import as_seconds
from .._core import CollectiveErrorGroup, Mesh
from . import exits
from .block import Block, Opener
from .futures import CallbackThreads, Future, attach_future
from .jobs import Job, Reply
from .thread import Post, TrioThread, on_trio_thread, refuse_trio_thread, spawn
from .timeouts import failure_of

T = TypeVar("T")


class Driver:
    """Every method is safe from any thread, and from a signal handler.

    A method that blocks can be interrupted by a handler's exception at any point. It then tells
    the trio thread, and waits until its arguments are the caller's again.
    """

    #: Whether the process's exit closes the mesh, rather than fails it.
    may_be_left_open = False
    #: Posts without waking the thread. It is one builtin call, so it is done before a second
    #: signal's handler can raise, as one does at once if the two came together.
    leave_word: Callable[[Post], None]

    def __init__(self, opener: Opener, *cancellations: type[BaseException]) -> None:
        self.block = Block(opener, (TimeoutError, *cancellations))
        self._thread: TrioThread | None = None
        self._callbacks = CallbackThreads()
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
            self.leave(error)
            raise

    @property
    def mesh(self) -> Mesh:
        """Its properties may be read anywhere; its methods are for the trio thread."""
        mesh: Mesh = self.block.joined.value
        return mesh

    # What does not block

    def begin(self) -> None:
        """Start to join. The outcome is `block.joined`."""
        spawn(self._hold, self._conclude, self._adopt)

    def _adopt(self, thread: TrioThread) -> None:
        self._thread, self.leave_word = thread, thread.posted.append

    def _hold(self) -> Awaitable[None]:
        exits.register(self)
        self.block.begun = True
        return self.block.hold()

    def _conclude(self) -> None:
        exits.unregister(self)
        self.block.conclude()
        self._callbacks.stop()

    def disown(self) -> None:
        self.block.disown()

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Call `function` on the trio thread. If that has retired, nothing can race with us."""
        assert self._thread is not None
        self._thread.post(function, *args)

    def submit(
        self,
        function: Callable[..., Awaitable[object]],
        *args: object,
        lane: Hashable = None,
        timeout: float = math.inf,
        background: bool = False,
    ) -> Future:
        """Queue `function(*args)` on `lane`. Closing waits for it, unless it is `background`."""
        job = Job(function, args, {}, lane)
        job.deadline, job.holds_open = time.monotonic() + timeout, not background
        return self.submit_job(job)

    def submit_job(self, job: Job) -> Future:
        future = attach_future(job, self._callbacks)
        try:
            self.post(self.block.start, job)
        except BaseException as interrupt:
            # Nobody would get its future.
            try:
                self.leave_word((self.block.take_back, (job, interrupt)))
            finally:
                self.take_back(job, interrupt)
            raise
        return future

    def on_failure(self, callback: Callable[[CollectiveErrorGroup], object]) -> None:
        """Call `callback` once, off the trio thread, if the mesh fails or has failed."""

        def call_off_trio_thread(failure: CollectiveErrorGroup) -> None:
            if on_trio_thread():
                self._callbacks.run([functools.partial(callback, failure)])
            else:
                callback(failure)

        if failure := failure_of(self.mesh):
            call_off_trio_thread(failure)
        else:
            self.post(self.block.watch, call_off_trio_thread)

    def fail(self, error: BaseException) -> None:
        """End the block with `error`, without waiting."""
        self.post(self.block.end, error, Reply())

    # What blocks

    def run(
        self,
        function: Callable[..., Awaitable[T]],
        *args: object,
        lane: Hashable = None,
        timeout: float = math.inf,
    ) -> T:
        """Await `function(*args)` inside the mesh's block, in its turn on `lane`.

        Raises what it raises; `TimeoutError`; the error group, once the mesh has failed; and
        `trio.ClosedResourceError`, once it has been closed.
        """
        job = Job(function, args, {}, lane)
        job.deadline = time.monotonic() + timeout
        result: T = self.run_job(job)
        return result

    def run_job(self, job: Job) -> Any:
        refuse_trio_thread()
        job.blocks = True
        try:
            self.post(self.block.start, job)
            job.wait()
        except BaseException as interrupt:
            try:
                self.leave_word((self.block.take_back, (job, interrupt)))
            finally:
                self.take_back(job, interrupt)
            raise
        # Handlers run only as a function begins, a builtin ends or a loop goes round, so from here
        # to the caller none can come between the result and its owner.
        if job.error is None:
            return job.value
        try:
            raise job.error
        finally:
            job.error = job.excuse = None

    def take_back(self, job: Job, interrupt: BaseException) -> None:
        """Wait until a job whose caller must raise `interrupt` is undone, or fails the mesh."""
        verdict = Reply()
        self.post(self.block.take_back, job, interrupt, verdict)
        if not on_trio_thread():
            verdict.wait()

    def run_sync(self, function: Callable[..., T], *args: object) -> T:
        """Call `function(*args)` on the trio thread, also after the mesh has ended."""
        if on_trio_thread():
            return function(*args)
        reply = Reply()
        self.post(reply.capture, function, *args)
        reply.wait()
        result: T = reply.unwrap()
        return result

    def close(self, timeout: float | None = None, *, error: BaseException | None = None) -> None:
        """Leave the block, and raise what that raises, unless the caller has its own `error`."""
        outcome = self.leave(error, timeout)
        if outcome is not None and error is None:
            raise outcome

    def leave(
        self, error: BaseException | None, timeout: float | None = None
    ) -> BaseException | None:
        """Leave the block, and return what that raises. A thread is told of a failure once."""
        if timeout is not None:
            timeout = as_seconds(timeout, "timeout", zero=True)
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception, not {error!r}")
        if self._thread is None or threading.current_thread() in self._closed_by:
            return error
        refuse_trio_thread()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        traceback = None if error is None else error.__traceback__
        ended = Reply()
        try:
            self.post(self.block.end, error, ended)
            if not ended.wait(deadline):
                self.post(self.block.time_out, ended)
                ended.wait()
        except BaseException as interrupt:
            ended = Reply()
            self.post(self.block.end, interrupt, ended)
            ended.wait()
            raise
        finally:
            if ended.done:
                self._closed_by.add(threading.current_thread())
                self.join_threads()
        if error is not None:
            # It has been raised on the trio thread too.
            BaseException.with_traceback(error, traceback)
        outcome: BaseException | None = ended.value
        return outcome

    def join_threads(self) -> None:
        """Once the block has ended, wait the moment that its threads take to follow."""
        if self._thread is not None:
            self._thread.join_if_idle()
        self._callbacks.join()
