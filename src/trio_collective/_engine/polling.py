"""Polling before sleeping: waking a process costs more than a small call does.

A poll only asks the kernel whether a socket is readable. The receive task does the reading, in
the scheduler turn that follows.
"""

import os
from collections.abc import Sequence
from time import perf_counter
from typing import Final

from .channel import Channel

_yield_cpu: Final = getattr(os, "sched_yield", lambda: None)

#: Looks at one call's sockets. With a core to itself, a rank takes about a microsecond for each.
LOOKS = 100
#: Seconds for which a poll may hold the event loop, when other processes take the yielded core.
_LIMIT: Final = 0.002
_MAX_BACKOFF: Final = 64


class Poller:
    """Polls while that pays, and after each miss sits out twice as many waits."""

    __slots__ = ("_backoff", "_sit_out", "enabled")

    def __init__(self) -> None:
        self.enabled = False
        self._backoff = self._sit_out = 0

    def poll(self, channels: Sequence[Channel]) -> bool:
        """Return whether something has come on every one of the channels' connections."""
        if self._sit_out:
            self._sit_out -= 1
            return False
        looks, limit = LOOKS, perf_counter() + _LIMIT
        for channel in channels:
            link = channel.link
            while not link.readable(0):
                looks -= 1
                if looks < 0 or perf_counter() > limit:
                    self._sit_out = self._backoff
                    self._backoff = min(2 * self._backoff + 1, _MAX_BACKOFF)
                    return False
                _yield_cpu()
            link.found_readable = True
        self._backoff >>= 1
        return True
