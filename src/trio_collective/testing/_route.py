"""The path from one host to another: its delay, its luck, and whether it is cut."""

import random
from typing import Protocol

import attrs

from ._timers import Timers

_SHORT_ODDS = 1 / 8
_HEADER_SIZED = 32


@attrs.frozen
class Medium:
    """What all routes of a network share."""

    random: random.Random
    latency: tuple[float, float]
    buffer_size: int
    timers: Timers = attrs.Factory(Timers)

    def draw_latency(self) -> float:
        low, high = self.latency
        return low if low == high else self.random.uniform(low, high)

    def shorten(self, size: int) -> int:
        """Decide how many of `size` bytes one read or write moves."""
        luck = self.random.random()
        if luck >= _SHORT_ODDS or size < 2:
            return size
        # Half of the cuts fall near the start, or a large message's header would never be split.
        longest = size - 1 if luck < _SHORT_ODDS / 2 else min(size - 1, _HEADER_SIZED)
        return self.random.randint(1, longest)


class Sender(Protocol):
    def route_changed(self) -> None: ...


@attrs.define(eq=False)
class Route:
    """One direction between two hosts."""

    medium: Medium
    #: Whether bytes take any time to cross.
    slow: bool
    cut: bool = False
    #: A dict for its order, which a replay depends on.
    senders: dict[Sender, None] = attrs.Factory(dict)

    def notify(self) -> None:
        for sender in list(self.senders):
            sender.route_changed()
