"""When a call should poll before it sleeps: waking a process costs more than a small call."""

import os
from typing import Final

yield_cpu = getattr(os, "sched_yield", lambda: None)

#: Scheduler turns that one wait may spend. Every other task runs in each of them.
TURNS: Final = 16
_MAX_BACKOFF: Final = 64


class Poller:
    """Polls while that pays, and after each miss sits out twice as many waits."""

    __slots__ = ("_backoff", "_sit_out", "enabled")

    def __init__(self) -> None:
        self.enabled = False
        self._backoff = self._sit_out = 0

    def turns(self) -> int:
        if self._sit_out:
            self._sit_out -= 1
            return 0
        return TURNS if self.enabled else 0

    def hit(self) -> None:
        self._backoff >>= 1

    def missed(self) -> None:
        self._sit_out = self._backoff
        self._backoff = min(2 * self._backoff + 1, _MAX_BACKOFF)
