"""The fake network, as a test sees it."""

import itertools
import math
import random
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Literal, final

import trio

from .._checks import as_int, as_seconds
from ._fabric import Fabric, Host
from ._hooks import hooks_installed
from ._medium import Medium
from ._simulated import current_seed

_Side = int | Literal["test"] | Iterable[int | Literal["test"]]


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
        buffer_size = as_int(buffer_size, "buffer_size")
        if buffer_size < 1:
            raise ValueError(f"buffer_size must be at least 1, not {buffer_size}")
        self._seed = None if seed is None else as_int(seed, "seed")
        self._latency = _latency_range(latency)
        self._buffer_size = buffer_size
        self._run: tuple[trio.lowlevel.TrioToken, Fabric] | None = None

    def partition(self, a: _Side, b: _Side, *, one_way: bool = False) -> None:
        """Hold back all that the hosts `a` send to the hosts `b`, and the reverse unless `one_way`.

        Each side is a rank, ``"test"`` for the host of a cluster's block, or a list of those.
        Nothing is lost unless a socket's keepalive runs out before `heal`.

        Raises:
          ValueError: A side is empty, or a host is on both.
        """
        pairs = self._pairs(a, b)
        self._fabric().cut(pairs if one_way else pairs + self._pairs(b, a))

    def heal(self, a: _Side | None = None, b: _Side | None = None) -> None:
        """End the partition between `a` and `b`, both ways, and deliver what was held back.

        With no arguments, end every partition.
        """
        if a is None and b is None:
            self._fabric().heal()
        elif a is None or b is None:
            raise TypeError("heal takes both sides of a partition, or neither")
        else:
            self._fabric().heal(self._pairs(a, b) + self._pairs(b, a))

    def _pairs(self, a: _Side, b: _Side) -> list[tuple[Host, Host]]:
        senders, receivers = self._hosts(a), self._hosts(b)
        if both := [host for host in senders if host in receivers]:
            raise ValueError(f"{both[0].name} cannot be on both sides of a partition")
        return list(itertools.product(senders, receivers))

    def _hosts(self, side: _Side) -> list[Host]:
        named = [side] if isinstance(side, str) or not isinstance(side, Iterable) else list(side)
        what = 'a host of a partition, other than "test",'
        ranks = sorted({as_int(rank, what) for rank in named if rank != "test"})
        if not named or min(ranks, default=0) < 0:
            raise ValueError(f"a side of a partition needs ranks from 0 up, not {ranks}")
        hosts = [self._fabric().rank_host(rank) for rank in ranks]
        return [*hosts, self._fabric().test_host()] if "test" in named else hosts

    def _fabric(self) -> Fabric:
        # One network may serve every seed of a test, and a seed must not depend on those before.
        token = trio.lowlevel.current_trio_token()
        if self._run is None or self._run[0] is not token:
            seed = current_seed.get() if self._seed is None else self._seed
            # The seed goes in as text, so that these draws differ from the scheduler's.
            luck = random.Random(f"network {seed}")
            self._run = token, Fabric(seed, Medium(luck, self._latency, self._buffer_size))
        return self._run[1]


@asynccontextmanager
async def attach(network: FakeNetwork) -> AsyncIterator[Fabric]:
    """Make a network available to the processes that are spawned in the block."""
    if not isinstance(network, FakeNetwork):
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
    pair = latency if isinstance(latency, tuple | list) else (latency, latency)
    if len(pair) != 2:
        raise TypeError(f"latency must be seconds or a (low, high) pair, not {latency!r}")
    low, high = (as_seconds(bound, "latency", zero=True) for bound in pair)
    if not low <= high < math.inf:
        raise ValueError(f"latency must be finite, with low <= high, not {latency!r}")
    return low, high
