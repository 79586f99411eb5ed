"""A mesh on the trio thread, as other threads use it."""

import atexit
import concurrent.futures
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Self, TypeVar

from .._api.mesh import Mesh
from .._checks import as_seconds
from .._errors import CollectiveErrorGroup
from .block import Block, Opener
from .futures import CallbackThreads, attach_future
from .jobs import Job, Reply
from .thread import TrioThread, on_trio_thread, refuse_trio_thread, spawn
from .timeouts import failure_of

T = TypeVar("T")

_open_drivers: dict["Driver", None] = {}


class Driver:
    """Every method is safe from any thread, and from a signal handler.

    A method that blocks can be interrupted by a handler's exception at any point. It then tells
    the trio thread, and waits until its arguments are the caller's again.
    """

    def __init__(self, opener: Opener, *cancellations: type[BaseException]) -> None:
        self.block = Block(opener, (TimeoutError, *cancellations))
        self._thread: TrioThread | None = None
        self._callbacks = CallbackThreads()
        self._closed_by: set[threading.Thread] = set()

    @classmethod
    def open(cls, opener: Opener) -> Self:
        """Enter the context manager that `opener` returns, and raise whatever that raises."""
        refuse_trio_thread()
        driver = cls(opener)
        try:
            driver.begin()
            driver.block.joined.wait()
            driver.block.joined.unwrap()
        except BaseException as error:
            driver.leave(error)
            raise
        return driver

    @property
    def mesh(self) -> Mesh:
        """Its properties may be read anywhere; its methods are for the trio thread."""
        mesh: Mesh = self.block.joined.value
        return mesh

    # What does not block

    def begin(self) -> None:
        """Start to join. The outcome is `block.joined`."""
        spawn(self._hold, self._conclude, functools.partial(setattr, self, "_thread"))

    def _hold(self) -> Awaitable[None]:
        _open_drivers[self] = None
        self.block.begun = True
        return self.block.hold()

    def _conclude(self) -> None:
        del _open_drivers[self]
        self.block.conclude()
        self._callbacks.stop()

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Call `function` on the trio thread. If that has retired, nothing can race with us."""
        if self._thread is None or not self._thread.post(function, *args):
            function(*args)

    def submit(
        self,
        function: Callable[..., Awaitable[T]],
        *args: object,
        lane: Hashable = None,
        timeout: float = math.inf,
        background: bool = False,
    ) -> concurrent.futures.Future[T]:
        """Queue `function(*args)` on `lane`. Closing waits for it, unless it is `background`."""
        job = Job(function, args, {}, lane)
        job.deadline, job.holds_open = time.monotonic() + timeout, not background
        return self.submit_job(job)

    def submit_job(self, job: Job) -> concurrent.futures.Future[Any]:
        future = attach_future(job, self._callbacks)
        self.post(self.block.start, job)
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
            verdict = Reply()
            self.post(self.block.take_back, job, interrupt, verdict)
            verdict.wait()
            raise
        # Handlers run only where a function is entered or a loop goes round, so from here to the
        # caller none can come between the result and its owner.
        if job.error is None:
            return job.value
        try:
            raise job.error
        finally:
            job.error = job.excuse = None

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
            self._thread.join_if_retired()
        self._callbacks.join()


def _fail_open_meshes() -> None:
    """Not a normal end: that could wait for ever, and would vouch for a body that may have died."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if not isinstance(error, BaseException):
        error = RuntimeError("the process exited without closing its mesh")
    drivers = list(_open_drivers)
    # All are told first, since each may take a moment to hand over its last bytes.
    for driver in drivers:
        driver.fail(error)
    for driver in drivers:
        driver.leave(error)


def _after_fork() -> None:
    for driver in _open_drivers:
        driver.block.disown()
    # Kept, so that no finaliser of a task touches what the parent still uses.
    _disowned.extend(_open_drivers)
    _open_drivers.clear()


_disowned: list[Driver] = []
atexit.register(_fail_open_meshes)
os.register_at_fork(after_in_child=_after_fork)
