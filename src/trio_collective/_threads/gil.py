"""Shortens the interpreter's switch interval while a call has to compete with a busy thread.

A call gives up the GIL at every system call and every change of thread. If another Python thread
is busy, getting the GIL back takes a whole switch interval each time, 5 ms by default, and a call
of 50 microseconds takes 20 ms. A short interval cures that, but it is not free: every change of
thread then sets a short timer, which on a virtual machine doubles the cost of a small call.

So the interval is left alone until the trio thread finds that it was kept waiting for about that
long. For a while after that, each caller shortens the interval as it begins to wait, and restores
it before it returns. The trio thread restores it sooner if the call goes idle, and shortens it
again when something arrives.

For example, a `receive` shortens the interval, finds no mail, and the trio thread sleeps. After
10 ms it wakes only to restore the interval. Timers that wake it later change nothing. When the mail
comes, it shortens the interval again, so that the caller gets the GIL promptly.

There is no lock here, because a signal handler may make a call in the middle of any of these
functions. Losing a race costs some caller one long interval. Python cannot compare and set the
interval in one step, so a value that the program sets in that very instant can be overwritten.
"""

import sys
import sysconfig
from time import perf_counter, process_time, thread_time
from typing import Final

#: Without a GIL, the short waits that spare it gain little. They can also cost 100 ms, because
#: Python's locks then spin before they sleep, and yield the core to a busy thread each time.
EXISTS: Final = not sysconfig.get_config_var("Py_GIL_DISABLED")
#: As `sys.getswitchinterval` reports it. The number is odd so that no program's own is equal.
_SHORT: Final = 1e-6 * 7
#: Python keeps whole microseconds and rounds down, so a value would shrink on its way back.
_ROUNDING: Final = 0.5e-6
#: Seconds without progress after which a call counts as idle. A peer that has a busy thread of its
#: own is often one long interval late. With less than that, each would make the other late again.
_IDLE_AFTER: Final = 10e-3
#: Seconds for which a busy thread is taken to stay busy. Finding it again costs two long intervals.
_BUSY_FOR: Final = 2.0

#: The jobs that a thread or an asyncio task is waiting for.
awaited: Final[set[object]] = set()
_programs_own = _SHORT
_busy_until = _idle_at = 0.0
#: When an awaited call last began or had a turn, unless the trio thread has slept since.
_moving_at: float | None = None
#: The trio thread's CPU time at its last late turn, and the process's then or when a wait began.
_own_cpu = _process_cpu = 0.0


def begin_thread() -> None:
    """A new trio thread counts its CPU time from zero, so the last one's reading is no use."""
    global _own_cpu
    _own_cpu = 0.0


def begin_wait(job: object) -> None:
    """The caller must then discard `job` from `awaited`, and call `restore`."""
    global _moving_at, _process_cpu
    now = perf_counter()
    if now >= _busy_until:
        # First, or the trio thread could take the caller's earlier work for a busy thread's.
        _process_cpu = process_time()
    awaited.add(job)
    _moving_at = now
    if now < _busy_until:
        _shorten(now)


def restore() -> None:
    global _moving_at
    _moving_at = None
    # Any other value is the program's own.
    if sys.getswitchinterval() == _SHORT:
        sys.setswitchinterval(_programs_own + _ROUNDING)


def note_turn(*, was_woken: bool) -> None:
    """The trio thread has the GIL again. If it `was_woken` from a sleep, something has arrived."""
    global _moving_at, _busy_until
    before = _moving_at
    if not awaited or (before is None and not was_woken):
        return  # This turn is for a timer, or is left over from a call that has returned.
    _moving_at = now = perf_counter()
    interval = sys.getswitchinterval()
    is_late = before is not None and interval > _SHORT and now - before > 0.8 * interval
    if is_late and _another_thread_ran_for(interval / 2) and awaited:
        _busy_until = now + _BUSY_FOR
    if now < _busy_until:
        _shorten(now)
        if not awaited:
            restore()  # The last caller left in between, and may have restored it too early.


def _another_thread_ran_for(seconds: float) -> bool:
    """Whether the process has used so much CPU of late, and not on the trio thread.

    A turn is also late if it had much work of its own, or if another process had the core.
    """
    global _own_cpu, _process_cpu
    own_before, process_before = _own_cpu, _process_cpu
    _own_cpu, _process_cpu = thread_time(), process_time()
    return _own_cpu - own_before < seconds < _process_cpu - process_before


def before_sleep(deadline: float) -> float:
    """Return when the trio thread must wake at the latest, if no idle call is to keep it short."""
    global _moving_at
    _moving_at = None
    if sys.getswitchinterval() == _SHORT and perf_counter() < _idle_at:
        return min(deadline, _idle_at)
    restore()
    return deadline


def _shorten(now: float) -> None:
    global _programs_own, _idle_at
    _idle_at = now + _IDLE_AFTER
    interval = sys.getswitchinterval()
    if interval > _SHORT:
        _programs_own = interval
        sys.setswitchinterval(_SHORT + _ROUNDING)
