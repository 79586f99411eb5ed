"""Jobs that nobody waits for, and the threads on which their callbacks run."""

import concurrent.futures
import functools
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Final

import trio

from .jobs import Job, Reply
from .thread import on_trio_thread, refuse_trio_thread

logger: Final = logging.getLogger("trio_collective")

FORKED: Final = "a mesh cannot be used in a forked child"
#: Seconds for which closing waits for callbacks, which may themselves be waiting for it to return.
_GRACE: Final = 1.0


class CallbackThreads:
    """Runs each batch of callbacks at once, since one may block until a later one has run."""

    def __init__(self) -> None:
        self._batches: queue.SimpleQueue[list[Callable[[], object]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._stopped = False

    def run(self, callbacks: list[Callable[[], object]]) -> None:
        """For the trio thread only, as is `stop`."""
        self._batches.put(callbacks)
        if self._stopped or not self._idle.acquire(blocking=False):
            thread = threading.Thread(
                target=self._serve, name="trio-collective callbacks", daemon=True
            )
            try:
                thread.start()
            except RuntimeError:
                # As at the interpreter's exit. Raising here would end every mesh of the process.
                logger.exception("no thread could be started for a callback")
                return
            self._threads.append(thread)
            if self._stopped:
                self._batches.put(None)

    def stop(self) -> None:
        self._stopped = True
        for _ in self._threads:
            self._batches.put(None)

    def join(self) -> None:
        if threading.current_thread() not in self._threads:
            deadline = time.monotonic() + _GRACE
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while (callbacks := self._batches.get()) is not None:
            while callbacks:
                try:
                    callbacks.pop(0)()
                except BaseException:
                    logger.exception("a callback raised")
            self._idle.release()


class Future(concurrent.futures.Future[Any]):
    """The trio thread sets it, which wakes its waiters, but never runs its callbacks.

    A signal handler that raises in one of the base class's methods can leave its lock held, and
    the trio thread would then wait for ever. So looking and waiting keep off that until the end.
    """

    def __init__(self) -> None:
        super().__init__()
        self._put_off: list[Callable[[], object]] = []
        self._sleepers: list[Reply] = []
        self._may_be_done = False
        self._process = os.getpid()

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[Any]], object]) -> None:
        super().add_done_callback(functools.partial(_call_or_put_off, fn))

    def cancel(self) -> bool:
        self._may_be_done = True
        if cancelled := super().cancel():
            self._wake_sleepers()
        return cancelled

    def cancelled(self) -> bool:
        return self._may_be_done and super().cancelled()

    def done(self) -> bool:
        return self._may_be_done and super().done()

    def result(self, timeout: float | None = None) -> Any:
        if not ends_within(self, timeout):
            raise TimeoutError
        try:
            return super().result()
        finally:
            del self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not ends_within(self, timeout):
            raise TimeoutError
        return super().exception()

    def _wake_sleepers(self) -> None:
        for sleeper in self._sleepers.copy():
            sleeper.settle()


def ends_within(future: Future, seconds: float | None) -> bool:
    if future.done():
        return True
    if future._process != os.getpid():
        raise trio.ClosedResourceError(FORKED)
    refuse_trio_thread()
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    future._sleepers.append(sleeper := Reply())
    try:
        return future.done() or sleeper.wait(deadline)
    finally:
        future._sleepers.remove(sleeper)


def _call_or_put_off(callback: Callable[[Future], object], future: Any) -> None:
    if on_trio_thread():
        future._put_off.append(functools.partial(callback, future))
    else:
        callback(future)


def attach_future(job: Job, threads: CallbackThreads) -> Future:
    """Return a future that takes the job's outcome, and can cancel it until it begins."""
    future = Future()
    wanted: bool | None = None

    def begin() -> bool:
        nonlocal wanted
        if wanted is None:
            wanted = future.set_running_or_notify_cancel()
        return wanted

    def complete() -> None:
        # A job that is refused has never had its turn.
        if not begin():
            return
        future._may_be_done = True
        if job.error is None:
            future.set_result(job.value)
        else:
            future.set_exception(job.error)
        future._wake_sleepers()
        if future._put_off:
            callbacks, future._put_off = future._put_off, []
            threads.run(callbacks)

    job.begin, job.wake = begin, complete
    return future
