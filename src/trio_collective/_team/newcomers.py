"""How long a leader waits for a newcomer, and how long it puts off one that has failed to join.

The others stand still while a newcomer joins. So each has a time limit, and the pause after a
failure grows faster than that limit does. Newcomers are known by address, which outlasts restarts.
"""

import math
from collections.abc import Sequence
from typing import Final

import attrs

from .messages import MAX_CONTACTS

#: Seconds that a newcomer has to take up a proposal, and then to take the state. Both double, up to
#: three times, when it runs out of time, so that a large state gets through in the end.
ANSWERING_TIME: Final = 2.0
JOINING_TIME: Final = 30.0


@attrs.define
class _History:
    failures: int = 0
    timeouts: int = 0
    put_off_until: float = -math.inf


class Suspects:
    """The newcomers that were in a proposal which never began."""

    def __init__(self) -> None:
        self._histories: dict[str, _History] = {}

    def __contains__(self, address: str) -> bool:
        return address in self._histories

    def put_off_until(self, address: str) -> float:
        return self._histories[address].put_off_until if address in self else -math.inf

    def time_allowed(self, addresses: Sequence[str], *, have_answered: bool) -> float:
        timeouts = max((self._histories[a].timeouts for a in addresses if a in self), default=0)
        return (JOINING_TIME if have_answered else ANSWERING_TIME) * 2.0 ** min(timeouts, 3)

    def add(self, addresses: Sequence[str], now: float, wasted: float, *, timed_out: bool) -> None:
        for address in addresses:
            history = self._histories.setdefault(address, _History())
            # Of several newcomers, none is known to be at fault until it has been tried alone.
            if len(addresses) == 1:
                history.failures += 1
                history.timeouts += timed_out
            # A quick first failure is often another member's, and so costs next to nothing.
            least = 0.1 * 2 ** min(history.failures, 8) if history.failures > 1 else 0
            history.put_off_until = now + least + wasted * 2 ** min(history.failures, 4)
        while len(self._histories) > MAX_CONTACTS:
            del self._histories[next(iter(self._histories))]

    def clear(self, address: str) -> None:
        self._histories.pop(address, None)
