"""What the blocking and asyncio classes share: all that does not wait, and what each call queues.

Each wraps the trio object of its name, as `_inner`.
"""

import functools
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import trio

from .._checks import Duration, as_int
from .._codecs import Codec
from .._core import (
    CollectiveErrorGroup,
    Group,
    Listener,
    Mailbox,
    Mesh,
    MeshStatistics,
    Message,
    open_mesh,
)
from .block import Opener
from .driver import Driver
from .jobs import Job, MailLane, Reply

if TYPE_CHECKING:
    import typing_extensions

    # Python's own TypeVar takes a default only from 3.13.
    T = typing_extensions.TypeVar("T", default=Any)
else:
    T = TypeVar("T")

Method = Callable[..., Awaitable[Any]]


def take_parameters(wrapper: Callable[..., Any], opener: Callable[..., Any]) -> None:
    """Have `inspect` and `typing` find `opener`'s name and parameters, but not its result."""
    result = wrapper.__annotations__["return"]
    wrapper.__name__ = wrapper.__qualname__ = opener.__name__
    wrapper.__annotations__ = {**opener.__annotations__, "return": result}
    vars(wrapper)["__signature__"] = inspect.signature(opener).replace(return_annotation=result)


def _forwarded(original: Any) -> Any:
    """A property of the trio class, with its docstring. Any thread may read these."""
    return property(functools.wraps(original.fget)(lambda self: original.fget(self._inner)))


class _Wrapper:
    _inner: Any

    def __repr__(self) -> str:
        return repr(self._inner)


class BaseListener(_Wrapper):
    """There is no trio thread yet, so it is bound and closed in event loops of its own."""

    def __init__(self, inner: Listener) -> None:
        self._inner: Listener = inner
        self._is_handed_over = False

    port: int = _forwarded(Listener.port)
    address: str = _forwarded(Listener.address)

    def close(self) -> None:
        """Stop listening. This does nothing the second time, or once `open_mesh` has taken over."""

        async def close() -> None:
            self._inner.close()

        if not self._is_handed_over:
            run_in_new_loop(close)


def run_in_new_loop(function: Method, *args: object) -> Any:
    """Like `trio.run`, but on a new thread, since the caller's may have an event loop already."""
    reply = Reply()
    thread = threading.Thread(target=reply.capture, args=(trio.run, function, *args), daemon=True)
    thread.start()
    thread.join()
    return reply.unwrap()


def opener_with(rank: int, listener: BaseListener, addresses: Any, **options: Any) -> Opener:
    if not isinstance(listener, BaseListener):
        raise TypeError(
            f"listener must come from the `Listener.bind` of this open_mesh's own module, "
            f"not {listener!r}"
        )

    def opener() -> AbstractAsyncContextManager[Mesh]:
        listener._is_handed_over = True
        return open_mesh(rank, listener._inner, addresses, **options)

    return opener


