"""What passes between a caller and the trio thread: a job one way, and its reply the other."""

import math
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, Final

import trio

#: A signal that comes just before a thread sleeps, or that goes to another thread, does not wake
#: it. Its handler runs at most this many seconds late.
_SIGNAL_CHECK: Final = 0.1


def _nothing() -> None:
    pass


class Reply:
    """An outcome, which the trio thread settles once. Whoever waits for it sets `wake` first."""

    done = False
    value: Any = None
    error: BaseException | None = None
    wake: Callable[[], object] = staticmethod(_nothing)

    def settle(self, value: object = None, error: BaseException | None = None) -> None:
        self.value, self.error = value, error
        self.done = True
        wake, self.wake = self.wake, _nothing
        wake()

    def capture(self, function: Callable[..., object], *args: object) -> None:
        """Settle with what `function` returns or raises."""
        try:
            value = function(*args)
        except BaseException as error:
            self.settle(error=error)
        else:
            self.settle(value)

    def wait(self, deadline: float = math.inf) -> bool:
        """Block until it is settled, or until `deadline`. It may be interrupted and repeated."""
        lock = threading.Lock()
        lock.acquire()
        self.wake = lock.release
        while not self.done:
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            lock.acquire(True, left if left < _SIGNAL_CHECK else _SIGNAL_CHECK)
        return True

    def unwrap(self) -> Any:
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            # The traceback holds this frame, and a cycle would keep payloads alive.
            del self


class Job(Reply):
    """One call of an async function. Jobs with equal lanes run one at a time, in order."""

    #: By `time.monotonic`. It counts while the job is queued too.
    deadline = math.inf
    #: Whether its caller may give up and go on, so that it is in no deadlock until it has begun.
    may_give_up = False
    #: Whether a second such job on the lane is a mistake, because their order is left to chance.
    exclusive = False
    #: Whether closing the mesh waits for it, rather than cancels it.
    holds_open = False
    #: Whether a thread sleeps until it is done.
    blocks = False
    #: Keeps, for a later job, a result that came too late for its caller. So the job can be undone.
    salvage: Callable[[Any], object] | None = None
    #: Takes such a result if there is one, on any thread.
    reclaim: Callable[[], Any] | None = None
    #: Called as its turn comes, to ask whether it is still wanted.
    begin: Callable[[], bool] | None = None

    #: While it runs.
    scope: trio.CancelScope | None = None
    #: Once its caller has given up.
    unwanted = False
    #: Once it has been cancelled: makes the error with which it ends, unless it completes.
    excuse: Callable[[], BaseException] | None = None

    def __init__(
        self,
        function: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        lane: Hashable,
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.lane = object() if lane is None else lane

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "a call").strip("_")
