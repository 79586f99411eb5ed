"""The three ways to open a mesh."""

import logging
import math
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing

import attrs
import trio

from .._checks import as_int, as_seconds
from .._codecs import Codec, Pickle
from .._text import name_ranks
from .api.arguments import as_name
from .api.mesh import Mesh
from .api.objects import check_trust
from .connect.address import Address, Bind, is_wildcard, parse_address, parse_bind
from .connect.attempt import Attempt
from .connect.conversation import Conversation
from .connect.culprit import noting_failure
from .connect.forming import Forming
from .connect.joining import JoinRequest, join
from .connect.launchers import find_launch
from .connect.listener import Listener, require_trio, take_over
from .connect.stores import Store, check_store
from .connect.tls import Contexts, load_tls
from .connect.variables import complete_settings
from .engine.engine import Engine
from .engine.interrupts import protected_context
from .engine.scope import Connect, open_engine
from .errors import InvalidGroup
from .links.kernel import is_tcp
from .links.streams import guard
from .recording import recorded
from .settings import Settings, Wire
from .wire.limits import MAX_RANKS

_logger = logging.getLogger("trio_collective")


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
        TypeError, ValueError: naming the argument, variable or TLS file that is wrong.
        OSError: if a TLS file cannot be read.
        trio.ClosedResourceError: if `listener` is closed, or another mesh has it.
        CollectiveErrorGroup: if the mesh cannot be formed, or fails.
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
        settings = complete_settings(settings, secret=False, tls=True)
        tls = load_tls(settings.tls)
    except BaseException:
        listener.close()
        raise

    with take_over(listener) as sock:
        async with open_listening(rank, sock, parsed, timeout, settings, tls) as mesh:
            yield mesh


@protected_context
async def open_listening(
    rank: int,
    sock: trio.socket.SocketType,
    addresses: Sequence[Address],
    timeout: float,
    settings: Settings,
    tls: Contexts | None,
    *,
    ticket: str | bytes | None = None,
) -> AsyncIterator[Mesh]:
    """`open_mesh`, with its arguments checked. `sock` is closed once the mesh has formed.

    A `ticket` takes the secret's place in the handshake, to tell this mesh from others at the same
    addresses. It permits nothing, and whoever passes it does the warning about having no secret.
    """

    async def connect(engine: Engine) -> None:
        with sock, closing(Attempt(engine, timeout, tls)) as attempt:
            if ticket is not None:
                attempt.secret, attempt.warned = ticket, True
            await Forming(attempt).over_tcp(sock, dict(enumerate(addresses[:rank])))

    async with _open(rank, len(addresses), settings, connect, exposed=True) as mesh:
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
    timeout: float = 300,
    settings: Settings | None = None,
) -> AsyncIterator[Mesh]:
    """Meet the other ranks at `rendezvous`, a `host:port` that rank 0 serves, and connect.

    What is left out comes from the launcher's environment. Ranks may start in any order, and
    may join again after a failure. `name` tells apart two meshes of one job.

    With a `store`, a `torch.distributed.Store` that every rank shares, no address is needed.

    Each rank listens on the interface by which it reached the rendezvous, and advertises that.
    `bind` and `advertise`, each `host` or `host:port`, override the two. `bind` may also be
    `host:5000-5010`, for the first free port of a range.

    Raises:
        TypeError, ValueError: naming the argument, variable or TLS file that is wrong; or if
            neither the arguments nor a launcher give the rank, size and address.
        OSError: if a TLS file cannot be read.
        ImportError: under torchrun, if torch cannot be imported.
        CollectiveErrorGroup: if the mesh is not formed within `timeout` seconds, or fails.
    """
    require_trio("join_mesh")
    if store is not None:
        check_store(store)
    launch = find_launch(rendezvous, rank, size, has_store=store is not None)
    timeout = as_seconds(timeout, "timeout")
    settings = complete_settings(settings, secret=True, tls=True)
    request = JoinRequest(launch, as_name(name, "name"), store, *_parse_own(bind, advertise))

    async def connect(engine: Engine) -> None:
        with closing(Attempt(engine, timeout, tls)) as attempt:
            await join(attempt, request)

    # A store brings a secret of its own, on the wire that can prove one.
    exposed = store is None or settings.wire is not Wire.NATIVE
    async with noting_failure(launch.rank):
        tls = load_tls(settings.tls)
        async with _open(
            launch.rank, launch.size, settings, connect, exposed=exposed, launcher=launch.launcher
        ) as mesh:
            yield mesh


