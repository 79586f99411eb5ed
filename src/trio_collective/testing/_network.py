"""The fake network, as a test sees it."""

import math
import random
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import final

import trio

from ._fabric import Fabric
from ._hooks import hooks_installed
from ._medium import Medium
from ._simulated import current_seed


@final
class FakeNetwork:
    """TCP and DNS in memory, for `run_ranks` and `open_cluster`.

    Each rank has a host of its own, named ``rank0``, ``rank1`` and so on. Everything that a rank
    does through `trio.socket` happens on this network. A stream may be late, split or ended, but
    never has a gap. The network starts afresh in each `trio.run`.

    Args:
      seed: Decides the latencies, and which reads and writes are short. By default it is the
        seed of the enclosing `simulated` run, or else 0.
      latency: Seconds from one host to another, or a ``(low, high)`` range to draw them from.
      buffer_size: How many bytes may be sent and not yet read, in each direction of a connection.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        latency: float | tuple[float, float] = 0,
        buffer_size: int = 256 * 1024,
    ) -> None:
        if seed is not None and not isinstance(seed, int):
            raise TypeError(f"seed must be an int or None, not {seed!r}")
        if not isinstance(buffer_size, int):
            raise TypeError(f"buffer_size must be an int, not {buffer_size!r}")
        if buffer_size < 1:
            raise ValueError(f"buffer_size must be at least 1, not {buffer_size}")
        self._seed = seed
        self._latency = _latency_range(latency)
        self._buffer_size = buffer_size
        self._run: tuple[trio.lowlevel.TrioToken, Fabric] | None = None

    def partition(
        self, a: int | Iterable[int], b: int | Iterable[int], *, one_way: bool = False
    ) -> None:
        """Hold back all that the ranks `a` send to the ranks `b`, and the reverse unless `one_way`.

        Nothing is lost unless a socket's keepalive runs out before `heal`.

        Raises:
          ValueError: A side is empty, or a rank is on both.
        """
        senders, receivers = _side(a), _side(b)
        if both := [rank for rank in senders if rank in receivers]:
            raise ValueError(f"rank {both[0]} cannot be on both sides of a partition")
        fabric = self._fabric()
        pairs = [(fabric.rank_host(x), fabric.rank_host(y)) for x in senders for y in receivers]
        fabric.cut(pairs if one_way else pairs + [(y, x) for x, y in pairs])

    def heal(self) -> None:
        """End every partition, and deliver what was held back."""
        self._fabric().heal()

    def _fabric(self) -> Fabric:
        # One network may serve every seed of a test, and a seed must not depend on those before.
        token = trio.lowlevel.current_trio_token()
        if self._run is None or self._run[0] is not token:
            seed = current_seed.get() if self._seed is None else self._seed
            # As text, so that the draws differ from the scheduler's, and -1's from 1's.
            luck = random.Random(f"network {seed}")
            self._run = token, Fabric(Medium(luck, self._latency, self._buffer_size))
        return self._run[1]


@asynccontextmanager
async def attach(network: FakeNetwork | None) -> AsyncIterator[Fabric]:
    """Make a network available to the processes that are spawned in the block."""
    if network is None:
        network = FakeNetwork()
    elif not isinstance(network, FakeNetwork):
        raise TypeError(f"network must be a FakeNetwork or None, not {network!r}")
    fabric = network._fabric()
    fabric.users += 1
    try:
        with hooks_installed():
            yield fabric
    finally:
        fabric.users -= 1
        if not fabric.users:
            await fabric.medium.timers.clear()


def _latency_range(latency: object) -> tuple[float, float]:
    match latency:
        case int() | float():
            low = high = latency
        case (int() | float() as low, int() | float() as high):
            pass
        case _:
            raise TypeError(f"latency must be seconds or a (low, high) pair, not {latency!r}")
    if not 0 <= low <= high < math.inf:
        raise ValueError(f"latency must be finite, with 0 <= low <= high, not {latency!r}")
    return low, high


def _side(side: int | Iterable[int]) -> list[int]:
    ranks = list(side) if isinstance(side, Iterable) else [side]
    if not all(isinstance(rank, int) for rank in ranks):
        raise TypeError(f"a side of a partition must be a rank or several, not {side!r}")
    if not ranks or min(ranks) < 0:
        raise ValueError(f"a side of a partition needs ranks from 0 up, not {ranks}")
    return sorted(set(ranks))
