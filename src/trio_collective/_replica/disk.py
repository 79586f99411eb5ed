"""Runs a member's disk jobs off the event loop, one at a time and in order."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Final

import trio


async def _run_in_thread(job: Callable[[], None]) -> None:
    # The default limiter is shared with the user's threads, which could keep a write waiting.
    await trio.to_thread.run_sync(job, limiter=trio.CapacityLimiter(1))


#: Runs one blocking job, and raises what it raises. The tests' kit sets its own for each rank,
#: which takes virtual time and uses no thread. If it is cancelled, the job has run whole or not
#: at all.
disk_runner: Final[ContextVar[Callable[[Callable[[], None]], Awaitable[None]]]] = ContextVar(
    "disk_runner", default=_run_in_thread
)
