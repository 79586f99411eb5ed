"""The mesh for plain functions and threads.

The classes have the methods of their trio namesakes, but block. The mesh runs on a background
thread, so peers are served while you compute.

Where a method's description speaks of cancellation, read: a `Mesh.timeout` that runs out, or an
exception from a signal handler.
"""

import concurrent.futures
import functools
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from . import _core
from ._checks import Duration, as_seconds
from ._codecs import Codec
from ._core import CollectiveErrorGroup, Message, Settings
from ._threads import Driver
from ._threads.facade import (
    BaseGroup,
    BaseListener,
    BaseMailbox,
    BaseMesh,
    T,
    opener_with,
    run_in_new_loop,
    take_parameters,
)
from ._threads.jobs import Job

__all__ = ["Group", "Listener", "Mailbox", "Mesh", "join_mesh", "open_mesh"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _blocking(
    method: Callable[Concatenate[Any, _P], Awaitable[_R]],
) -> Callable[Concatenate[Any, _P], _R]:
    """A trio method as a blocking one, with the same signature and docstring."""

    @functools.wraps(method)
    def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = self._mesh._run(self._job(method, args, kwargs))
        return result

    return call


class _Iterator(Iterator[_R]):
    def __init__(self, mesh: Any, make_job: Callable[[], Job]) -> None:
        self._mesh, self._make_job = mesh, make_job

    def __next__(self) -> _R:
        try:
            item: _R = self._mesh._run(self._make_job())
        except StopAsyncIteration:
            raise StopIteration from None
        return item


class Group(BaseGroup):
    """`trio_collective.Group`, with calls that block. Get one from `Mesh.group` or `Mesh.world`.

    A call that is interrupted or times out before it has sent or taken anything did not happen;
    later, it fails the mesh. When the mesh fails, a call raises `CollectiveErrorGroup`. A second
    thread that makes a direct call on a busy lane gets `trio.BusyResourceError`.
    """

    broadcast = _blocking(_core.Group.broadcast)
    all_gather = _blocking(_core.Group.all_gather)
    gather = _blocking(_core.Group.gather)
    scatter = _blocking(_core.Group.scatter)
    all_to_all = _blocking(_core.Group.all_to_all)
    broadcast_object = _blocking(_core.Group.broadcast_object)
    all_gather_object = _blocking(_core.Group.all_gather_object)
    gather_object = _blocking(_core.Group.gather_object)
    scatter_object = _blocking(_core.Group.scatter_object)
    all_to_all_object = _blocking(_core.Group.all_to_all_object)
    broadcast_array = _blocking(_core.Group.broadcast_array)
    all_gather_array = _blocking(_core.Group.all_gather_array)
    gather_array = _blocking(_core.Group.gather_array)
    scatter_array = _blocking(_core.Group.scatter_array)
    all_to_all_array = _blocking(_core.Group.all_to_all_array)
    all_gather_i64 = _blocking(_core.Group.all_gather_i64)
    all_reduce = _blocking(_core.Group.all_reduce)
    reduce = _blocking(_core.Group.reduce)
    reduce_scatter = _blocking(_core.Group.reduce_scatter)
    scan = _blocking(_core.Group.scan)
    barrier = _blocking(_core.Group.barrier)

    def ticks(self, interval: Duration = 0, *, label: int | str | None = None) -> Iterator[int]:
        """Count rounds 0, 1, 2, ..., at most one every `interval` seconds.

        Each round is a collective. After any rank's `Mesh.request_stop`, the loop ends on the
        same round on every member.
        """
        return _Iterator(self._mesh, self._tick_jobs(interval, label))


class Mailbox(BaseMailbox, Generic[T]):
    """`trio_collective.Mailbox`, with calls that block. Get one from `Mesh.mailbox`.

    Any number of threads may use it at once. `for` yields messages until every other rank has
    finished.
    """

    def send(self, value: T, *, to: int) -> None:
        """Send `value` to a rank, which may be this one. Waits while its window is full.

        If this times out, the message will not arrive.
        """
        _send(self, value, to=to)

    def receive(self, *, source: int | None = None) -> Message[T]:
        """Take the next message from `source`, or from any rank.

        If this times out or is interrupted, it takes nothing.
        """
        return _receive(self, source=source)

    def messages(self, source: int | None = None) -> Iterator[Message[T]]:
        """Yield the messages from `source`, or from any rank, until it has finished."""
        return _Iterator(self._mesh, self._message_jobs(source))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message[T]:
        return self.messages().__next__()


# `Mailbox` spells out its own methods, because with these a type checker would lose its `T`.
_send, _receive = _blocking(_core.Mailbox[Any].send), _blocking(_core.Mailbox[Any].receive)


class _Deadline(threading.local):
    at = math.inf


class _Timeout:
    """A class, since `contextmanager` would replace an exception whose attributes are frozen."""

    def __init__(self, deadline: _Deadline, seconds: float) -> None:
        self._deadline, self._seconds = deadline, seconds
        self._outer: list[float] = []

    def __enter__(self) -> None:
        self._outer.append(self._deadline.at)
        self._deadline.at = min(self._deadline.at, time.perf_counter() + self._seconds)

    def __exit__(self, *_: object) -> None:
        self._deadline.at = self._outer.pop()


class Mesh(BaseMesh[Group]):
    """One rank's connections to the others. Leave its `with` block, or call `close`.

    Get one from `join_mesh` or `open_mesh`. Any thread may use it, and so may a signal handler.

    If the interpreter exits with the mesh open, the peers get `PeerFailed`, with the uncaught
    exception if there is one. Python first waits for every thread but the daemons, so close the
    mesh on the way out if one of those may be in a call.

    In a forked child, calls raise `trio.ClosedResourceError`, and closing does nothing.
    """

    _group_type = Group

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        self._deadline = _Deadline()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        outcome = self._driver.leave(error)
        if outcome is not None and outcome is not error:
            # What the body raised is all in the outcome.
            raise outcome from outcome.__cause__

    def close(self, timeout: Duration | None = None, *, error: BaseException | None = None) -> None:
        """Wait for the submitted sends and collectives, and then for every rank to close.

        This is what the end of the `with` block does. A second call does nothing.

        It does not wait for a `receive`, a `wait_stop_requested` or another thread's direct call.
        Those raise `trio.ClosedResourceError`, like any later call, and one that was half-way
        fails the mesh.

        Args:
            timeout: The seconds to wait at most.
            error: Fail the mesh with this instead. The call then waits for no rank and raises
                nothing, and the peers get `PeerFailed`.

        Raises:
            CollectiveErrorGroup: If the mesh has failed, or fails now.
            TimeoutError: After `timeout` seconds. The peers get `PeerFailed`.
        """
        if timeout is not None:
            timeout = as_seconds(timeout, "timeout", zero=True)
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception, not {error!r}")
        outcome = self._driver.leave(error, timeout)
        if outcome is not None and error is None:
            raise outcome

    def mailbox(self, name: str, *, codec: Codec | None = None) -> Mailbox:
        """The mailbox of this name. It sends nothing, and mail that came earlier is kept."""
        return self._mailbox(Mailbox, name, codec)

    wait_stop_requested = _blocking(_core.Mesh.wait_stop_requested)

    def submit(
        self, call: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> concurrent.futures.Future[_R]:
        """Start one call of this mesh, such as `mesh.world.barrier`, and return its future.

        Collectives queue in order on their lane, sends by mailbox and receiver, and receives by
        mailbox and `source`. Direct calls wait behind them. A small call with nothing queued before
        it has sent its frames when this returns. Leave the arguments unchanged until the future is
        done.

        The future's `cancel` works only while the call is queued, and a cancelled collective still
        uses up its place in the order. Its callbacks run on threads of their own, so they may make
        calls and wait for other futures.

        If a signal handler raises before this has returned, the call ends as a direct one would.

        Raises:
            TypeError: If `call` is no blocking method of this mesh, its groups or its mailboxes.
        """
        owner: Any = getattr(call, "__self__", None)
        ours = getattr(owner, "_mesh", None) is self and isinstance(owner, Mesh | Group | Mailbox)
        method: Any = getattr(type(owner._inner), call.__name__, None) if ours else None
        if not inspect.iscoroutinefunction(method):
            raise TypeError(
                "submit takes a call of this mesh and then its arguments, as in "
                f"mesh.submit(mesh.world.all_reduce, 1, Reduce.SUM), not {call!r}"
            )
        job = owner._job(method, args, kwargs)
        job.exclusive = False
        return self._driver.submit_job(job)

    def timeout(self, seconds: Duration) -> AbstractContextManager[None, None]:
        """Give this thread's direct calls in the `with` block `seconds` from now, in all.

        A call that is not done by then raises `TimeoutError`, which names the ranks that it
        waited for. If it had sent or taken anything, the mesh fails with `Abandoned`.

        Timeouts nest. They do not cover submitted calls, `close`, or your own code.
        """
        return _Timeout(self._deadline, as_seconds(seconds, "seconds", zero=True))

    def on_failure(self, callback: Callable[[CollectiveErrorGroup], object]) -> None:
        """Call `callback` with the error group, once, if the mesh fails.

        It runs on a thread of its own, and what it raises is logged. If the mesh has already
        failed, it runs here and now.
        """
        if not callable(callback):
            raise TypeError(f"callback must be a function of the error group, not {callback!r}")
        self._driver.on_failure(callback)

    def _run(self, job: Job) -> Any:
        job.holds_open = False
        deadline = self._deadline.at
        if deadline < math.inf:
            job.deadline, job.may_give_up = deadline, True
        return self._driver.run_job(job)


class Listener(BaseListener):
    """A rank's listening socket, bound before the ranks exchange their addresses.

    `open_mesh` takes it over and closes it.
    """

    @classmethod
    def bind(cls, host: str, port: int = 0) -> Self:
        """Listen on `host`, at `port` or at a free one. Raises `OSError` if that fails."""
        return cls(run_in_new_loop(_core.Listener.bind, host, port))


def _joining(opener: Callable[_P, Any]) -> Callable[_P, Mesh]:
    def join(*args: _P.args, **kwargs: _P.kwargs) -> Mesh:
        """Join now, as `trio_collective.join_mesh` does on entry, with the same arguments.

        Use the mesh in a `with` block, or keep it and call `Mesh.close` later. If a signal handler
        raises meanwhile, nothing is left open.

        Raises:
            ValueError: If neither the arguments nor a launcher give the rank, size and address.
            CollectiveErrorGroup: If the mesh is not formed within `timeout` seconds.
        """
        return Driver(lambda: opener(*args, **kwargs)).open(Mesh)

    take_parameters(join, opener)
    return join


join_mesh = _joining(_core.join_mesh)


def open_mesh(
    rank: int,
    listener: Listener,
    addresses: Sequence[str],
    *,
    timeout: Duration = 300,
    settings: Settings | None = None,
) -> Mesh:
    """Connect now to the ranks at `addresses`, which has one `host:port` a rank, in rank order.

    `listener` is this rank's, and is closed whatever happens.

    Raises:
        CollectiveErrorGroup: If the mesh is not formed within `timeout` seconds.
    """
    return Driver(opener_with(rank, listener, addresses, timeout=timeout, settings=settings)).open(
        Mesh
    )
