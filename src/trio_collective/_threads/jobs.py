"""What passes between a caller and the trio thread: a job one way, and its reply the other."""

import math
import threading
from collections.abc import Awaitable, Callable, Hashable, Mapping
from time import perf_counter
from typing import Any, Final, Literal, NamedTuple

import trio

#: A signal that comes just before a thread sleeps, or that goes to another thread, does not wake
#: it, and on Windows none does. Its handler then runs at most this many seconds late.
_SIGNAL_CHECK: Final = 0.1


class Reply:
    """An outcome that the trio thread fills in, and that other threads can wait for."""

    done = False
    value: Any = None
    error: BaseException | None = None

    def __init__(self) -> None:
        #: Each is called once it is done. Add a listener first, and look at `done` afterwards.
        self.listeners: list[Callable[[], object]] = []

    def settle(self, value: object = None, error: BaseException | None = None) -> None:
        self.value, self.error = value, error
        self.done = True
        listeners, self.listeners = self.listeners, []
        for listener in listeners.copy():
            listener()

    def capture(self, function: Callable[..., object], *args: object) -> None:
        """Settle with what `function` returns or raises."""
        try:
            value = function(*args)
        except BaseException as error:
            self.settle(error=error)
        else:
            self.settle(value)

    def wait(self, deadline: float = math.inf) -> bool:
        """Block until it is done, or until `deadline`. It may be interrupted and repeated."""
        lock, listeners = threading.Lock(), self.listeners
        lock.acquire()
        listeners.append(lock.release)
        while not self.done:
            left = deadline - perf_counter()
            if left <= 0:
                listeners.remove(lock.release)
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


class MailLane(NamedTuple):
    """Mail queues by its peer, so that one whose window is full holds up no other."""

    direction: Literal["send", "receive"]
    mailbox: str
    peer: int | None


class Job(Reply):
    """One call of an async function. Jobs with equal lanes run one at a time, in order."""

    #: When its caller gives up, by `time.perf_counter`. The job does not start after that.
    deadline = math.inf
    #: Whether its caller may give up and go on, so that it is in no deadlock until it has begun.
    may_give_up = False
    #: Whether it is a method of the group that is its first argument.
    is_collective = False
    #: Whether a second such job on the lane is a mistake, because their order is left to chance.
    exclusive = False
    #: Whether closing the mesh waits for it, rather than cancels it.
    holds_open = False
    #: Stores a result that came too late for its caller, for a later job to return. A job that
    #: has this can be undone even after it has completed.
    put_back: Callable[[Any], object] | None = None
    #: Whether such a result was waiting for this job when it was made.
    result_is_ready = False
    #: Called when its turn comes, and returns whether it is still wanted.
    begin: Callable[[], bool] | None = None

    #: The scope in which it runs, once it does.
    scope: trio.CancelScope | None = None
    #: Once it has been cancelled: the error with which it ends, unless it completes first.
    cancelled_with: BaseException | None = None
    #: Whether its caller has gone, so that a result must be put back.
    unwanted = False

    def __init__(
        self,
        function: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        lane: Hashable,
    ) -> None:
        super().__init__()
        self.function, self.args, self.kwargs = function, args, kwargs
        self.lane = object() if lane is None else lane

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "a call").strip("_")
