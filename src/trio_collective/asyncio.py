"""The mesh for asyncio, on any event loop.

The classes have the methods of their trio namesakes. The mesh runs on a background thread, so
peers are served while your event loop is busy.
"""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from . import _core
from ._checks import Duration
from ._codecs import Codec
from ._core import Message, Settings
from ._threads.awaiting import AsyncBlock, run_job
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


def _awaiting(
    method: Callable[Concatenate[Any, _P], Awaitable[_R]],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]]:
    """A trio method as an asyncio one, with the same signature and docstring."""

    @functools.wraps(method)
    async def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = await run_job(self._mesh._driver, self._job(method, args, kwargs))
        return result

    return call


class _Iterator(AsyncIterator[_R]):
    def __init__(self, mesh: BaseMesh[Any], make_job: Callable[[], Job]) -> None:
        self._driver, self._make_job = mesh._driver, make_job

    async def __anext__(self) -> _R:
        item: _R = await run_job(self._driver, self._make_job())
        return item


class Group(BaseGroup):
    """`trio_collective.Group`, for asyncio tasks. Get one from `Mesh.group` or `Mesh.world`.

    A call that is cancelled before it has sent or taken anything did not happen; later, it fails
    the mesh. One that has just completed returns, and the cancellation comes at the next `await`.
    So a task that you cancel may still have a result, and an `asyncio.timeout` that ends before
    that `await` raises nothing.

    When the mesh fails, a call raises `CollectiveErrorGroup`. Concurrent tasks each need a lane.
    """

    broadcast = _awaiting(_core.Group.broadcast)
    all_gather = _awaiting(_core.Group.all_gather)
    gather = _awaiting(_core.Group.gather)
    scatter = _awaiting(_core.Group.scatter)
    all_to_all = _awaiting(_core.Group.all_to_all)
    broadcast_object = _awaiting(_core.Group.broadcast_object)
    all_gather_object = _awaiting(_core.Group.all_gather_object)
    gather_object = _awaiting(_core.Group.gather_object)
    scatter_object = _awaiting(_core.Group.scatter_object)
    all_to_all_object = _awaiting(_core.Group.all_to_all_object)
    broadcast_array = _awaiting(_core.Group.broadcast_array)
    all_gather_array = _awaiting(_core.Group.all_gather_array)
    gather_array = _awaiting(_core.Group.gather_array)
    scatter_array = _awaiting(_core.Group.scatter_array)
    all_to_all_array = _awaiting(_core.Group.all_to_all_array)
    all_gather_i64 = _awaiting(_core.Group.all_gather_i64)
    all_reduce = _awaiting(_core.Group.all_reduce)
    reduce = _awaiting(_core.Group.reduce)
    reduce_scatter = _awaiting(_core.Group.reduce_scatter)
    scan = _awaiting(_core.Group.scan)
    barrier = _awaiting(_core.Group.barrier)

    def ticks(
        self, interval: Duration = 0, *, label: int | str | None = None
    ) -> AsyncIterator[int]:
        """Count rounds 0, 1, 2, ..., at most one every `interval` seconds.

        Each round is a collective. After any rank's `Mesh.request_stop`, the loop ends on the
        same round on every member.
        """
        return _Iterator(self._mesh, self._tick_jobs(interval, label))


class Mailbox(BaseMailbox, Generic[T]):
    """`trio_collective.Mailbox`, for asyncio tasks. Get one from `Mesh.mailbox`.

    Any number of tasks may use it at once. `async for` yields messages until every other rank
    has finished.
    """

    async def send(self, value: T, *, to: int) -> None:
        """Send `value` to a rank, which may be this one. Waits while its window is full.

        If this raises `CancelledError`, the message will not arrive.
        """
        await _send(self, value, to=to)

    async def receive(self, *, source: int | None = None) -> Message[T]:
        """Take the next message from `source`, or from any rank. Cancelled, it takes nothing."""
        return await _receive(self, source=source)

    def messages(self, source: int | None = None) -> AsyncIterator[Message[T]]:
        """Yield the messages from `source`, or from any rank, until it has finished."""
        return _Iterator(self._mesh, self._message_jobs(source))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message[T]:
        return await anext(self.messages())


# `Mailbox` spells out its own methods, because with these a type checker would lose its `T`.
_send, _receive = _awaiting(_core.Mailbox[Any].send), _awaiting(_core.Mailbox[Any].receive)


class Mesh(BaseMesh[Group]):
    """One rank's connections to the others. Get one from `join_mesh` or `open_mesh`.

    As in a `TaskGroup`, a failure cancels the task in the `async with`, and the block raises the
    error group.
    """

    _group_type = Group

    def mailbox(self, name: str, *, codec: Codec | None = None) -> Mailbox:
        """The mailbox of this name. It sends nothing, and mail that came earlier is kept."""
        return self._mailbox(Mailbox, name, codec)

    wait_stop_requested = _awaiting(_core.Mesh.wait_stop_requested)


class Listener(BaseListener):
    """A rank's listening socket, bound before the ranks exchange their addresses.

    `open_mesh` takes it over and closes it.
    """

    @classmethod
    async def bind(cls, host: str, port: int = 0) -> Self:
        """Listen on `host`, at `port` or at a free one. Raises `OSError` if that fails."""
        return cls(await asyncio.to_thread(run_in_new_loop, _core.Listener.bind, host, port))


def _joining(opener: Callable[_P, Any]) -> Callable[_P, AbstractAsyncContextManager[Mesh, None]]:
    def join(*args: _P.args, **kwargs: _P.kwargs) -> AbstractAsyncContextManager[Mesh, None]:
        """`trio_collective.join_mesh`, with the same arguments, for asyncio's `async with`.

        Entering may be cancelled at any point, and leaves no socket behind.

        Raises:
            ValueError: If neither the arguments nor a launcher give the rank, size and address.
            CollectiveErrorGroup: If the mesh is not formed within `timeout` seconds, or fails.
        """
        return AsyncBlock(lambda: opener(*args, **kwargs), Mesh)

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
) -> AbstractAsyncContextManager[Mesh, None]:
    """Connect to the ranks at `addresses`, which has one `host:port` a rank, in rank order.

    `listener` is this rank's, and is closed whatever happens once the block is entered.

    Raises:
        CollectiveErrorGroup: If the mesh is not formed within `timeout` seconds, or fails.
    """
    return AsyncBlock(
        opener_with(rank, listener, addresses, timeout=timeout, settings=settings), Mesh
    )
