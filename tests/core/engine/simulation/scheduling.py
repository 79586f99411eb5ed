"""Acts between two turns of a rank's tasks: counts them, and stops them as SIGSTOP would."""

from contextvars import ContextVar

import trio
from trio.lowlevel import Abort, reschedule, wait_task_rescheduled

_rank = ContextVar("rank", default=None)


class Supervisor(trio.abc.Instrument):
    """Knows each rank's tasks. Only the rank `pausable` can be paused, since that has a cost."""

    def __init__(self, size, pausable):
        self.tasks = [set() for _ in range(size)]
        self._pausable = pausable
        self._held = None
        self._counted, self._turns_left, self._due = (), 0, None

    def adopt(self, rank):
        """Make the current task, and all that it starts, belong to `rank`."""
        _rank.set(rank)
        self.task_spawned(trio.lowlevel.current_task())

    def set_after(self, event, rank, turns):
        """Set `event` once the tasks of `rank` have run `turns` more times."""
        self._counted, self._turns_left, self._due = self.tasks[rank], turns, event

    async def pause(self, seconds):
        """Run none of the rank's tasks for a while. Its kernel goes on answering."""
        self._held = held = []
        try:
            await trio.sleep(seconds)
        finally:
            self._held = None
            for task in held:
                reschedule(task)

    def hold(self, task):
        if self._held is not None:
            self._held.append(task)
        return self._held is not None

    def task_spawned(self, task):
        rank = task.context.get(_rank)
        if rank is not None:
            self.tasks[rank].add(task)
            if rank == self._pausable:
                task.coro = _Pausable(task, self)

    def task_exited(self, task):
        rank = task.context.get(_rank)
        if rank is not None:
            self.tasks[rank].discard(task)

    def after_task_step(self, task):
        if task in self._counted:
            self._turns_left -= 1
            if self._turns_left < 0:
                self._counted = ()
                self._due.set()


class _Pausable:
    """Stands in for a task's coroutine, and keeps back what wakes it during a pause."""

    def __init__(self, task, supervisor):
        self._task, self._coro, self._supervisor = task, task.coro, supervisor
        self._kept = []

    def __getattr__(self, name):
        return getattr(self._coro, name)

    def send(self, outcome):
        if self._kept:
            outcome = self._kept.pop()
        elif self._supervisor.hold(self._task):
            self._kept.append(outcome)
            # Its first step yields the request by which trio puts a task to sleep.
            return wait_task_rescheduled(lambda _: Abort.FAILED).send(None)  # noqa: ASYNC105
        return self._coro.send(outcome)
