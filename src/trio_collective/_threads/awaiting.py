"""Waiting for the trio thread from an asyncio task, and what a cancellation then means.

Going round asyncio's loop for an answer costs a dozen system calls, each of which gives up the GIL.
A small call is over sooner than that, so the task first waits for it in place, for as long as the
trio thread is busy with it, and holds the event loop for a millisecond at most.

Only the trio thread can tell whether a call has happened. So a cancelled task passes its
cancellation on, and waits for the answer. If the call has an outcome after all, the task is given
that, and is cancelled again at its next `await`. A message is instead put back for the next
receive, because whoever cancels a task seldom looks at its result.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable
from time import perf_counter
from types import TracebackType
from typing import Any, Final, Generic, NoReturn, TypeVar

from .._core import CollectiveErrorGroup
from . import gil
from .block import Opener
from .driver import Driver
from .jobs import Job, Reply
from .timeouts import own_abandonment
from .workers import Withdrawn

MeshT = TypeVar("MeshT")

#: For how many turns of trio's loop, and how many seconds at most, a task waits in place.
_TURNS_IN_PLACE: Final = 4
_SECONDS_IN_PLACE: Final = 1e-3 if gil.EXISTS else 0


def _current_task() -> asyncio.Task[Any]:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        raise RuntimeError(
            "trio_collective.asyncio is for asyncio tasks: under trio use trio_collective itself, "
            "and in plain functions trio_collective.blocking"
        )
    return task


def _call_in(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *args: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is left to tell.
        loop.call_soon_threadsafe(function, *args)


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _wait_out(
    task: asyncio.Task[Any], reply: Reply, on_cancel: Callable[[BaseException], object]
) -> asyncio.CancelledError | None:
    """Wait for `reply` whatever happens, and return the first cancellation that came meanwhile."""
    loop, first = task.get_loop(), None
    while not reply.done:
        future = loop.create_future()
        reply.listeners.append(functools.partial(_call_in, loop, _wake, future))
        try:
            if not reply.done:
                await future
        except asyncio.CancelledError as cancelled:
            if first is None:
                first = cancelled
                on_cancel(cancelled)
    return first


def _cancel_again(task: asyncio.Task[Any], cancelled: BaseException, requests_before: int) -> None:
    # Not at once: a timeout that ends before the next `await` must be able to withdraw its request,
    # and before Python 3.13 `uncancel` leaves a pending cancellation in place.
    def cancel() -> None:
        if task.cancelling() > requests_before and task.cancel(*cancelled.args[:1]):
            task.uncancel()

    task.get_loop().call_soon(cancel)


async def run_job(driver: Driver, job: Job) -> Any:
    task = _current_task()
    # A cancellation that is already on its way must find the call unbegun. And without this, a
    # loop of calls that all complete would put one off for ever.
    await asyncio.sleep(0)
    requests, thread, block = task.cancelling(), driver.thread, driver.block
    withdraw = block.workers.withdraw
    job.may_give_up, job.holds_open = True, False
    # A message that was put back is worth waiting for in place. A timeout that is shorter than
    # the trip to the trio thread would otherwise cancel every attempt to take it.
    deadline = math.inf if job.result_is_ready else perf_counter() + _SECONDS_IN_PLACE
    try:
        try:
            gil.begin_wait(job)
            thread.wait(driver.start(job, _TURNS_IN_PLACE), deadline)
            cancelled = await _wait_out(task, job, lambda _: thread.post(withdraw, job))
        finally:
            gil.awaited.discard(job)
            gil.restore()
        if cancelled is not None and not _is_undone(job):
            _cancel_again(task, cancelled, requests)
            cancelled = None
    except BaseException as interrupt:
        # A signal handler has raised, or the coroutine is being closed. `driver` says why this
        # asks twice.
        try:
            thread.posted.append((block.take_back, (job, interrupt)))
        finally:
            driver.take_back(job, interrupt)
        raise
    try:
        if cancelled is not None:
            raise cancelled
        if job.error is not None:
            raise job.error
        return job.value
    finally:
        job.error = job.cancelled_with = cancelled = None


def _is_undone(job: Job) -> bool:
    # The trio thread puts a result back before it starts any job that is posted from now on.
    return isinstance(job.error, Withdrawn) or (job.error is None and job.put_back is not None)


class AsyncBlock(Generic[MeshT]):
    """The `async with`. Once the mesh fails, it cancels the task that entered it, once."""

    def __init__(self, opener: Opener, wrap: Callable[[Driver], MeshT]) -> None:
        self._driver, self._wrap = Driver(opener, asyncio.CancelledError), wrap
        self._host: asyncio.Task[Any] | None = None
        self._in_body = self._cancelled_host = False

    def __enter__(self) -> NoReturn:
        raise TypeError("use `async with`; or, without asyncio, trio_collective.blocking")

    def __exit__(self, *_: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    async def __aenter__(self) -> MeshT:
        if self._host is not None:
            raise RuntimeError("a mesh's block can be entered only once")
        host = self._host = _current_task()
        self._requests = host.cancelling()
        driver, joined = self._driver, self._driver.block.joined
        driver.begin()
        try:
            cancelled = await _wait_out(host, joined, driver.fail)
        except BaseException as interrupt:
            # A signal handler has raised, or the coroutine is being closed.
            driver.fail(interrupt)
            raise
        if cancelled is not None:
            await self._leave(cancelled)
            raise cancelled
        if joined.error is not None:
            driver.join_threads()
            joined.unwrap()
        self._in_body = True
        watcher = functools.partial(_call_in, host.get_loop(), self._interrupt)
        driver.thread.post(driver.block.watch, watcher)
        return self._wrap(driver)

    def _interrupt(self, _: CollectiveErrorGroup) -> None:
        if self._in_body and self._host is not None:
            self._cancelled_host = self._host.cancel()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        host, mesh = self._host, self._driver.mesh
        assert host is not None
        self._in_body = False
        if self._driver.block.ended and isinstance(error, GeneratorExit):
            return  # The interpreter is clearing away a task whose loop never finished it.
        if self._cancelled_host:
            host.uncancel()
        own, displaced = error, None
        if isinstance(error, asyncio.CancelledError) and mesh.failure is not None:
            by_another = host.cancelling() > self._requests
            # As in trio, a failure goes before a cancellation, unless that was its cause.
            if not (by_another and own_abandonment(mesh)):
                own, displaced = None, error
        outcome = await self._leave(own)
        if displaced is not None:
            _cancel_again(host, displaced, self._requests)
        if outcome is not None and outcome is not error:
            # What the body raised is all in the outcome.
            raise outcome from outcome.__cause__

    async def _leave(self, error: BaseException | None) -> BaseException | None:
        task, driver, ended = _current_task(), self._driver, Reply()
        requests = min(task.cancelling(), self._requests)
        traceback = None if error is None else error.__traceback__
        driver.thread.post(driver.block.end, error, ended)
        cancelled = await _wait_out(
            task, ended, lambda e: driver.thread.post(driver.block.end, e, ended)
        )
        driver.join_threads()
        if error is not None:
            # Raising it on the trio thread has added that thread's frames.
            BaseException.with_traceback(error, traceback)
        outcome: BaseException | None = ended.value
        if cancelled is not None and outcome is not cancelled:
            _cancel_again(task, cancelled, requests)
        return outcome
