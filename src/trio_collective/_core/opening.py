"""The ways to open a mesh. Each checks its arguments, and then starts an engine."""

import logging
import math
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from typing import Any

import attrs
import trio

from .._checks import Duration, as_int, as_seconds
from .api.arguments import as_name
from .api.mesh import Mesh
from .api.objects import check_trust
from .connect.address import Address, parse_address
from .connect.attempt import Attempt
from .connect.conversation import Conversation
from .connect.credentials import Credentials, find_credentials
from .connect.culprit import noting_failure
from .connect.forming import Forming
from .connect.joining import join
from .connect.launchers import find_launch
from .connect.listener import Listener, require_trio, take_over
from .connect.request import JoinRequest, chosen_interface, parse_own
from .connect.secret import Source
from .connect.stores import Store, check_store
from .connect.variables import read_settings
from .engine.engine import Engine
from .engine.interrupts import protected_context
from .engine.scope import open_engine
from .errors import InvalidGroup
from .links.kernel import is_tcp
from .links.streams import guard, socket_under
from .recording import recorded
from .settings import Settings, Wire
from .wire.limits import MAX_RANKS

_logger = logging.getLogger("trio_collective")
_Connect = Callable[[Engine], Awaitable[None]]


@protected_context
async def open_mesh(
    rank: int,
    listener: Listener,
    addresses: Sequence[str],
    *,
    timeout: Duration = 300,
    settings: Settings | None = None,
) -> AsyncIterator[Mesh]:
    """Open a mesh among ranks that have exchanged their addresses.

    This is an async context manager that gives a `Mesh`. Entering, leaving and cancellation are as
    for `join_mesh`.

    Args:
        rank: This process's rank.
        listener: This rank's `Listener`. The mesh takes it over, and closes it whatever happens.
        addresses: One ``host:port`` for each rank, in rank order.
        timeout: The seconds that the mesh may take to form. It limits nothing after that.
        settings: How the mesh behaves.

    Raises:
        TypeError, ValueError: If an argument, a variable or a TLS file is wrong.
        OSError: If a TLS file cannot be read, or no secret is set and no key file can be kept.
        trio.ClosedResourceError: If the listener is closed, or another mesh has taken it.
        CollectiveErrorGroup: If the mesh cannot be formed, or fails.
    """
    require_trio("open_mesh")
    if not isinstance(listener, Listener):
        raise TypeError(f"listener must come from `await Listener.bind(host)`, not {listener!r}")
    try:
        if isinstance(addresses, str | bytes) or not isinstance(addresses, Sequence):
            raise TypeError(f"addresses must be a list of host:port strings, not {addresses!r}")
        rank = _check_rank(rank, len(addresses))
        parsed = [parse_address(text, f"rank {r}'s address") for r, text in enumerate(addresses)]
        timeout = as_seconds(timeout, "timeout")
        settings = read_settings(settings)
        credentials = _find_credentials(settings, len(addresses))
    except BaseException:
        listener.close()
        raise

    async with open_at_addresses(rank, listener, parsed, timeout, settings, credentials) as mesh:
        yield mesh


@protected_context
async def open_at_addresses(
    rank: int,
    listener: Listener,
    addresses: Sequence[Address],
    timeout: float,
    settings: Settings,
    credentials: Credentials,
    identity: str = "",
) -> AsyncIterator[Mesh]:
    """`open_mesh`, with its arguments checked. The listener is closed once the mesh has formed."""

    async def connect(engine: Engine) -> None:
        with sock, closing(Attempt(engine, credentials, timeout, identity)) as attempt:
            await Forming(attempt).over_tcp(sock, dict(enumerate(addresses[:rank])))

    with take_over(listener) as sock:
        async with _open(rank, len(addresses), settings, connect) as mesh:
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
    store: Store | None = None,
    timeout: Duration = 300,
    settings: Settings | None = None,
) -> AsyncIterator[Mesh]:
    """Meet the other ranks, and open a mesh with them.

    This is an async context manager that gives a `Mesh`. Ranks may start in any order. Entering
    waits until every rank is connected to every other, and leaving waits until every rank's block
    has ended. Whatever the arguments leave out comes from the launcher.

    Entering may be cancelled at any point, and leaves no socket behind. Ranks that were already
    connected to this one then get `PeerClosed`, and the others go on waiting for it.

    Args:
        rendezvous: The ``host:port`` at which the ranks meet. Rank 0 listens there.
        rank: This process's rank.
        size: The number of ranks.
        name: Tells apart two meshes of one job. Only ranks with the same name meet.
        bind: Where this rank listens: ``host``, ``host:port``, or ``host:5000-5010`` for the first
            free port of a range. The default is a free port on the interface that
            ``TRIO_COLLECTIVE_INTERFACE`` names, or else the one that leads to the rendezvous.
        advertise: The ``host`` or ``host:port`` that other ranks dial, if that is not where this
            rank listens.
        store: A ``torch.distributed.Store`` that all ranks share, to meet through in place of a
            rendezvous.
        timeout: The seconds that the mesh may take to form. It limits nothing after that.
        settings: How the mesh behaves.

    Raises:
        TypeError, ValueError: If an argument, a variable or a TLS file is wrong, or if neither the
            arguments nor a launcher give the rank, the size and a place to meet.
        OSError: If a TLS file cannot be read, or no secret is set and no key file can be kept.
        ImportError: Under torchrun, if torch cannot be imported.
        CollectiveErrorGroup: If the mesh cannot be formed, or fails.
    """
    require_trio("join_mesh")
    if store is not None:
        check_store(store)
    timeout, settings = as_seconds(timeout, "timeout"), read_settings(settings)
    launch = find_launch(
        rendezvous, rank, size, has_store=store is not None, authenticated=_is_native(settings)
    )
    own = parse_own(bind, advertise)
    request = JoinRequest(launch, as_name(name, "name"), store, *own, chosen_interface())
    async with noting_failure(launch.rank):
        credentials = _find_credentials(settings, launch.size)
        connect = _joining(request, credentials, timeout)
        async with _open(launch.rank, launch.size, settings, connect, launch.launcher) as mesh:
            yield mesh


