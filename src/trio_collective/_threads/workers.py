"""The tasks that run one mesh's jobs, inside its block. All of this is for the trio thread.

Invariants:
- A job that has not been settled is in its lane's queue, and only the first of a queue runs.
- Each queue has a worker. A worker with no queue parks, since starting a task costs more.
- When `serve` ends, every job has been settled.
"""

import contextvars
import math
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Final

import trio

from .._core import Mesh
from .jobs import Job
from .thread import linger
from .timeouts import Expiry

#: Any finite deadline tells the engine that a call which has not begun may yet be withdrawn.
_SOME_DAY: Final = 1e12


class Workers:
    def __init__(self, mesh: Mesh, refusal: Callable[[], BaseException]) -> None:
        self._mesh, self._refusal = mesh, refusal
        self._queues: dict[Hashable, deque[Job]] = {}
        self._unattended: deque[deque[Job]] = deque()
        self._idle = trio.lowlevel.ParkingLot()
        self._nursery: trio.Nursery | None = None
        self._context = contextvars.copy_context()
        self._finishing = False
        #: Whether a worker is awake, and will take the next queue without being told.
        self._lingering = False
        # One timer for all jobs: the engine does not look for deadlocks under a deadline.
        self._timer, self._due = trio.CancelScope(), math.inf

    async def serve(self, started: Callable[[], object]) -> None:
        """Run jobs until `finish` or `stop` has had its way, or the mesh fails."""
        try:
            async with trio.open_nursery() as self._nursery:
                try:
                    started()
                    await self._keep_time()
                finally:
                    self._nursery = None
        finally:
            for job in self._jobs():
                job.settle(error=self._refusal())
            self._queues.clear()
            self._unattended.clear()

    def start(self, job: Job) -> None:
        if self._nursery is None or self._finishing:
            job.settle(error=self._refusal())
            return
        queue = self._queues.get(job.lane)
        if queue is None:
            queue = self._queues[job.lane] = deque((job,))
            self._unattended.append(queue)
            if self._lingering:
                self._lingering = False
            elif not self._idle.unpark():
                # This may be run by another mesh's task, whose context variables are its own.
                self._context.run(self._add_worker, self._nursery)
        elif job.exclusive and (rival := _exclusive_in(queue)):
            job.settle(error=_busy(job, rival))
            return
        else:
            queue.append(job)
        if job.deadline < self._due:
            self._ring_at(job.deadline)

    def cancel(self, job: Job, excuse: Callable[[], BaseException]) -> None:
        """End a job as soon as may be. It may still complete. It need never have been started."""
        if job.done or job.excuse is not None:
            return
        job.excuse = excuse
        queue = self._queues.get(job.lane, deque())
        if job.scope is not None:
            job.scope.cancel()
        elif not queue or queue[0] is not job:
            if job in queue:
                queue.remove(job)
            job.settle(error=excuse())
            self._stop_if_finished()

    def salvage(self, job: Job) -> None:
        """Keep an unwanted job's message, and start again the receives that wait without it."""
        if job.salvage is None or job.value is None:
            return
        job.salvage(job.value)
        job.value = None
        assert isinstance(job.lane, tuple)
        for lane, (first, *_) in self._queues.items():
            if isinstance(lane, tuple) and lane[:2] == job.lane[:2] and first.scope is not None:
                first.scope.cancel()

    def finish(self) -> None:
        """Take no more jobs, and stop once those that hold the mesh open are done."""
        self._finishing = True
        self._stop_if_finished()

    def stop(self) -> None:
        self._finishing = True
        if self._nursery is not None:
            self._nursery.cancel_scope.cancel()

    def _stop_if_finished(self) -> None:
        if self._finishing and not any(
            job.holds_open for queue in self._queues.values() for job in queue
        ):
            self.stop()

    def _jobs(self) -> list[Job]:
        return [job for queue in self._queues.values() for job in queue]

    def _add_worker(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._work, name=f"rank {self._mesh.rank}: worker")

    async def _work(self) -> None:
        while True:
            caller_is_back = await self._empty(self._unattended.popleft())
            if caller_is_back and not (self._queues and any(job.blocks for job in self._jobs())):
                self._lingering = True
                linger()
                if not self._lingering:
                    continue
                self._lingering = False
            await self._idle.park()

    async def _empty(self, queue: deque[Job]) -> bool:
        """Run a queue's jobs, and say whether the last one's caller is likely to call again."""
        caller_is_back = False
        while queue:
            job = queue[0]
            value = error = None
            if job.deadline < math.inf and job.deadline <= time.monotonic():
                self._expire(job)
            if job.excuse is not None:
                error = job.excuse()
            elif job.begin is None or job.begin():
                job.scope = trio.CancelScope(deadline=_SOME_DAY if job.may_give_up else math.inf)
                with job.scope:
                    try:
                        value = await job.function(*job.args, **job.kwargs)
                    except BaseException as raised:
                        if _is_cancellation(raised):
                            raise
                        error = raised
                if job.scope.cancelled_caught:
                    if job.excuse is None:
                        continue  # by `salvage`
                    if isinstance(job.excuse, Expiry):
                        await job.excuse.learn_who_stayed_away()
                    error = job.excuse()
            queue.popleft()
            if not queue:
                del self._queues[job.lane]
            caller_is_back = job.blocks and error is None
            job.settle(value, error)
            if job.unwanted:
                self.salvage(job)
            self._stop_if_finished()
            # An error's traceback holds this frame.
            del job, value, error
        return caller_is_back

    async def _keep_time(self) -> None:
        while True:
            with self._timer:
                await trio.sleep_forever()
            self._timer = trio.CancelScope()
            self._expire_overdue()

    def _expire_overdue(self) -> None:
        now, due = time.monotonic(), math.inf
        for job in self._jobs():
            if job.deadline <= now:
                self._expire(job)
            else:
                due = min(due, job.deadline)
        self._ring_at(due)

    def _ring_at(self, due: float) -> None:
        self._due = due
        self._timer.deadline = trio.current_time() + (due - time.monotonic())

    def _expire(self, job: Job) -> None:
        if job.excuse is None:
            self.cancel(job, Expiry(self._mesh, job))


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)


def _exclusive_in(queue: deque[Job]) -> Job | None:
    return next((job for job in queue if job.exclusive and job.excuse is None), None)


def _busy(job: Job, rival: Job) -> trio.BusyResourceError:
    lane = f"lane {job.lane!r}" if job.lane else "the default lane"
    return trio.BusyResourceError(
        f"another caller is in {rival.name} on {lane}, so {job.name} cannot start: a lane carries "
        "one call at a time. Give each concurrent thread or task its own with group.on_lane(name)"
    )
