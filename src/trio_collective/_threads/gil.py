"""Shortens the interpreter's switch interval while a call that someone waits for is moving.

A call gives up the GIL at every system call and every change of thread. If another Python thread
is busy, getting the GIL back takes a whole switch interval each time, 5 ms by default, and a call
of 50 microseconds takes 20 ms. So a caller shortens the interval as it begins to wait, and restores
it before it returns. The trio thread restores it sooner if nothing has happened for a moment, and
shortens it again when something arrives.

There is no lock here, because a signal handler may make a call in the middle of any of these
functions. Losing a race only costs some caller one long interval.
"""

import sys
from time import perf_counter
from typing import Final

#: Seconds without progress after which a call counts as idle.
_IDLE_AFTER: Final = 2e-3
#: Python keeps whole microseconds and rounds down, so a value would shrink on its way back.
_ROUNDING: Final = 0.5e-6
#: As `sys.getswitchinterval` reports it. The number is odd so that no program's own is equal.
_SHORT: Final = 1e-6 * 23

#: The jobs that a thread or an asyncio task is waiting for.
awaited: Final[set[object]] = set()
_programs_own = _SHORT
_idle_at = 0.0


def shorten() -> None:
    global _programs_own
    note_progress()
    interval = sys.getswitchinterval()
    if interval > _SHORT:
        _programs_own = interval
        sys.setswitchinterval(_SHORT + _ROUNDING)


def restore() -> None:
    # Any other value is one that the program has set meanwhile.
    if sys.getswitchinterval() == _SHORT:
        sys.setswitchinterval(_programs_own + _ROUNDING)


def note_progress() -> None:
    global _idle_at
    _idle_at = perf_counter() + _IDLE_AFTER


def shorten_if_awaited() -> None:
    if awaited:
        shorten()
        if not awaited:
            restore()  # The last caller left in between, and may have restored it too early.


def limit_sleep(deadline: float) -> float:
    """When the trio thread must wake, if it sleeps now, so that no idle call keeps it short."""
    if sys.getswitchinterval() == _SHORT and perf_counter() < _idle_at:
        return min(deadline, _idle_at)
    restore()
    return deadline
