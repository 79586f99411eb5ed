"""A loop that ends on the same round on every member."""

import math
from typing import Self

import trio

from .reduce import reduce_int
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
        engine = self._seat.engine
        if self._stopped:
            await trio.lowlevel.checkpoint()
            raise StopAsyncIteration
        if engine.waits.now() < self._due:
            with trio.move_on_at(self._due):
                await engine.session.stop.wait()
        began = engine.waits.now()
        # Members hear of a request at different moments, so each round is a vote.
        heard = int(engine.session.stop.requested)
        if await reduce_int(self._seat, "ticks", heard, "MAX", self._label):
            self._stopped = True
            raise StopAsyncIteration
        self._due = began + self._interval
        self._count += 1
        return self._count - 1
