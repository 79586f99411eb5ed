"""Makes a virtual clock wait for work that takes real time.

trio's `MockClock` jumps to the next deadline whenever no task can run, even if a task is only
waiting for a thread or a subprocess. A thread of 50 ms would then miss every deadline in the test.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio
import trio.testing

from ._tasks import waits_for_descriptor, waits_for_thread

# The real work may itself be waiting for a timer, such as the one that ends a subprocess. So after
# this many real seconds the clock stops standing still, and runs at real speed.
_LONGEST_STANDSTILL = 2.0


class _ClockHolder(trio.abc.Instrument):
    def __init__(self, clock: trio.testing.MockClock) -> None:
        self._clock = clock
        self._token = trio.lowlevel.current_trio_token()
        #: Exists while the clock is held, and ends its standstill.
        self._timer: threading.Timer | None = None
        self._rate, self._threshold = clock.rate, clock.autojump_threshold

    def before_io_wait(self, timeout: float) -> None:
        statistics = trio.lowlevel.current_statistics()
        if statistics.tasks_runnable:
            return
        if not (waits_for_descriptor(statistics) or waits_for_thread()):
            self.release()
        elif self._timer is None and self._clock.autojump_threshold < math.inf:
            self._hold()

    def _hold(self) -> None:
        def run_at_real_speed() -> None:
            if self._timer is timer:
                self._clock.rate = self._rate or 1

        self._rate, self._threshold = self._clock.rate, self._clock.autojump_threshold
        self._set_threshold(math.inf)
        timer = threading.Timer(_LONGEST_STANDSTILL, self._token.run_sync_soon, [run_at_real_speed])
        self._timer = timer
        timer.start()

    def release(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
            self._timer = None
            self._clock.rate = self._rate
            self._set_threshold(self._threshold)

    def _set_threshold(self, threshold: float) -> None:
        self._clock.autojump_threshold = threshold
        # The loop has already chosen whether to jump or to sleep. Waking it makes it choose again.
        self._token.run_sync_soon(lambda: None)


@contextmanager
def waiting_for_real_work(clock: trio.testing.MockClock) -> Iterator[None]:
    """Keep `clock` from jumping while a task waits for a thread, a subprocess or a real socket."""
    holder = _ClockHolder(clock)
    trio.lowlevel.add_instrument(holder)
    try:
        yield
    finally:
        holder.release()
        with suppress(KeyError):  # trio removes an instrument that was interrupted.
            trio.lowlevel.remove_instrument(holder)
