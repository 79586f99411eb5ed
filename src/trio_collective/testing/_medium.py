"""What lies between the hosts: delays, luck, cuts, and the timers that deliver late bytes."""

import heapq
import itertools
import random
from collections.abc import Callable
from typing import Protocol

import attrs
import trio

_SHORT_ODDS = 1 / 8
_HEADER_SIZED = 32


@attrs.define(eq=False)
class Timer:
    #: None once the timer is cancelled.
    callback: Callable[[], None] | None


class Timers:
    """Calls back in order of time, then of request.

    The task is a system task because the network must keep running for ranks that are
    cancelled and winding down.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._sleep = trio.CancelScope()
        self._task_ended: trio.Event | None = None

    @property
    def pending(self) -> bool:
        return bool(self._heap)

    def pending_after(self, when: float) -> bool:
        return any(due > when and timer.callback is not None for due, _, timer in self._heap)

    def call_at(self, when: float, callback: Callable[[], None]) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._heap, (when, next(self._order), timer))
        if self._task_ended is None:
            self._task_ended = trio.Event()
            trio.lowlevel.spawn_system_task(self._run, self._task_ended, name="fake network")
        elif when < self._sleep.deadline:
            self._sleep.deadline = when
        return timer

    def cancel(self, timer: Timer) -> None:
        timer.callback = None
        if self._heap and self._heap[0][2] is timer:
            # A deadline left behind would make a stuck test look as if it could go on.
            self._sleep.cancel()

    async def clear(self) -> None:
        """Drop every timer, and wait for the task to end."""
        self._heap.clear()
        self._sleep.cancel()
        while self._task_ended is not None and not self._heap:
            with trio.CancelScope(shield=True):
                await self._task_ended.wait()

    async def _run(self, ended: trio.Event) -> None:
        heap = self._heap
        try:
            while True:
                now = trio.current_time()
                while heap and (heap[0][0] <= now or heap[0][2].callback is None):
                    if (callback := heapq.heappop(heap)[2].callback) is not None:
                        callback()
                if not heap:
                    return
                with trio.CancelScope(deadline=heap[0][0]) as self._sleep:
                    await trio.sleep_forever()
        finally:
            self._task_ended = None
            ended.set()


@attrs.frozen
class Medium:
    """What all hops of a network share."""

    random: random.Random
    latency: tuple[float, float]
    buffer_size: int
    timers: Timers = attrs.Factory(Timers)

    def draw_latency(self) -> float:
        low, high = self.latency
        return low if low == high else self.random.uniform(low, high)

    def shorten(self, size: int) -> int:
        """Decide how many of `size` bytes one read or write moves."""
        luck = self.random.random()
        if luck >= _SHORT_ODDS or size < 2:
            return size
        # Half of the cuts fall near the start, or a large message's header would never be split.
        longest = size - 1 if luck < _SHORT_ODDS / 2 else min(size - 1, _HEADER_SIZED)
        return self.random.randint(1, longest)


class Sender(Protocol):
    def hop_changed(self) -> None: ...


@attrs.define(eq=False)
class Hop:
    """One direction between two hosts."""

    medium: Medium
    #: Whether bytes take any time to cross.
    slow: bool
    cut: bool = False
    #: A dict for its order, which a replay depends on.
    senders: dict[Sender, None] = attrs.Factory(dict)

    def notify(self) -> None:
        for sender in list(self.senders):
            sender.hop_changed()
