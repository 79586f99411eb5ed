"""A task that waits on its peers, and the lane or mailbox on which it waits."""

import math
from abc import ABC, abstractmethod

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from .._tag import Tag
from .._wire.native import MAILBOX, route_name


class Wait(ABC):
    """One call, as the engine sees it. Whoever changes what it waits for calls `wake`."""

    __slots__ = ("_task", "probe_at", "quiet", "since")

    def __init__(self, *, quiet: bool = False) -> None:
        self._task: Task | None = None
        #: When it first went to sleep.
        self.since = math.inf
        #: When it is next worth looking for a deadlock that it is part of.
        self.probe_at = math.inf
        #: Whether the watchdog has logged it, or never should.
        self.quiet = quiet

    @property
    @abstractmethod
    def tag(self) -> Tag: ...

    @abstractmethod
    def awaited(self) -> list[int]:
        """The ranks from which it needs something next."""

    def wake(self) -> None:
        task = self._task
        if task is not None:
            self._task = None
            reschedule(task)

    def moved(self) -> None:
        """Something that it waited for has happened."""
        self.wake()

    async def sleep(self) -> None:
        self._task = current_task()
        await wait_task_rescheduled(self._abort)

    def _abort(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED


class Route:
    """A lane or a mailbox: an independent order of messages to and from every peer."""

    __slots__ = ("calls", "is_mailbox", "key", "name", "sequences", "waited", "waits")

    def __init__(self, key: bytes) -> None:
        self.key, self.name, self.is_mailbox = key, route_name(key), key.startswith(MAILBOX)
        #: The calls in progress, as an ordered set. A lane has at most one.
        self.waits: dict[Wait, None] = {}
        #: Each group's last sequence number.
        self.sequences: dict[int | str, int] = {}
        self.calls = 0
        self.waited = 0.0


class Alarm:
    """The watchdog's one timer. Calls only ever bring it forward, so they need none."""

    def __init__(self) -> None:
        self.deadline = math.inf
        self._scope = trio.CancelScope()

    def set(self, deadline: float) -> None:
        self.deadline = self._scope.deadline = deadline

    def ring_by(self, deadline: float) -> None:
        if deadline < self.deadline:
            self.set(deadline)

    async def wait(self) -> None:
        with self._scope:
            await trio.sleep_forever()
        self.deadline, self._scope = math.inf, trio.CancelScope()
