"""One function on every rank of a mesh, in this process."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from functools import partial
from typing import TypeVar, TypeVarTuple, cast

import trio

from .._core import Listener, Mesh, Settings, open_mesh, wrap_streams
from ._datagrams import DatagramStreams, TrioFakeNet, enabled
from ._detector import add_note
from ._hooks import current_process
from ._incarnation import failure_to_raise
from ._network import FakeNetwork
from ._ranks import RankSet, open_ranks

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: Given a rank, and run in it, makes ready the block of its mesh.
_Prepare = Callable[[int], Awaitable[AbstractAsyncContextManager[Mesh]]]


async def run_ranks(
    size: int,
    fn: Callable[[Mesh, *Args], Awaitable[T]],
    *args: *Args,
    network: FakeNetwork | TrioFakeNet | None = None,
    settings: Settings | None = None,
) -> list[T]:
    """Run ``fn(mesh, *args)`` on each of `size` ranks, and return the results in rank order.

    The ranks connect over `network`, by default a new `FakeNetwork`. It may also be trio's own
    ``FakeNet``, which is enabled for the call; there a rank's packets come from port 10000 plus
    its rank.

    A rank's failure reaches the others through the mesh, as it would between processes, and the
    call ends when they all have. Cancelling it logs what each rank was waiting in, and cancels
    them.

    Raises:
      BaseException: The first exception that is a rank's own, as itself, with a note that names
        the rank. If there is none, the first `CollectiveErrorGroup`.
      RuntimeError: Nothing can wake any task again. It says what each rank is waiting in.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn must be an async function, not {fn!r}")
    if isinstance(network, type) or not isinstance(network, FakeNetwork | TrioFakeNet | None):
        raise TypeError(f"network must be a FakeNetwork(), a FakeNet() or None, not {network!r}")
    if not isinstance(settings, Settings | None):
        raise TypeError(f"settings must be a Settings, not {type(settings).__name__}")
    # A rank ends only after its mesh has wound down, so the first to raise may not end first.
    raised: dict[int, int] = {}

    async def main(rank: int, prepare: _Prepare) -> T:
        __tracebackhide__ = True
        async with await prepare(rank) as mesh:
            try:
                return await fn(mesh, *args)
            except BaseException:
                raised[rank] = len(raised)
                raise

    trios, ours = (network, None) if isinstance(network, TrioFakeNet) else (None, network)
    ranks: RankSet | None = None
    try:
        with enabled(trios) if trios else nullcontext(), ExitStack() as sockets:
            async with open_ranks(size, ours) as ranks:
                prepare = (
                    _over_datagrams(ranks, settings, sockets)
                    if trios
                    else _over_tcp(ranks, settings)
                )
                for rank in range(size):
                    ranks.start(rank, partial(main, rank, prepare))
    except (trio.Cancelled, RuntimeError):
        # A rank's own exception is the likely reason that the others never ended.
        if ranks is None or not any(incarnation.failed_by_itself for incarnation in ranks.failures):
            raise
    assert ranks is not None
    if ranks.failures:
        error = failure_to_raise(
            sorted(ranks.failures, key=lambda incarnation: raised.get(incarnation.rank, size))
        )
        if ranks.watch.report is not None:
            add_note(error, ranks.watch.report)
        raise error
    return [cast(T, incarnation.value) for incarnation in ranks.incarnations]


def _over_tcp(ranks: RankSet, settings: Settings | None) -> _Prepare:
    addresses: dict[int, str] = {}
    all_bound = trio.Event()

    async def prepare(rank: int) -> AbstractAsyncContextManager[Mesh]:
        listener = await Listener.bind(ranks.hosts[rank].ip)
        try:
            addresses[rank] = listener.address
            if len(addresses) == len(ranks.hosts):
                all_bound.set()
            await all_bound.wait()
        except BaseException:
            listener.close()
            raise
        in_order = [addresses[peer] for peer in sorted(addresses)]
        return open_mesh(rank, listener, in_order, settings=settings)

    return prepare


def _over_datagrams(ranks: RankSet, settings: Settings | None, sockets: ExitStack) -> _Prepare:
    streams = DatagramStreams(ranks, (settings or Settings()).liveness, sockets)

    async def prepare(rank: int) -> AbstractAsyncContextManager[Mesh]:
        # With no process on our fake network, the rank gets its sockets from trio's.
        current_process.set(None)
        return wrap_streams(rank, await streams.open(rank), settings=settings)

    return prepare
