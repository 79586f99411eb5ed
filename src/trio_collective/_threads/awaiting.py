"""Waiting for the trio thread from an asyncio task, and what a cancellation then means.

Only the trio thread can tell whether a call has happened. So a cancelled task passes that on, and
waits for the verdict. If the call has an outcome after all, the task is given that, and is
cancelled again at its next `await`. But a message is kept for the next receive: whoever cancels a
task seldom looks at its result.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, NoReturn, TypeVar

from .._core import CollectiveErrorGroup
from .block import Opener, Withdrawn
from .driver import Driver
from .jobs import Job, Reply
from .listeners import Errand
from .timeouts import own_abandonment

MeshT = TypeVar("MeshT")


def _current_task() -> asyncio.Task[Any]:
    task = None
    with contextlib.suppress(RuntimeError):
        task = asyncio.current_task()
    if task is None:
        raise RuntimeError(
            "trio_collective.asyncio is for asyncio tasks: under trio use trio_collective itself, "
            "and in plain functions trio_collective.blocking"
        )
    return task


def _call_in(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *args: object) -> None:
    try:  # noqa: SIM105, since every call passes here
        loop.call_soon_threadsafe(function, *args)
    except RuntimeError:
        pass  # the loop has closed, and left nobody to tell


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _outwait(
    task: asyncio.Task[Any], reply: Reply, on_cancel: Callable[[BaseException], object]
) -> asyncio.CancelledError | None:
    """Wait for `reply` whatever happens, and return the first cancellation that came meanwhile."""
    loop, first = task.get_loop(), None
    while True:
        future = loop.create_future()
        reply.wake = functools.partial(_call_in, loop, _wake, future)
        if reply.done:
            return first
        try:
            await future
            return first
        except asyncio.CancelledError as cancelled:
            if first is None:
                first = cancelled
                on_cancel(cancelled)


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
    # Without a trip, or a timeout shorter than one would put the same message back for ever.
    if job.reclaim is not None and not driver.block.ended and (message := job.reclaim()):
        return message
    requests = task.cancelling()
    job.may_give_up, job.holds_open = True, False
    try:
        driver.post(driver.block.start, job)
        cancelled = await _outwait(task, job, lambda _: driver.post(driver.block.cancel, job))
        if cancelled is not None and not await _is_undone(task, driver, job):
            _cancel_again(task, cancelled, requests)
            cancelled = None
    except BaseException as interrupt:
        # A signal handler has raised, or the coroutine is being closed.
        try:
            driver.leave_word((driver.block.take_back, (job, interrupt)))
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
        job.error = cancelled = None


async def _is_undone(task: asyncio.Task[Any], driver: Driver, job: Job) -> bool:
    if job.error is not None or job.salvage is None:
        return isinstance(job.error, Withdrawn)
    # It may have completed before the trio thread heard of the cancellation.
    heard = Reply()
    driver.post(heard.settle)
    await _outwait(task, heard, lambda _: None)
    return True


async def run_errand(errand: Errand) -> Any:
    task = _current_task()
    await asyncio.sleep(0)
    requests = task.cancelling()
    errand.start()
    if (cancelled := await _outwait(task, errand, lambda _: None)) is not None:
        _cancel_again(task, cancelled, requests)
    errand.thread.join_if_idle()
    return errand.unwrap()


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
            cancelled = await _outwait(host, joined, driver.fail)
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
        driver.post(driver.block.watch, watcher)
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
            return  # the interpreter is clearing away a task whose loop never finished it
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
        driver.post(driver.block.end, error, ended)
        cancelled = await _outwait(task, ended, lambda e: driver.post(driver.block.end, e, ended))
        driver.join_threads()
        if error is not None:
            # It has been raised on the trio thread too.
            BaseException.with_traceback(error, traceback)
        outcome: BaseException | None = ended.value
        if cancelled is not None and outcome is not cancelled:
            _cancel_again(task, cancelled, requests)
        return outcome
