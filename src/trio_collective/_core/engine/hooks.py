"""What the test harness sets, per rank, to run many ranks in one process."""

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol

import trio


class Observed(Protocol):
    """A mesh as the harness sees it, from before it connects."""

    @property
    def entered(self) -> trio.Event:
        """Set just before the body of the block starts."""

    @property
    def closed(self) -> bool:
        """Whether the mesh has failed, or its body has ended."""

    def describe(self) -> str:
        """Say in one line what this rank is waiting in, or last did."""

    def stall_timer_paused(self) -> AbstractContextManager[None]:
        """Hide from the run loop, for a moment, a timer that can only log a warning."""


#: Called with each mesh that is opened in this context.
observer: ContextVar[Callable[[Observed], None] | None] = ContextVar("observer", default=None)

#: The host name and process id to go by. Real ones would differ between replays of a seed.
identity: ContextVar[tuple[str, int] | None] = ContextVar("identity", default=None)


def whereabouts() -> tuple[str, int]:
    """The host name and process id by which peers will name this rank."""
    return identity.get() or (socket.gethostname()[:255], os.getpid())
