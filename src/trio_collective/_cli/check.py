"""`trio-collective check`, as one rank runs it: the trials, then a few timed calls."""

import importlib
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from types import ModuleType

import attrs
import trio

from .._core import Group, Mesh, Reduce, join_mesh
from .._text import printable
from .trials import run_trials

_PAYLOAD = 1 << 20
_SHORTEST_BATCH = 0.05


def check(timeout: float) -> int:
    """Join, verify and measure; return the status to exit with."""
    try:
        report = trio.run(_check, timeout)
    except BaseException as failure:
        leaves = list(_leaves(failure))
        if any(isinstance(leaf, KeyboardInterrupt) for leaf in leaves):
            return 128 + signal.SIGINT
        if not all(isinstance(leaf, Exception) for leaf in leaves):
            raise
        for cause in dict.fromkeys(map(_describe, leaves)):
            # In one write, since other ranks may share this stderr.
            sys.stderr.write(f"check failed: {printable(cause, keep_newlines=True)}\n")
        if "TRIO_COLLECTIVE_RANK" not in os.environ and isinstance(failure, ValueError):
            sys.stderr.write("to check this machine alone: trio-collective check -n 4\n")
        return 1
    if report is not None:
        sys.stdout.write(report)
    return 0


async def _check(timeout: float) -> str | None:
    """Rank 0's report. It is made only once the block has ended, and so every rank has passed."""
    try:
        numpy = importlib.import_module("numpy")
    except ImportError:
        numpy = None

    async with join_mesh(timeout=timeout) as mesh:
        with trio.move_on_after(timeout) as limit:
            if not await mesh.world.all_reduce(int(numpy is not None), Reduce.MIN):
                numpy = None
            await run_trials(mesh, numpy)
            timings = await _measure(mesh.world, numpy)
            links = await _find_links(mesh)
        if limit.cancelled_caught:
            raise TimeoutError(f"the checks did not finish within {timeout:g} s; see --timeout")
    if mesh.rank != 0:
        return None
    ranks = "1 rank" if mesh.size == 1 else f"{mesh.size} ranks"
    over = f", over {' and '.join(links)}" if links else ""
    skipped = "; arrays were left out, as not every rank has numpy" if numpy is None else ""
    return f"{_format_table(timings)}\n\ncheck passed on {ranks}{over}{skipped}\n"


async def _find_links(mesh: Mesh) -> list[str]:
    """The kinds of link between any two ranks."""
    mine = sorted({peer.link for peer in mesh.statistics().peers.values()})
    return sorted({link for links in await mesh.world.all_gather_object(mine) for link in links})


@attrs.frozen
class _Timing:
    call: str
    seconds: float
    # The size of the result on each rank; zero where only latency is of interest.
    size: int


async def _measure(group: Group, numpy: ModuleType | None) -> list[_Timing]:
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
    return [_Timing(name, await _time(group, call), size) for name, size, call in calls]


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


def _format_table(timings: Sequence[_Timing]) -> str:
    width = max(len(timing.call) for timing in timings)
    rows = [("call", "latency", "bandwidth")]
    for timing in timings:
        bandwidth = f"{timing.size / timing.seconds / 1e6:,.1f} MB/s" if timing.size else ""
        rows.append((timing.call, f"{timing.seconds * 1e6:,.0f} us", bandwidth))
    return "\n".join(
        f"{call:<{width}}  {latency:>12}  {bandwidth:>14}".rstrip()
        for call, latency, bandwidth in rows
    )


def _leaves(exception: BaseException) -> Iterator[BaseException]:
    if isinstance(exception, BaseExceptionGroup):
        for inner in exception.exceptions:
            yield from _leaves(inner)
    else:
        yield exception


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
