"""The tasks that wait on their peers, and the lanes and mailboxes on which they wait.

A waiting call does not sleep in a memory channel's `receive`, because it may need frames from many
channels, and must also wake when the mesh fails. It sleeps as a `Wait`. Whoever puts a frame in a
channel wakes the wait on that route, which then takes whatever has come.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from ..tag import Tag
from ..wire.limits import MAX_ROUTES, WireError
from ..wire.native import MAILBOX, route_name
from .timers import RoutineTimer

RECENT_CALLS: Final = 6

#: Is called when a wait ends, with its tag less the sequence number and label, that number, the
#: times at which it began and ended, the rank that it waited for last, and the label.
WaitListener = Callable[[Tag, int, float, float, int | None, int | str | None], None]


class Wait(ABC):
    """One call, as the engine sees it. Whoever changes what it waits for calls `wake`."""

    __slots__ = ("_task", "began", "quiet")

    def __init__(self, began: float, *, quiet: bool) -> None:
        self._task: Task | None = None
        self.began = began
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
        """Note that something that this waited for has happened, and wake it."""
        self.wake()

    async def sleep(self) -> None:
        self._task = current_task()
        await wait_task_rescheduled(self._abort)

    def _abort(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED


class SimpleWait(Wait):
    """A wait for mail, for a stop or for the end of the block: anything but a collective."""

    __slots__ = ("_awaited", "_tag")

    def __init__(
        self, tag: Tag, awaited: Callable[[], list[int]], began: float, *, quiet: bool
    ) -> None:
        super().__init__(began, quiet=quiet)
        self._tag, self._awaited = tag, awaited

    @property
    def tag(self) -> Tag:
        return self._tag

    def awaited(self) -> list[int]:
        return self._awaited()


class Queue:
    """Waits that compete for the same events. Only one can use each, so only the first is woken."""

    def __init__(self) -> None:
        self._sleepers: OrderedDict[Wait, None] = OrderedDict()

    async def sleep(self, wait: Wait) -> None:
        self._sleepers[wait] = None
        try:
            await wait.sleep()
        finally:
            self._sleepers.pop(wait, None)

    def wake_first(self) -> None:
        while self._sleepers:
            wait, _ = self._sleepers.popitem(last=False)
            # Skip a wait that has just been cancelled, since it would waste the event.
            if wait._task is not None:
                return wait.wake()


class Route:
    """A lane or a mailbox: an independent order of messages to and from every peer."""

    __slots__ = ("call", "calls", "is_mailbox", "key", "name", "receivers", "sequences", "waited")

    def __init__(self, key: bytes) -> None:
        self.key, self.name, self.is_mailbox = key, route_name(key), key.startswith(MAILBOX)
        #: A lane's call in progress.
        self.call: Wait | None = None
        #: A mailbox's receivers, by the rank that they wait for. The key None means any rank.
        self.receivers: dict[int | None, Queue] = {}
        #: Each group's last sequence number.
        self.sequences: dict[int | str, int] = {}
        #: For the statistics: the calls made here, and the seconds that they waited.
        self.calls = 0
        self.waited = 0.0

    def wake_receivers(self, source: int) -> None:
        for wanted in (source, None):
            if (queue := self.receivers.get(wanted)) is not None:
                queue.wake_first()


class Waits:
    """Every route and wait of one mesh, and its last calls. It touches nothing else."""

    def __init__(self, stall_warning: float) -> None:
        self.stall_warning = stall_warning
        self.now = trio.lowlevel.current_clock().current_time
        self.routes: dict[bytes, Route] = {}
        #: The last calls that took a place in their group's order.
        self.recent: deque[Wait] = deque(maxlen=RECENT_CALLS)
        self.listeners: list[WaitListener] = []
        #: The watchdog's timer. Calls only ever move it to an earlier time.
        self.alarm = RoutineTimer()
        self._others: dict[Wait, None] = {}

    def __iter__(self) -> Iterator[Wait]:
        """The waits in progress, collectives first."""
        calls = [route.call for route in self.routes.values() if route.call is not None]
        return iter([*calls, *self._others])

    def route(self, key: bytes) -> Route:
        route = self.routes.get(key)
        if route is None:
            if len(self.routes) >= MAX_ROUTES:
                raise WireError(f"more lanes and mailboxes than the limit of {MAX_ROUTES}")
            route = self.routes[key] = Route(key)
        return route

    def wake_all(self) -> None:
        for wait in self:
            wait.wake()

    def watch(self, wait: Wait) -> None:
        """Have the watchdog look at a wait that is about to sleep."""
        if not wait.quiet:
            self.alarm.ring_by(wait.began + self.stall_warning)

    @contextmanager
    def during(self, wait: Wait, mailbox: Route | None = None) -> Iterator[None]:
        """Count a `SimpleWait` among the waits in progress, for as long as the block lasts."""
        self._others[wait] = None
        self.watch(wait)
        awaited = wait.awaited() if self.listeners else []
        try:
            yield
        finally:
            del self._others[wait]
            if mailbox is not None:
                mailbox.waited += self.now() - wait.began
            for listener in self.listeners:
                awaited = wait.awaited() or awaited
                last = awaited[0] if len(awaited) == 1 else None
                listener(wait.tag, 0, wait.began, self.now(), last, None)

    def recent_calls(self) -> tuple[Tag, ...]:
        return tuple(call.tag for call in self.recent)
