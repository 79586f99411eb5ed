"""The tasks that run one mesh's jobs, inside its block. All of this is for the trio thread.

Each lane that has jobs has a queue, and a worker that runs them from the front. A job stays in its
queue until it is settled, and by the time `serve` ends, every job has been settled. A worker whose
queue is empty waits for another, because that is cheaper than starting a new task.

No step looks at all the jobs, so that a program may keep any number of them waiting.
"""

import contextvars
import math
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable
from time import perf_counter
from typing import Final

import trio

from .._core import Mesh, skip_call
from . import gil
from .jobs import Job, MailLane, Reply
from .thread import TrioThread
from .timeouts import name_absent_ranks, timeout_error

#: Any finite deadline tells the engine that a call which has not begun may yet be withdrawn.
_SOME_DAY: Final = 1e12

Queue = OrderedDict[Job, None]


class Withdrawn(Exception):
    """How a cancelled job ends. It never reaches the user, who is given their own exception."""


class Workers:
    def __init__(self, refusal: Callable[[], BaseException]) -> None:
        """Jobs end with the error that `refusal` makes, except while `serve` runs."""
        self._refusal = refusal
        self._queues: dict[Hashable, Queue] = {}
        self._without_worker: deque[Queue] = deque()
        #: Each lane's latest exclusive job, until that ends.
        self._exclusive: dict[Hashable, Job] = {}
        #: The number of jobs that closing waits for.
        self._holding_open = 0
        self._idle = trio.lowlevel.ParkingLot()
        self._nursery: trio.Nursery | None = None
        self._finishing = False
        #: Whether a worker is lingering, and will take the next queue without being told.
        self._has_spare_worker = False

    async def serve(self, mesh: Mesh, thread: TrioThread, joined: Reply) -> None:
        """Run jobs until `finish` or `stop` takes effect, or the mesh fails."""
        self._mesh, self._thread, self._context = mesh, thread, contextvars.copy_context()
        try:
            async with trio.open_nursery() as self._nursery:
                try:
                    joined.settle(mesh)
                    if not self._finishing:
                        await trio.sleep_forever()
                finally:
                    self._nursery = None
        finally:
            for job in [job for queue in self._queues.values() for job in queue]:
                self._end(job, None, self._refusal())

    def start(self, job: Job) -> None:
        if self._nursery is None or self._finishing:
            return job.settle(error=self._refusal())
        if job.exclusive:
            rival = self._exclusive.get(job.lane)
            if rival is not None and rival.cancelled_with is None:
                return job.settle(error=_lane_is_busy(job, rival))
            self._exclusive[job.lane] = job
        self._holding_open += job.holds_open
        queue = self._queues.get(job.lane)
        if queue is None:
            queue = self._queues[job.lane] = Queue()
            self._without_worker.append(queue)
            if self._has_spare_worker:
                self._has_spare_worker = False
            elif not self._idle.unpark():
                # This may be run by another mesh's task, whose context variables are its own.
                self._context.run(self._add_worker, self._nursery)
        queue[job] = None

    def _cancel(self, job: Job, error: BaseException) -> None:
        """End a job with `error` as soon as possible. It may still complete first."""
        if job.cancelled_with is not None:
            return
        job.cancelled_with = error
        queue = self._queues.get(job.lane, ())
        if job not in queue:
            job.settle(error=error)  # Its caller was interrupted before it could post the job.
        elif job.scope is not None:
            job.scope.cancel()
        elif job is not next(iter(queue)):
            self._end(job, None, error)

    def time_out(self, job: Job) -> None:
        if not job.done:
            self._cancel(job, timeout_error(self._mesh, job))

    def withdraw(self, job: Job) -> None:
        """End a job with `Withdrawn`. If it completes first, put its result back if that can be."""
        job.unwanted = True
        if job.done:
            self._put_back(job)
        else:
            self._cancel(job, Withdrawn())

    def _put_back(self, job: Job) -> None:
        """Keep an unwanted job's message, and restart the receives that are waiting without it."""
        if job.put_back is None or job.value is None:
            return
        job.put_back(job.value)
        job.value = None
        assert isinstance(job.lane, MailLane)
        for lane, queue in self._queues.items():
            first = next(iter(queue))
            is_same_mailbox = isinstance(lane, MailLane) and lane.mailbox == job.lane.mailbox
            if is_same_mailbox and first.put_back is not None and first.scope is not None:
                first.scope.cancel()

    def finish(self) -> None:
        """Take no more jobs, and stop once those that hold the mesh open are done."""
        self._finishing = True
        if not self._holding_open:
            self.stop()

    def stop(self) -> None:
        self._finishing = True
        if self._nursery is not None:
            self._nursery.cancel_scope.cancel()

    def _add_worker(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._work, name=f"rank {self._mesh.rank}: worker")

    async def _work(self) -> None:
        queue, had_sole_caller = self._without_worker.popleft(), False
        while True:
            # A new scope for each job would show in a small call's time, so one serves until it
            # is cancelled.
            with trio.CancelScope() as scope:
                while not scope.cancel_called:
                    if not queue:
                        if not (had_sole_caller and self._linger()):
                            await self._idle.park()
                        queue = self._without_worker.popleft()
                    had_sole_caller = await self._run(next(iter(queue)), scope)
            if scope.cancelled_caught:
                # The job is still at the front, where it will now either end or start again.
                await name_absent_ranks(self._mesh, next(iter(queue)))

    def _linger(self) -> bool:
        """Wait a moment for the caller's next job, and return whether one came for this worker."""
        self._has_spare_worker = True
        self._thread.linger()
        # `start` clears the flag when it leaves a queue for this worker.
        came, self._has_spare_worker = not self._has_spare_worker, False
        return came

    async def _run(self, job: Job, scope: trio.CancelScope) -> bool:
        """Run a job, and return whether its caller was the only one waiting in this process."""
        if job.deadline < math.inf and job.deadline <= perf_counter():
            self.time_out(job)
        value, error = None, job.cancelled_with
        if job.begin is not None and not job.begin():
            _use_up_place(job)
        elif error is None:
            job.scope, deadline = scope, _SOME_DAY if job.may_give_up else math.inf
            if scope.deadline != deadline:
                scope.deadline = deadline
            try:
                value = await _call(job)
            except BaseException as raised:
                if _is_cancellation(raised):
                    raise
                error = raised
            finally:
                job.scope = None
        had_sole_caller = error is None and len(gil.awaited) == 1 and job in gil.awaited
        self._end(job, value, error)
        # An error's traceback holds this frame, and the cycle would keep the arguments alive.
        del job, value, error
        return had_sole_caller

    def _end(self, job: Job, value: object, error: BaseException | None) -> None:
        queue = self._queues[job.lane]
        del queue[job]
        if not queue:
            del self._queues[job.lane]
        if job.exclusive and self._exclusive.get(job.lane) is job:
            del self._exclusive[job.lane]
        self._holding_open -= job.holds_open
        # The caller may run before this task does again, and its arguments should not wait.
        job.args, job.kwargs = (), {}
        job.settle(value, error)
        if job.unwanted:
            self._put_back(job)
        if self._finishing:
            self.finish()

    def is_busy(self, lane: Hashable) -> bool:
        """Whether a new job would have to queue. Any thread may ask."""
        return lane in self._queues


def _call(job: Job) -> Awaitable[object]:
    try:
        return job.function(*job.args, **job.kwargs)
    except TypeError:
        _use_up_place(job)  # The arguments do not fit, so the method itself cannot count the call.
        raise


def _use_up_place(job: Job) -> None:
    """Otherwise this member's next collective would meet the one that the others are making."""
    if job.is_collective:
        skip_call(job.args[0], job.name, job.kwargs.get("label"))


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)


def _lane_is_busy(job: Job, rival: Job) -> trio.BusyResourceError:
    lane = f"lane {job.lane!r}" if job.lane else "the default lane"
    return trio.BusyResourceError(
        f"another caller is in {rival.name} on {lane}, so {job.name} cannot start: a lane carries "
        "one call at a time. Give each concurrent thread or task its own with group.on_lane(name)"
    )
