"""The three ways to open a mesh."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import attrs
import trio

from ._api.arguments import as_int, as_name
from ._api.mesh import Mesh
from ._api.objects import check_trust
from ._connect.address import is_wildcard, parse_address
from ._connect.attempt import Attempt
from ._connect.conversation import Conversation
from ._connect.culprit import noting_failure
from ._connect.forming import Forming
from ._connect.joining import Joining, Options
from ._connect.launchers import find_placement
from ._connect.listener import Listener, take_over
from ._engine.core import Engine
from ._engine.interrupts import protected_context
from ._engine.scope import Connect, open_engine
from ._engine.tcp import is_tcp
from ._errors import InvalidGroup
from ._settings import Settings, check_seconds
from ._wire.limits import MAX_RANKS


@protected_context
async def open_mesh(
    rank: int,
    listener: Listener,
    addresses: Sequence[str],
    *,
    timeout: float = 300,
    settings: Settings | None = None,
) -> AsyncIterator[Mesh]:
    """Connect to the ranks at `addresses`, which has one `host:port` a rank, in rank order.

    `listener` is this rank's, and is closed whatever happens. Entering waits until every rank
    is connected to every other, for at most `timeout` seconds; leaving waits for every rank's
    block to end.

    Raises:
        CollectiveErrorGroup: if the mesh cannot be formed, or fails.
    """
    if not isinstance(listener, Listener):
        raise TypeError(f"listener must come from `await Listener.bind(host)`, not {listener!r}")
    try:
        if isinstance(addresses, str | bytes) or not isinstance(addresses, Sequence):
            raise TypeError(f"addresses must be a list of host:port strings, not {addresses!r}")
        rank = _check_rank(rank, len(addresses))
        parsed = [parse_address(text, f"rank {r}'s address") for r, text in enumerate(addresses)]
        check_seconds("timeout", timeout)
        settings = _check_settings(settings)
    except BaseException:
        listener.close()
        raise

    async def connect(engine: Engine) -> None:
        with sock:
            await Forming(Attempt(engine, timeout)).over_tcp(sock, dict(enumerate(parsed[:rank])))

    with take_over(listener) as sock:
        async with _open(rank, len(parsed), settings, connect, over_tcp=True) as mesh:
            yield mesh


@protected_context
async def join_mesh(
    rendezvous: str | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    name: str = "",
    bind: str | None = None,
    advertise: str | None = None,
    timeout: float = 300,
    settings: Settings | None = None,
) -> AsyncIterator[Mesh]:
    """Meet the other ranks at `rendezvous`, a `host:port` that rank 0 serves, and connect.

    What is left out comes from the launcher's environment. Ranks may start in any order, and
    may join again after a failure. `name` tells apart two meshes of one job.

    Each rank listens on the interface by which it reached the rendezvous, and advertises that.
    `bind` and `advertise`, each `host` or `host:port`, override the two.

    Raises:
        ValueError: if neither the arguments nor a launcher give the rank, size and address.
        CollectiveErrorGroup: if the mesh is not formed within `timeout` seconds, or fails.
    """
    placement = find_placement(rendezvous, rank, size)
    check_seconds("timeout", timeout)
    settings = _check_settings(settings)
    if settings.secret is None and placement.secret is not None:
        settings = attrs.evolve(settings, secret=placement.secret)
    options = Options(
        placement,
        as_name(name, "name"),
        None if bind is None else parse_address(bind, "bind", default_port=0),
        None if advertise is None else parse_address(advertise, "advertise", default_port=0),
    )
    if options.advertise is not None and is_wildcard(options.advertise.host):
        raise ValueError(f"advertise={advertise!r} is no address that other ranks could dial")

    async def connect(engine: Engine) -> None:
        await Joining(Attempt(engine, timeout), options).run()

    with noting_failure(placement.rank):
        async with _open(placement.rank, placement.size, settings, connect, over_tcp=True) as mesh:
            yield mesh


@protected_context
async def wrap_streams(
    rank: int, streams: Mapping[int, trio.abc.Stream], *, settings: Settings | None = None
) -> AsyncIterator[Mesh]:
    """Make a mesh of connected streams, one for each other rank, which it takes over and closes.

    Raises:
        CollectiveErrorGroup: if the mesh cannot be formed, or fails.
    """
    if not isinstance(streams, Mapping):
        raise TypeError(f"streams must map each other rank to its stream, not {streams!r}")
    size = len(streams) + 1
    rank = _check_rank(rank, size)
    others = [other for other in range(size) if other != rank]
    if set(streams) != set(others):
        raise InvalidGroup(f"rank {rank} of {size} needs streams to {others}, not {list(streams)}")
    for other in others:
        if not isinstance(streams[other], trio.abc.Stream):
            raise TypeError(f"streams[{other}] must be a trio.abc.Stream, not {streams[other]!r}")
    if len({id(stream) for stream in streams.values()}) < len(streams):
        raise ValueError("each rank needs a stream of its own")
    settings = _check_settings(settings)
    over_tcp = any(isinstance(s, trio.SocketStream) and is_tcp(s.socket) for s in streams.values())
    conversations = {other: Conversation(streams[other], f"rank {other}") for other in others}

    async def connect(engine: Engine) -> None:
        await Forming(Attempt(engine, float("inf"))).over_streams(conversations)

    try:
        async with _open(rank, size, settings, connect, over_tcp=over_tcp) as mesh:
            yield mesh
    finally:
        for conversation in conversations.values():
            await conversation.close()


@asynccontextmanager
async def _open(
    rank: int, size: int, settings: Settings, connect: Connect, *, over_tcp: bool
) -> AsyncIterator[Mesh]:
    strangers_can_join = over_tcp and settings.secret is None
    check_trust(settings.codec, strangers_can_join=strangers_can_join)
    async with open_engine(rank, size, settings, connect) as engine:
        yield Mesh(engine, strangers_can_join=strangers_can_join)


def _check_rank(rank: int, size: int) -> int:
    rank = as_int(rank, "rank")
    if size > MAX_RANKS:
        raise InvalidGroup(f"a mesh of {size} ranks is over the limit of {MAX_RANKS}")
    if not 0 <= rank < size:
        raise InvalidGroup(f"{rank} is no rank of a mesh of {size}")
    return rank


def _check_settings(settings: Settings | None) -> Settings:
    if settings is not None and not isinstance(settings, Settings):
        raise TypeError(f"settings must be a Settings, not {type(settings).__name__}")
    return settings or Settings()
