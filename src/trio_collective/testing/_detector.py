"""Notices that nothing can ever wake a run again, and cancels the innermost watched block.

It is an instrument because a task in `wait_all_tasks_blocked` would keep a virtual clock from
jumping, and a task with a timer would keep it jumping for ever.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import attrs
import trio
import trio.testing

from .._core import hooks
from ._tasks import (
    code_of_waiting_for_idleness,
    other_threads,
    some_task_awaits,
    waits_for_descriptor,
)

logger = logging.getLogger("trio_collective.testing")

# A thread that was there before the block is most likely the test runner's, but may be the test's.
_PATIENCE_WITH_OLDER_THREADS = 2.0
_THREAD_POLL_INTERVAL = 0.1


@attrs.define(eq=False)
class Watch:
    #: Says what everything in the block is waiting in.
    describe: Callable[[], str]
    #: A quick way to tell that there is a deadline, which spares hiding the routine timers.
    has_timers: Callable[[], bool] = lambda: False
    #: Cancelled when the run is stuck.
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    #: Set when the run is stuck.
    report: str | None = None
    #: Whether it stayed stuck even so.
    stuck_in_shield: bool = False

    def give_up(self) -> None:
        self.report = (
            "this test can never finish: every task is waiting, and nothing is left to wake one"
            f"\n{self.describe()}"
        )
        # The loop may already have chosen how long to sleep, and only a token can wake it.
        trio.lowlevel.current_trio_token().run_sync_soon(self.scope.cancel)


class _Detector(trio.abc.Instrument):
    def __init__(self) -> None:
        self.watches: list[Watch] = []
        self._token = trio.lowlevel.current_trio_token()
        self._clock = trio.lowlevel.current_clock()
        self._older_threads = threading.enumerate()
        self._still_since: float | None = None
        self._alarm: threading.Timer | None = None
        self._alarm_is_queued = False
        self._named_threads = False
        self._timers_hidden = ExitStack()
        self._idleness_code = code_of_waiting_for_idleness()

    def before_io_wait(self, timeout: float) -> None:
        if self._trio_can_go_on():
            # The alarm's own wake-up is no sign of progress.
            if not self._alarm_is_queued:
                self._still_since = None
        # Look again: a thread may have woken the loop and ended since the first look.
        elif not (self._threads_may_help() or self._trio_can_go_on()):
            self._give_up(self.watches[-1])
        elif isinstance(self._clock, trio.testing.MockClock):
            # While it waits for a thread, a virtual clock would jump from one routine timer to the
            # next, and the run would never seem to stand still.
            self._timers_hidden.enter_context(hooks.RoutineTimer.hidden())

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._timers_hidden.close()

    def stop_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm.join()

    def _trio_can_go_on(self) -> bool:
        statistics = trio.lowlevel.current_statistics()
        return bool(
            statistics.tasks_runnable
            or statistics.run_sync_soon_queue_size
            or waits_for_descriptor(statistics)
            or (statistics.seconds_to_next_deadline < math.inf and self._deadline_will_wake())
            or trio.testing.active_thread_count()
            or some_task_awaits(self._idleness_code)
        )

    def _deadline_will_wake(self) -> bool:
        clock = self._clock
        frozen = (
            isinstance(clock, trio.testing.MockClock)
            and clock.rate == 0
            and clock.autojump_threshold == math.inf
        )
        if frozen:
            return trio.lowlevel.current_statistics().seconds_to_next_deadline <= 0
        if any(watch.has_timers() for watch in self.watches):
            return True
        with hooks.RoutineTimer.hidden():
            return trio.lowlevel.current_statistics().seconds_to_next_deadline < math.inf

    def _threads_may_help(self) -> bool:
        """Whether to wait on for threads that trio does not know of."""
        threads = [thread for thread in other_threads() if thread is not self._alarm]
        if not threads:
            return False
        if self._still_since is None:
            self._still_since = time.monotonic()
        out_of_patience = time.monotonic() - self._still_since > _PATIENCE_WITH_OLDER_THREADS
        if out_of_patience and all(thread in self._older_threads for thread in threads):
            return False
        if out_of_patience and not self._named_threads:
            self._named_threads = True
            names = ", ".join(repr(thread.name) for thread in threads)
            logger.warning("every task is waiting, and only these threads can wake one: %s", names)
        # A thread can end without waking the loop, so arrange to look again.
        if self._alarm is None or self._alarm.finished.is_set():
            self.stop_alarm()
            self._alarm = threading.Timer(_THREAD_POLL_INTERVAL, self._ring)
            self._alarm.start()
        return True

    def _ring(self) -> None:
        assert self._alarm is not None
        self._alarm.finished.set()
        self._alarm_is_queued = True
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(setattr, self, "_alarm_is_queued", False)

    def _give_up(self, watch: Watch) -> None:
        if watch.report is None:
            watch.give_up()
        elif not watch.stuck_in_shield:
            watch.stuck_in_shield = True
            logger.error(
                "this test can never finish, and a shielded wait keeps it from being cancelled\n%s",
                watch.describe(),
            )


def add_note(error: BaseException, note: str) -> None:
    """Like the method, which fails on an exception that is a frozen dataclass."""
    object.__setattr__(error, "__notes__", [*vars(error).get("__notes__", ()), note])


_detector: trio.lowlevel.RunVar[_Detector | None] = trio.lowlevel.RunVar("detector", default=None)


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    """Look out for a stuck run. The caller enters `watch.scope`, and reads `watch.report`."""
    detector = _detector.get()
    if detector is None:
        detector = _Detector()
        _detector.set(detector)
        trio.lowlevel.add_instrument(detector)
    detector.watches.append(watch)
    try:
        yield
    finally:
        detector.watches.remove(watch)
        if not detector.watches:
            _detector.set(None)
            detector.stop_alarm()
            with suppress(KeyError):  # trio removes an instrument that was interrupted.
                trio.lowlevel.remove_instrument(detector)
