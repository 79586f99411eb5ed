"""``trio-collective check``, as one rank runs it."""

import importlib
import signal
import sys
from collections.abc import Iterator

import trio

from .._api.reduce import Reduce
from .._connect.launchers import RANK_VARIABLE, read_variable
from .._open import join_mesh
from .._text import printable
from .timings import format_table, measure
from .trials import run_trials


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
        if read_variable(RANK_VARIABLE) is None and isinstance(failure, ValueError):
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
            timings = await measure(mesh.world, numpy)
        if limit.cancelled_caught:
            raise TimeoutError(f"the checks did not finish within {timeout:g} s; see --timeout")
    if mesh.rank != 0:
        return None
    ranks = "1 rank" if mesh.size == 1 else f"{mesh.size} ranks"
    skipped = "; arrays were left out, as not every rank has numpy" if numpy is None else ""
    return f"{format_table(timings)}\n\ncheck passed on {ranks}{skipped}\n"


def _leaves(exception: BaseException) -> Iterator[BaseException]:
    if isinstance(exception, BaseExceptionGroup):
        for inner in exception.exceptions:
            yield from _leaves(inner)
    else:
        yield exception


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
