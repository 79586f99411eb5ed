"""Runs a member's disk jobs off the event loop, one at a time and in order."""

import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Final, TypeVar

import trio

T = TypeVar("T")
DiskJob = Callable[[], None]


async def _run_in_thread(job: DiskJob) -> None:
    # The default limiter is shared with the user's threads, which could keep a write waiting.
    await trio.to_thread.run_sync(job, limiter=trio.CapacityLimiter(1))


#: Runs one blocking job, and raises what it raises. The tests' kit sets its own for each rank,
#: which takes virtual time and uses no thread. If it is cancelled, the job has run whole or not
#: at all.
disk_runner: Final[ContextVar[Callable[[DiskJob], Awaitable[None]]]] = ContextVar(
    "disk_runner", default=_run_in_thread
)


def is_simulated() -> bool:
    """Whether the tests' kit runs the jobs. It cuts no power, so nothing needs to be flushed."""
    return disk_runner.get() is not _run_in_thread


class Disk:
    """A queue of jobs. A job runs even if its caller is cancelled, and before any later job.

    So what a member has in memory is what its disk will hold, whenever a generation fails.
    """

    def __init__(self) -> None:
        #: The seconds that a job may take.
        self.patience = math.inf
        self._queue, self._jobs = trio.open_memory_channel[tuple[DiskJob, trio.Event]](math.inf)
        self._scope = trio.CancelScope()

    def while_quick(self) -> trio.CancelScope:
        """A new scope, which is cancelled if a job outlasts `patience`."""
        self._scope = trio.CancelScope()
        return self._scope

    async def serve(self, close: DiskJob) -> None:
        """The task that runs the jobs. A job's error comes out here, and so ends the member."""
        try:
            async for job, done in self._jobs:
                self._scope.deadline = trio.current_time() + self.patience
                await disk_runner.get()(job)
                self._scope.deadline = math.inf
                done.set()
        finally:
            if is_simulated():
                close()  # A rank that the kit has crashed must let go of its files at once.
            else:
                with trio.CancelScope(shield=True):
                    await _run_in_thread(close)

    async def run(self, job: Callable[[], T]) -> T:
        """Return what `job` returns, once it and all the jobs before it have run."""
        results, done = list[T](), trio.Event()
        self._queue.send_nowait((lambda: results.append(job()), done))
        await done.wait()
        return results[0]
