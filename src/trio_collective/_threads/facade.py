"""What the blocking and asyncio classes share: all that does not wait, and what each call queues.

Each wraps the trio object of its name, as `_inner`.
"""

import functools
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from .._checks import as_int
from .._codecs import Codec
from .._core import CollectiveErrorGroup, Group, Mailbox, Mesh, MeshStatistics, Message
from .driver import Driver
from .jobs import Job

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


class BaseGroup:
    def __init__(self, mesh: "BaseMesh[Any]", inner: Group, lane: str = "") -> None:
        self._mesh, self._inner, self._lane = mesh, inner, lane
        self._on_lanes: dict[str, Self] = {}

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def id(self) -> int | str:
        return self._inner.id

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' global ranks, in member order."""
        return self._inner.ranks

    @property
    def size(self) -> int:
        return self._inner.size

    @property
    def index(self) -> int:
        """This rank's position in `ranks`."""
        return self._inner.index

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
        job.exclusive = job.holds_open = True
        return job

    def _tick_jobs(self, interval: float, label: int | str | None) -> Callable[[], Job]:
        start = functools.partial(self._inner.ticks, interval, label=label)
        rounds = self._mesh._driver.run_sync(start)

        async def ticks(_: Group) -> int:
            return await anext(rounds)

        return lambda: self._job(ticks, (), {})


class BaseMailbox:
    def __init__(self, mesh: "BaseMesh[Any]", inner: Mailbox, name: str) -> None:
        self._mesh, self._inner, self._name = mesh, inner, name
        self._put_back = mesh._put_back.setdefault(name, {})

    def __repr__(self) -> str:
        return repr(self._inner)

    def _job(self, method: Method, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Job:
        if method is Mailbox.receive:
            take = functools.partial(method, self._inner, *args, **kwargs)
            return self._receiving_job(take, kwargs.get("source"))
        # A queue for each receiver, so that one whose window is full holds up no other.
        to = as_int(kwargs["to"], "to") if "to" in kwargs else None
        job = Job(method, (self._inner, *args), kwargs, ("send", self._name, to))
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

        job = Job(receive, (), {}, ("receive", self._name, source))
        job.put_back, job.result_is_ready = self._keep, bool(self._put_back)
        return job

    def _keep(self, message: Message) -> None:
        self._put_back.setdefault(message.source, deque()).appendleft(message)


GroupT = TypeVar("GroupT", bound=BaseGroup)
MailboxT = TypeVar("MailboxT", bound=BaseMailbox)


class BaseMesh(Generic[GroupT]):
    _group_type: ClassVar[Callable[..., Any]]

    def __init__(self, driver: Driver) -> None:
        self._driver: Driver = driver
        self._inner, self._mesh = driver.mesh, self
        #: By mailbox and source: messages that were taken for a caller who had just given up.
        self._put_back: dict[str, dict[int, deque[Message]]] = {}
        #: The mailboxes that use the mesh's codec. Asking again needs no trip to the trio thread.
        self._plain_mailboxes: dict[str, Mailbox] = {}
        self._world: GroupT = self._group_type(self, self._inner.world)

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def rank(self) -> int:
        return self._inner.rank

    @property
    def size(self) -> int:
        return self._inner.size

    @property
    def world(self) -> GroupT:
        """Group 0, of all ranks."""
        return self._world

    @property
    def failure(self) -> CollectiveErrorGroup | None:
        """Why the mesh failed, if it has."""
        return self._inner.failure

    @property
    def stop_requested(self) -> bool:
        """Whether this rank has requested a stop, or has heard that another has."""
        return self._inner.stop_requested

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
