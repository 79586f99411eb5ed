"""Keeps the trio thread on the core of a caller that makes one call after another.

The two threads take turns, so together they need one core. When every core has a rank, Linux can
leave each rank's trio thread on another rank's core. The ranks then wait for each other's threads,
and a small call takes more than twice as long. Since every core is equally busy, the kernel sees
nothing to correct. So the trio thread moves itself, by allowing itself one core and then again all
that it had. The kernel may move it on at once, but it remembers that list, so the thread will not
use cores that its cgroup is given later.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Final

#: Seconds between two moves. Where cores are idle, the kernel undoes each move, so the pause grows.
_SHORTEST_PAUSE: Final = 0.005
_LONGEST_PAUSE: Final = 1.0

if sys.platform == "linux" and sys.implementation.name == "cpython":
    # Unlike `CDLL`, this keeps the GIL during a call.
    current_core: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu

    def _move_to(core: int) -> None:
        with contextlib.suppress(OSError):
            # A seccomp filter may kill the process for this call, as systemd's do by default, and
            # there is no way to ask it first.
            if b"\nSeccomp:\t0\n" not in Path("/proc/thread-self/status").read_bytes():
                return
            allowed = os.sched_getaffinity(0)
            if core in allowed:
                os.sched_setaffinity(0, {core})
                # Anything else was set from outside in the meantime, as by `taskset`.
                if os.sched_getaffinity(0) == {core}:
                    os.sched_setaffinity(0, allowed)

else:

    def current_core() -> int:
        return 0

    def _move_to(core: int) -> None:
        """No two threads ever seem to be apart."""


class Follower:
    def __init__(self) -> None:
        #: The core on which a caller last began to wait.
        self.callers_core = 0
        self._pause, self._pause_ends = _SHORTEST_PAUSE, 0.0

    def follow(self) -> None:
        if current_core() == self.callers_core:
            self._pause = _SHORTEST_PAUSE
        elif (now := perf_counter()) > self._pause_ends:
            self._pause_ends = now + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            _move_to(self.callers_core)
