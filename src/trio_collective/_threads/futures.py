"""The future of a submitted job, and the threads on which its callbacks run."""

import concurrent.futures
import functools
import math
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, Final

import trio

from .jobs import Job, Reply
from .thread import logger, on_trio_thread

_THREAD_NAME: Final = "trio-collective callbacks"
#: Seconds for which closing waits for callbacks, which may themselves be waiting for it to return.
_GRACE: Final = 1.0


class Callbacks:
    """Runs each list of callbacks on a thread of its own, since one may wait for a later one."""

    def __init__(self) -> None:
        self._running: set[Reply] = set()

    def run(self, callbacks: list[Callable[[Any], object]], argument: object) -> None:
        def call_each() -> None:
            for callback in callbacks:
                try:
                    callback(argument)
                except BaseException:
                    logger.exception("a callback raised")

        def finished(_: object) -> None:
            self._running.discard(reply)
            reply.settle()

        self._running.add(reply := Reply())
        try:
            trio.lowlevel.start_thread_soon(call_each, finished, _THREAD_NAME)
        except RuntimeError:
            # As at the interpreter's exit. Raising here would end every mesh of the process.
            logger.exception("no thread could be started for a callback")
            finished(None)

    def join(self) -> None:
        if threading.current_thread().name != _THREAD_NAME:
            deadline = perf_counter() + _GRACE
            for reply in self._running.copy():
                reply.wait(deadline)


class Future(concurrent.futures.Future[Any]):
    """The trio thread completes it and wakes its waiters, but never runs its callbacks.

    A signal handler that raises in one of the base class's methods can leave the future's lock
    held, and the trio thread would then wait for ever. So the methods that look and wait do not
    touch that lock until the future is complete.
    """

    def __init__(
        self, job: Job, callbacks: Callbacks, wait: Callable[[Job, float, Reply], bool]
    ) -> None:
        super().__init__()
        self._job: Job | None = job
        self._callback_threads, self._wait = callbacks, wait
        self._deferred: list[Callable[[Any], object]] = []
        self._ended = Reply()
        self._may_be_done = False
        self._is_wanted: bool | None = None
        job.begin = self._begin
        job.listeners.append(self._complete)

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[Any]], object]) -> None:
        super().add_done_callback(functools.partial(_call_or_defer, fn))

    def cancel(self) -> bool:
        self._may_be_done = True
        if cancelled := super().cancel():
            self._ended.settle()
        return cancelled

    def cancelled(self) -> bool:
        return self._may_be_done and super().cancelled()

    def done(self) -> bool:
        return self._ended.done or (self._may_be_done and super().done())

    def result(self, timeout: float | None = None) -> Any:
        if not ends_within(self, timeout):
            raise TimeoutError
        try:
            return super().result()
        finally:
            del self  # An error's traceback holds this frame, and the future holds the error.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not ends_within(self, timeout):
            raise TimeoutError
        return super().exception()

    def _begin(self) -> bool:
        if self._is_wanted is None:
            self._is_wanted = self.set_running_or_notify_cancel()
        return self._is_wanted

    def _complete(self) -> None:
        job, self._job = self._job, None
        assert job is not None
        # A job that was refused has never had its turn.
        if not self._begin():
            return
        self._may_be_done = True
        if job.error is None:
            self.set_result(job.value)
        else:
            self.set_exception(job.error)
        self._ended.settle()
        if self._deferred:
            self._callback_threads.run(self._deferred, self)


def ends_within(future: Future, seconds: float | None) -> bool:
    """Wait for at most `seconds`, and return whether the future is done."""
    job = future._job
    if job is None or future.done():
        return future.done() or future._ended.wait()
    deadline = math.inf if seconds is None else perf_counter() + seconds
    return future._wait(job, deadline, future._ended)


def _call_or_defer(callback: Callable[[Future], object], future: Any) -> None:
    if on_trio_thread() and not future._ended.done:
        future._deferred.append(callback)
    else:
        callback(future)
