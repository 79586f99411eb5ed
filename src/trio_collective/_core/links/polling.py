"""Polling before sleeping, since waking a process costs more than a small call does.

A wait that polls looks at its links again and again, and yields its core between looks. Every
*slice* of time it lets the event loop turn, so that other tasks run. It gives up and sleeps after
a number of looks. Its *rivals* are the other ranks that run on its core: they need that core to
send what it waits for, so with rivals every limit is longer.
"""

import math
import os
from collections.abc import Callable
from time import perf_counter
from typing import Final

_yield_cpu: Final = getattr(os, "sched_yield", lambda: None)  # Windows has none.

#: Looks in one wait. Unlike seconds, they leave out the time that other ranks have this core.
LOOKS = 600
#: Seconds in one wait, on a core of its own. Without this limit, a slow processor's looks would
#: outlast a peer's work, and the rank would never learn that it had better sleep.
_LONGEST_POLL: Final = 500e-6
#: What a turn of the event loop counts for, in looks.
_TURN: Final = 20
#: Seconds in a slice, on a core of its own.
_SLICE: Final = 50e-6
#: With rivals, a slice lasts until each has had time for its step, but no longer than this.
_LONGEST_SLICE: Final = 2e-3
_MOST_WAITS_SAT_OUT: Final = 64

#: Seconds that a poll saves for each frame.
_WAKING: Final = 25e-6
#: Seconds that a rival may take for each frame, when the core is yielded to it.
_RANKS_STEP: Final = 100e-6
#: More rivals than this push each other out of the core's caches, so their steps are longer. If
#: that counted as a loss they would go to sleep, which makes their steps longer still.
_CROWD: Final = 8
_STEP_IN_A_CROWD: Final = 300e-6
#: A yield that takes longer than this, beyond the rivals' steps, went to a process that computes.
_LOST_YIELD: Final = 600e-6
#: The most seconds of past savings that can pay for such losses.
_MOST_SAVED: Final = 0.03
#: The longest rest from polling, as a multiple of the loss that caused it.
_LONGEST_REST: Final = 128


class Poller:
    """Decides whether a mesh's waits poll, and for how long. One wait polls at a time.

    A poll can fail to pay in two ways:
    - Nothing comes. After each such miss, twice as many waits go straight to sleep.
    - It yields the core to a busy process, and loses a whole time slice, where a sleeper would
      have been woken at once. Such losses are set against what polls have saved. When they are
      more, polling rests for a multiple of the last one, which doubles each time.
    """

    def __init__(self, rivals: int) -> None:
        self._gain = _WAKING * (1 + rivals)
        self._rivals_step = rivals * (_STEP_IN_A_CROWD if rivals > _CROWD else _RANKS_STEP)
        self._longest = math.inf if rivals else _LONGEST_POLL
        #: The frames that the wait in progress is for.
        self._frames = 0
        self._looks = self._backoff = self._sit_out = 0
        self._poll_ends = self._slice_ends = self._rest_ends = self._saved = 0.0
        self._rest = 1

    def begin(self, frames: int) -> bool:
        """Return whether to poll for this many frames. If so, `end` must follow."""
        if self._frames:
            return False
        if self._sit_out:
            self._sit_out -= 1
            return False
        now = perf_counter()
        if now < self._rest_ends:
            return False
        self._frames, self._looks, self._slice_ends = frames, LOOKS, 0.0
        self._poll_ends = now + self._longest
        return True

    def spin(self, readable: Callable[[], object]) -> bool:
        """Look until there is something to read, or this turn's slice is over."""
        now = perf_counter()
        if not self._slice_ends:
            self._slice_ends = now + min(_SLICE + self._rivals_step * self._frames, _LONGEST_SLICE)
        while self._looks > 0 and now < self._slice_ends:
            self._looks -= 1
            _yield_cpu()
            before, now = now, perf_counter()
            if now - before > _LOST_YIELD:
                self._lose(now - before, now)
            if readable():
                return True
        return False

    def another_turn(self) -> bool:
        """Return whether to poll on, now that the event loop has turned."""
        self._slice_ends = 0.0
        self._looks -= _TURN
        return self._looks > 0 and perf_counter() < self._poll_ends

    def end(self, *, hit: bool) -> None:
        frames, self._frames, self._looks = self._frames, 0, 0
        if hit:
            self._backoff >>= 1
            self._saved += self._gain * frames
        else:
            self._sit_out = self._backoff
            self._backoff = min(2 * self._backoff + 1, _MOST_WAITS_SAT_OUT)

    def _lose(self, seconds: float, now: float) -> None:
        if seconds <= _LOST_YIELD + self._rivals_step * self._frames:
            return
        if self._saved >= _MOST_SAVED:
            self._saved, self._rest = _MOST_SAVED, 1
        # A longer stop is a pause of the whole process, which sleeping would not have helped.
        seconds = min(seconds, _MOST_SAVED / 3)
        self._saved -= seconds
        if self._saved < 0:
            self._saved, self._looks = 0.0, 0
            self._rest_ends = now + seconds * self._rest
            self._rest = min(2 * self._rest, _LONGEST_REST)