class BaseGroup(_Wrapper):
    def __init__(self, mesh: "BaseMesh[Any]", inner: Group, lane: str = "") -> None:
        self._inner: Group = inner
        self._mesh, self._lane = mesh, lane
        self._on_lanes: dict[str, Self] = {}

    id: int | str = _forwarded(Group.id)
    ranks: tuple[int, ...] = _forwarded(Group.ranks)
    size: int = _forwarded(Group.size)
    index: int = _forwarded(Group.index)

    def index_of(self, rank: int) -> int:
        """The member index of a global rank, as `root` takes it."""
        return self._inner.index_of(rank)

    def on_lane(self, name: str) -> Self:
        """This group on another lane, whose calls are independent of all other lanes'.

        Each thread or task that makes calls concurrently needs a lane. "" is the default one.
        """
        if not isinstance(name, str) or name not in self._on_lanes:
            inner = self._mesh._driver.run_sync(self._inner.on_lane, name)
            self._on_lanes[name] = type(self)(self._mesh, inner, name)
        return self._on_lanes[name]

    def _job(self, method: Method, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Job:
        job = Job(method, (self._inner, *args), kwargs, self._lane)
        job.is_collective = job.exclusive = job.holds_open = True
        return job

    def _tick_jobs(self, interval: Duration, label: int | str | None) -> Callable[[], Job]:
        start = functools.partial(self._inner.ticks, interval, label=label)
        rounds = self._mesh._driver.run_sync(start)

        async def ticks(_: Group) -> int:
            return await anext(rounds)

        return lambda: self._job(ticks, (), {})


class BaseMailbox(_Wrapper):
    def __init__(self, mesh: "BaseMesh[Any]", inner: Mailbox, name: str) -> None:
        self._inner: Mailbox = inner
        self._mesh, self._name = mesh, name
        self._put_back = mesh._driver.block.put_back.setdefault(name, {})

    def _job(self, method: Method, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Job:
        if method is Mailbox.receive:
            take = functools.partial(method, self._inner, *args, **kwargs)
            return self._receiving_job(take, kwargs.get("source"))
        to = as_int(kwargs["to"], "to") if "to" in kwargs else None
        job = Job(method, (self._inner, *args), kwargs, MailLane("send", self._name, to))
        job.holds_open = True
        return job

    def _message_jobs(self, source: int | None) -> Callable[[], Job]:
        messages = self._inner.messages(source)
        return lambda: self._receiving_job(messages.__anext__, source)

    def _receiving_job(self, take: Callable[[], Awaitable[Message]], source: int | None) -> Job:
        source = None if source is None else as_int(source, "source")

        async def receive() -> Message:
            for sender, messages in self._put_back.items():
                if source in (None, sender) and self._mesh.failure is None:
                    if len(messages) == 1:
                        del self._put_back[sender]
                    return messages.popleft()
            return await take()

        job = Job(receive, (), {}, MailLane("receive", self._name, source))
        job.put_back, job.result_is_ready = self._keep, bool(self._put_back)
        return job

    def _keep(self, message: Message) -> None:
        self._put_back.setdefault(message.source, deque()).appendleft(message)


GroupT = TypeVar("GroupT", bound=BaseGroup)
MailboxT = TypeVar("MailboxT", bound=BaseMailbox)


class BaseMesh(_Wrapper, Generic[GroupT]):
    _group_type: ClassVar[Callable[..., Any]]

    def __init__(self, driver: Driver) -> None:
        self._inner: Mesh = driver.mesh
        self._driver, self._mesh = driver, self
        #: The mailboxes that use the mesh's codec. Asking again needs no trip to the trio thread.
        self._plain_mailboxes: dict[str, Mailbox] = {}
        self._world: GroupT = self._group_type(self, self._inner.world)

    rank: int = _forwarded(Mesh.rank)
    size: int = _forwarded(Mesh.size)
    failure: CollectiveErrorGroup | None = _forwarded(Mesh.failure)
    stop_requested: bool = _forwarded(Mesh.stop_requested)

    @property
    def world(self) -> GroupT:
        """Group 0, of all ranks."""
        return self._world

    def group(self, id: int | str, ranks: Iterable[int], *, codec: Codec | None = None) -> GroupT:
        """The group `id` of these global ranks, in member order. It sends nothing.

        Only members call this. Raises `InvalidGroup` if the ranks make no group for this one.
        """
        inner = self._driver.run_sync(lambda: self._inner.group(id, ranks, codec=codec))
        group: GroupT = self._group_type(self, inner)
        return group

    def request_stop(self) -> None:
        """Ask every rank to stop: `ticks` end, and `wait_stop_requested` returns.

        It cancels nothing, and is safe from any thread or signal handler.
        """
        self._inner.request_stop()

    def statistics(self) -> MeshStatistics:
        """A snapshot of traffic and waiting time, by peer and by lane, and of recent calls."""
        return self._driver.run_sync(self._inner.statistics)

    def _mailbox(self, kind: type[MailboxT], name: str, codec: Codec | None) -> MailboxT:
        inner = self._plain_mailboxes.get(name) if isinstance(name, str) and codec is None else None
        if inner is None:
            inner = self._driver.run_sync(lambda: self._inner.mailbox(name, codec=codec))
        if codec is None:
            self._plain_mailboxes[name] = inner
        return kind(self, inner, name)

    def _job(self, method: Method, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Job:
        assert method is Mesh.wait_stop_requested
        job = Job(method, (self._inner, *args), kwargs, None)
        job.put_back = lambda _: None
        return job
