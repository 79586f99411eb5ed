"""What the tests' kit uses to run many ranks in one process, and to see when they are stuck."""

import os
import socket
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Protocol

import trio

from .timers import RoutineTimer

__all__ = ["Observed", "RoutineTimer", "identity", "keep_open_every", "observer", "whereabouts"]


class Observed(Protocol):
    """A mesh as the tests' kit sees it, from before it connects."""

    @property
    def entered(self) -> trio.Event:
        """Set just before the body of the block starts."""

    @property
    def closed(self) -> bool:
        """Whether the mesh has failed, or its body has ended."""

    @property
    def places(self) -> Mapping[int, tuple[str, int]]:
        """The host name and process id of each rank that is known so far."""

    def describe(self) -> str:
        """Say in one line what this rank is waiting in, or last did."""


#: Called with each mesh that is opened in this context.
observer: ContextVar[Callable[[Observed], None] | None] = ContextVar("observer", default=None)

#: The host name and process id to go by. Real ones would differ between replays of a seed.
identity: ContextVar[tuple[str, int] | None] = ContextVar("identity", default=None)

#: Seconds between the messages that keep a link open. Proxies commonly allow a quiet connection a
#: minute or more. The fake network has no need of them, and they would make virtual time costly.
keep_open_every: ContextVar[float] = ContextVar("keep_open_every", default=55.0)


def whereabouts() -> tuple[str, int]:
    """The host name and process id by which peers will name this rank."""
    return identity.get() or (socket.gethostname()[:255], os.getpid())