@protected_context
async def wrap_streams(
    rank: int, streams: Mapping[int, trio.abc.Stream], *, settings: Settings | None = None
) -> AsyncIterator[Mesh]:
    """Make a mesh of connected streams, one for each other rank, which it takes over and closes.

    Raises:
        TypeError, ValueError: naming the argument that is wrong.
        CollectiveErrorGroup: if the mesh cannot be formed, or fails.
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
    settings = complete_settings(settings, secret=False, tls=False)
    # The caller has chosen these streams, so the mesh stays on them.
    settings = attrs.evolve(settings, shared_memory=False)
    if settings.tls is not None:
        raise ValueError(
            "wrap_streams does not apply Settings.tls: leave that out, and wrap each stream in a "
            "trio.SSLStream; or use join_mesh or open_mesh"
        )
    exposed = any(isinstance(s, trio.SocketStream) and is_tcp(s.socket) for s in streams.values())
    unchecked = [other for other in others if _admits_anyone(streams[other])]

    async def connect(engine: Engine) -> None:
        await Forming(Attempt(engine, math.inf)).over_streams(conversations)

    # A KeyboardInterrupt in one close must not skip the others.
    async with AsyncExitStack() as stack:
        conversations = {}
        for other in others:
            guard(streams[other], settings.liveness)
            conversations[other] = Conversation(streams[other], f"rank {other}")
            stack.push_async_callback(conversations[other].close)
        async with _open(
            rank, size, settings, connect, exposed=exposed, unchecked=unchecked
        ) as mesh:
            yield mesh


@protected_context
async def _open(
    rank: int,
    size: int,
    settings: Settings,
    connect: Connect,
    *,
    exposed: bool,
    unchecked: Sequence[int] = (),
    launcher: str | None = None,
) -> AsyncIterator[Mesh]:
    """`exposed` says that only the settings can keep strangers out.

    `unchecked` has the ranks of which the caller's own TLS demands no certificate.
    """
    strangers_can_join = exposed and settings.secret is None and settings.tls is None

    def check_codec(codec: Codec) -> None:
        nonlocal unchecked
        check_trust(codec, strangers_can_join=strangers_can_join)
        if unchecked and settings.secret is None and isinstance(codec, Pickle) and codec.trust:
            _logger.warning(
                "rank %d has Pickle(trust=True) and no secret, and its TLS demands no certificate "
                "of %s, so whoever is at that end can run code here; set verify_mode to "
                "ssl.CERT_REQUIRED, or set Settings.secret",
                rank,
                name_ranks(unchecked),
            )
            unchecked = ()

    check_codec(settings.codec)
    async with recorded(open_engine(rank, size, settings, connect)) as engine:
        found = "" if launcher is None else f" (launcher: {launcher})"
        _logger.info("rank %d of %d is connected%s", rank, size, found)
        yield Mesh(engine, check_codec)


def _admits_anyone(stream: trio.abc.Stream) -> bool:
    return isinstance(stream, trio.SSLStream) and stream.context.verify_mode != ssl.CERT_REQUIRED


def _parse_own(bind: str | None, advertise: str | None) -> tuple[Bind | None, Address | None]:
    bound = None if bind is None else parse_bind(bind, "bind")
    if advertise is None:
        return bound, None
    advertised = parse_address(advertise, "advertise", default_port=0)
    if is_wildcard(advertised.host):
        raise ValueError(f"advertise={advertise!r} is no address that other ranks could dial")
    if bound is not None and len(bound.ports) > 1 and advertised.port:
        raise ValueError(
            f"bind={bind!r} may take any of its ports, so advertise={advertise!r} must name none"
        )
    return bound, advertised


def _check_rank(rank: int, size: int) -> int:
    rank = as_int(rank, "rank")
    if size > MAX_RANKS:
        raise InvalidGroup(f"a mesh of {size} ranks is over the limit of {MAX_RANKS}")
    if not 0 <= rank < size:
        raise InvalidGroup(f"{rank} is no rank of a mesh of {size}")
    return rank
