"""Runs one body on every rank of a mesh, over any transport.

Each run has a `trio.run` of its own, because the transport decides the clock: virtual, unless
there are real sockets.
"""

import itertools
from functools import partial
from unittest import mock

import attrs
import pytest
import trio
import trio.testing

from trio_collective import (
    CollectiveErrorGroup,
    Listener,
    Settings,
    Wire,
    causes,
    open_mesh,
    wrap_streams,
)
from trio_collective._core import opening as _open
from trio_collective._core.links.shared import moving
from trio_collective.testing import FakeNetwork, open_cluster

KiB, MiB = 2**10, 2**20
TS = Settings(wire=Wire.TS_COLLECTIVE)

_VIRTUAL_DEADLINE, _REAL_DEADLINE = 5000, 60


class Transport:
    virtual = True

    def run(self, size, body, settings=None):
        """Return what `body(mesh)` returns on each rank. No rank may raise."""
        outcomes = self.outcomes(size, body, settings)
        errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        if errors:
            raise next((error for error in errors if not causes(error)), errors[0])
        return outcomes

    def outcomes(self, size, body, settings=None):
        """Return what `body(mesh)` returns on each rank, or what its block raises."""

        async def main(rank, opening):
            async with opening as mesh:
                return await body(mesh)

        return self.launch(size, main, settings)

    def launch(self, size, main, settings=None):
        """Likewise for `main(rank, opening)`, which does the `async with opening` itself.

        `settings` may be a list, with one item a rank.
        """
        each = settings if isinstance(settings, list) else [settings] * size
        outcomes = [None] * size
        clock = trio.testing.MockClock(autojump_threshold=0) if self.virtual else None

        async def live(rank, opener):
            try:
                outcomes[rank] = await main(rank, opener(settings=each[rank]))
            except BaseException as error:
                outcomes[rank] = error

        async def supervise():
            with trio.move_on_after(_VIRTUAL_DEADLINE if clock else _REAL_DEADLINE) as deadline:
                await self._start(size, live)
            return deadline.cancel_called

        hung = trio.run(supervise, clock=clock)
        for leaf in itertools.chain.from_iterable(map(leaves, outcomes)):
            if isinstance(leaf, AssertionError | pytest.fail.Exception):
                raise leaf
        if hung:
            pytest.fail(f"the ranks never ended: {outcomes}")
        return outcomes

    async def _start(self, size, live):
        raise NotImplementedError


class Streams(Transport):
    """`wrap_streams`, over the pairs that `make_pair` returns."""

    def __init__(self, make_pair, *, virtual=True):
        self._make_pair, self.virtual = make_pair, virtual
        #: `ends[a][b]` is rank a's stream to rank b.
        self.ends = []

    async def _start(self, size, live):
        self.ends = [{} for _ in range(size)]
        for a, b in itertools.combinations(range(size), 2):
            self.ends[a][b], self.ends[b][a] = self._make_pair()
        async with trio.open_nursery() as nursery:
            for rank, streams in enumerate(self.ends):
                nursery.start_soon(live, rank, partial(wrap_streams, rank, streams))


class Loopback(Transport):
    virtual = False

    async def _start(self, size, live):
        listeners = [await Listener.bind("127.0.0.1") for _ in range(size)]
        addresses = [listener.address for listener in listeners]
        async with trio.open_nursery() as nursery:
            for rank, listener in enumerate(listeners):
                nursery.start_soon(live, rank, partial(self._open, rank, listener, addresses))

    def _open(self, rank, listener, addresses, settings):
        settings = attrs.evolve(settings or Settings(), shared_memory=False)
        return open_mesh(rank, listener, addresses, settings=settings)


class Neighbours(Streams):
    """Shared memory; without `rings`, in the form that other processors get.

    The ranks meet over Unix sockets, on which nothing is ever in flight, so time can be virtual.
    """

    def __init__(self, *, rings):
        super().__init__(lambda: map(trio.SocketStream, trio.socket.socketpair()))
        self._rings = rings

    def launch(self, size, main, settings=None):
        if not moving.POSSIBLE:
            pytest.skip("only ranks on Linux move off TCP")
        open_engine = _open.open_engine

        def open_and_move(rank, size, settings, connect):
            return open_engine(rank, size, attrs.evolve(settings, shared_memory=True), connect)

        with (
            mock.patch.object(moving, "RINGS", moving.RINGS and self._rings),
            mock.patch.object(_open, "open_engine", open_and_move),
        ):
            return super().launch(size, main, settings)


class Fake(Transport):
    def __init__(self, **options):
        self.network = FakeNetwork(**options)
        self.cluster = None

    async def _start(self, size, live):
        async def host(rank):
            listener = await Listener.bind(f"rank{rank}", 7000)
            addresses = [f"rank{other}:7000" for other in range(size)]
            await live(rank, partial(open_mesh, rank, listener, addresses))

        async with open_cluster(size, network=self.network) as self.cluster:
            for rank in range(size):
                self.cluster.start(host, rank, ranks=[rank])


VIRTUAL = {
    "memory": partial(Streams, trio.testing.memory_stream_pair),
    "lockstep": partial(Streams, trio.testing.lockstep_stream_pair),
    "fake": Fake,
    "rings": partial(Neighbours, rings=True),
    "unix": partial(Neighbours, rings=False),
}
EVERY = {**VIRTUAL, "tcp": Loopback}


def leaves(outcome):
    if isinstance(outcome, BaseExceptionGroup):
        return [leaf for part in outcome.exceptions for leaf in leaves(part)]
    return [outcome] if isinstance(outcome, BaseException) else []


def cause(outcome, kind):
    """The one leaf of a mesh's error group, which must be of exactly this type."""
    assert type(outcome) is CollectiveErrorGroup, f"expected {kind.__name__}, got {outcome!r}"
    assert [type(leaf) for leaf in outcome.exceptions] == [kind], repr(outcome)
    return outcome.exceptions[0]


def pattern(size, seed=0):
    """Bytes with an odd period, so that a piece out of place shows."""
    period = bytes((seed * 31 + n * 7) % 256 for n in range(251))
    return (period * (size // len(period) + 1))[:size]


def messages_sent(mesh):
    return sum(peer.messages_sent for peer in mesh.statistics().peers.values())
