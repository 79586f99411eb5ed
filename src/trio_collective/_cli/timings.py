"""What `check` measures: a few calls, each for a fraction of a second."""

import time
from collections.abc import Awaitable, Callable, Sequence
from types import ModuleType

import attrs

from .._api.group import Group
from .._api.reduce import Reduce

_PAYLOAD = 1 << 20
_SHORTEST_BATCH = 0.05


@attrs.frozen
class Timing:
    call: str
    seconds: float
    # The size of the result on each rank; zero where only latency is of interest.
    size: int


async def measure(group: Group, numpy: ModuleType | None) -> list[Timing]:
    payload = bytes(_PAYLOAD)
    share = payload[: _PAYLOAD // group.size]
    calls: list[tuple[str, int, Callable[[], Awaitable[object]]]] = [
        ("barrier", 0, group.barrier),
        ("all_reduce, one int", 0, lambda: group.all_reduce(1, Reduce.SUM)),
        ("broadcast, 1 MiB", _PAYLOAD, lambda: group.broadcast(payload)),
        ("all_gather, 1 MiB in all", len(share) * group.size, lambda: group.all_gather(share)),
    ]
    if numpy is not None:
        array = numpy.ones(_PAYLOAD // 4, dtype="float32")
        calls.append(
            ("all_reduce, 1 MiB of float32", _PAYLOAD, lambda: group.all_reduce(array, Reduce.SUM))
        )
    return [Timing(name, await _time(group, call), size) for name, size, call in calls]


async def _time(group: Group, call: Callable[[], Awaitable[object]]) -> float:
    """Seconds per call on the slowest rank, in the first batch that is long enough to trust."""
    count = 1
    while True:
        await group.barrier()
        start = time.perf_counter()
        for _ in range(count):
            await call()
        # Every rank learns the same figure, so all stop after the same batch.
        elapsed = await group.all_reduce(time.perf_counter() - start, Reduce.MAX)
        if elapsed >= _SHORTEST_BATCH:
            return elapsed / count
        count *= 2


def format_table(timings: Sequence[Timing]) -> str:
    width = max(len(timing.call) for timing in timings)
    rows = [("call", "latency", "bandwidth")]
    for timing in timings:
        bandwidth = f"{timing.size / timing.seconds / 1e6:,.1f} MB/s" if timing.size else ""
        rows.append((timing.call, f"{timing.seconds * 1e6:,.0f} us", bandwidth))
    return "\n".join(
        f"{call:<{width}}  {latency:>12}  {bandwidth:>14}".rstrip()
        for call, latency, bandwidth in rows
    )
