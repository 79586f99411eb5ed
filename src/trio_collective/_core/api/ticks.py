"""A loop that ends on the same round on every member."""

import math
from typing import Self

import trio

from . import scalars
from .seat import Seat


class Ticks:
    # A class, because an async generator that is left by `break` needs finalising.

    def __init__(self, seat: Seat, interval: float, label: int | str | None) -> None:
        self._seat, self._interval, self._label = seat, interval, label
        self._count = 0
        self._due = -math.inf
        self._stopped = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        seat = self._seat
        if self._stopped:
            await trio.lowlevel.checkpoint()
            raise StopAsyncIteration
        if trio.current_time() < self._due:
            with trio.move_on_at(self._due):
                await seat.stop.wait()
        began = trio.current_time()
        # Members hear of a request at different moments, so each round is a vote.
        with seat.call("ticks", self._label) as call:
            self._stopped = await scalars.all_reduce(seat, call, int(seat.stop.requested), "MAX")
        if self._stopped:
            raise StopAsyncIteration
        self._due = began + self._interval
        self._count += 1
        return self._count - 1
