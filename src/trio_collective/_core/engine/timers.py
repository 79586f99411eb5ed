"""Timers for routine work, which the tests' kit can tell from a program's own deadlines.

The kit ends a test as soon as nothing is left that could wake one of its tasks. A timer that only
logs a warning, or that keeps an idle connection open, must not count as such a thing: a stuck test
would then run for ever.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio


class RoutineTimer:
    """A deadline that one task waits for, and that any task may move."""

    def __init__(self) -> None:
        self.deadline = math.inf
        self._scope = trio.CancelScope()

    def set(self, deadline: float) -> None:
        self.deadline = self._scope.deadline = deadline

    def ring_by(self, deadline: float) -> None:
        """Move the deadline, but only to an earlier time."""
        if deadline < self.deadline:
            self.set(deadline)

    async def wait(self, needed_at: Callable[[], float] = lambda: math.inf) -> None:
        """Wait for the deadline, and then clear it.

        `needed_at` gives the first time at which ringing could wake a waiting program, if any.
        """
        running = _running_timers()
        running[self] = needed_at
        try:
            with self._scope:
                await trio.sleep_forever()
        finally:
            del running[self]
        self.deadline, self._scope = math.inf, trio.CancelScope()

    @classmethod
    async def sleep(cls, seconds: float) -> None:
        """Like `trio.sleep`, for work that could never help a stuck program to go on."""
        timer = cls()
        timer.set(trio.current_time() + seconds)
        await timer.wait()

    @staticmethod
    @contextmanager
    def hidden() -> Iterator[None]:
        """Keep every routine timer out of trio's statistics, for a block that does not await."""
        deadlines = {timer: timer.deadline for timer in _running_timers()}
        try:
            for timer, needed_at in _running_timers().items():
                timer.set(max(timer.deadline, needed_at()))
            yield
        finally:
            for timer, deadline in deadlines.items():
                timer.set(deadline)


_Timers = dict[RoutineTimer, Callable[[], float]]
_timers = trio.lowlevel.RunVar[_Timers | None]("routine timers", default=None)


def _running_timers() -> _Timers:
    if (timers := _timers.get()) is None:
        _timers.set(timers := {})
    return timers