def join_process_group(
    store: Store, *, index: int, ranks: Sequence[int], timeout: float, settings: Settings | None
) -> AbstractAsyncContextManager[Mesh]:
    """`join_mesh` for torch's backend, as the member at `index` of these global ranks.

    With no secret or TLS of its own, the group uses a fresh secret that its first member publishes
    in the store. A torch job is open to whoever reaches that store in any case.
    """
    settings = read_settings(settings)
    launch = find_launch(
        None, index, len(ranks), has_store=True, authenticated=_is_native(settings)
    )
    request = JoinRequest(
        launch,
        store=store,
        interface=chosen_interface("GLOO_SOCKET_IFNAME"),
        advice="set GLOO_SOCKET_IFNAME to an interface that they can dial",
    )
    connect = _joining(request, find_credentials(settings, Source.STORE), timeout)
    return _open(index, len(ranks), settings, connect, numbers=ranks, departs=True)


def _joining(request: JoinRequest, credentials: Credentials, timeout: float) -> _Connect:
    async def connect(engine: Engine) -> None:
        with closing(Attempt(engine, credentials, timeout)) as attempt:
            await join(attempt, request)

    return connect


@protected_context
async def wrap_streams(
    rank: int, streams: Mapping[int, trio.abc.Stream], *, settings: Settings | None = None
) -> AsyncIterator[Mesh]:
    """Open a mesh over streams that are already connected.

    This is an async context manager that gives a `Mesh`. Entering, leaving and cancellation are as
    for `join_mesh`, but there is no timeout: use a cancel scope. The mesh stays on these streams,
    and never moves to shared memory.

    You chose who is at the other ends, so a secret is proved only if ``Settings.secret`` or your
    own ``TRIO_COLLECTIVE_SECRET`` gives one.

    Args:
        rank: This process's rank.
        streams: A `trio.abc.Stream` to each other rank. The mesh takes them over and closes them.
        settings: How the mesh behaves. ``tls`` is refused: wrap the streams yourself.

    Raises:
        TypeError, ValueError: If an argument is wrong.
        CollectiveErrorGroup: If the mesh cannot be formed, or fails.
    """
    require_trio("wrap_streams")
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
    settings = read_settings(settings, tls=False)
    # The caller has chosen these streams, so the mesh stays on them.
    settings = attrs.evolve(settings, shared_memory=False)
    if settings.tls is not None:
        raise ValueError(
            "wrap_streams does not apply Settings.tls: leave that out, and wrap each stream in a "
            "trio.SSLStream; or use join_mesh or open_mesh"
        )
    credentials = find_credentials(settings, Source.NONE)
    exposed = credentials.secret is None and any(map(_admits_anyone, streams.values()))

    async def connect(engine: Engine) -> None:
        await Forming(Attempt(engine, credentials, math.inf)).over_streams(conversations)

    # A KeyboardInterrupt in one close must not skip the others.
    async with AsyncExitStack() as stack:
        conversations = {}
        for other in others:
            guard(streams[other], settings.liveness)
            conversations[other] = Conversation(streams[other], f"rank {other}")
            stack.push_async_callback(conversations[other].close)
        async with _open(rank, size, settings, connect, exposed=exposed) as mesh:
            yield mesh


@protected_context
async def _open(
    rank: int,
    size: int,
    settings: Settings,
    connect: _Connect,
    launcher: str | None = None,
    *,
    exposed: bool | None = None,
    **engine_options: Any,
) -> AsyncIterator[Mesh]:
    """`exposed` says whether strangers could join. By default only the crate's wire lets them."""
    exposed = not _is_native(settings) if exposed is None else exposed
    check_trust(settings.codec, strangers_can_join=exposed)
    async with recorded(open_engine(rank, size, settings, connect, **engine_options)) as engine:
        found = "" if launcher is None else f" (launcher: {launcher})"
        _logger.info("rank %d of %d is connected%s", engine.names.number(rank), size, found)
        yield Mesh(engine, strangers_can_join=exposed)


def _find_credentials(settings: Settings, size: int) -> Credentials:
    # A lone rank accepts nobody, so it runs even where no key can be kept.
    return find_credentials(settings, Source.KEY_FILE if size > 1 else Source.NONE)


def _is_native(settings: Settings) -> bool:
    return settings.wire is Wire.NATIVE


def _admits_anyone(stream: trio.abc.Stream) -> bool:
    """Whether the other end of a caller's stream could be anyone on the network."""
    if isinstance(stream, trio.SSLStream) and stream.context.verify_mode == ssl.CERT_REQUIRED:
        return False
    sock = socket_under(stream)
    return isinstance(stream, trio.SSLStream) if sock is None else is_tcp(sock)


def _check_rank(rank: int, size: int) -> int:
    rank = as_int(rank, "rank")
    if size > MAX_RANKS:
        raise InvalidGroup(f"a mesh of {size} ranks is over the limit of {MAX_RANKS}")
    if not 0 <= rank < size:
        raise InvalidGroup(f"{rank} is no rank of a mesh of {size}")
    return rank
