"""A mesh on trio's own fake network, whose packets may be lost, repeated and reordered."""

import math
import random
import socket
from functools import partial

import pytest
import trio
from trio.testing._fake_net import FakeNet

from trio_collective import (
    CollectiveErrorGroup,
    Desync,
    PeerClosed,
    PeerLost,
    Reduce,
    Settings,
    causes,
    wrap_streams,
)
from trio_collective.testing import _run_ranks, run_ranks, simulated
from trio_collective.testing._simulated import current_seed


def unreliable():
    """A fifth of the packets are lost, a fifth repeated, and a fifth overtaken by later ones."""
    net, luck, held = FakeNet(), random.Random(current_seed.get()), []

    def route(packet):
        fate = luck.randrange(5)
        if fate == 0:
            held.append(packet)
        elif fate > 1:
            for _ in range(2 if fate == 2 else 1):
                net.deliver_packet(packet)
            if held and luck.random() < 0.3:
                net.deliver_packet(held.pop(luck.randrange(len(held))))

    net.route_packet = route
    return net


on_both = pytest.mark.parametrize("make_net", [FakeNet, unreliable])
seeds = pytest.mark.trio(run=simulated(range(4)))


async def wait_everywhere(mesh, seen):
    """Wait in a call on each of two lanes, and in a sleep, and note how each of them ends."""

    async def note(wait):
        try:
            await wait()
        except CollectiveErrorGroup as group:
            seen.append([type(cause) for cause in causes(group)])
        except trio.Cancelled:
            seen.append("cancelled")
            raise

    async with trio.open_nursery() as nursery:
        for lane in "ab":
            nursery.start_soon(note, mesh.world.on_lane(lane).barrier)
        nursery.start_soon(note, trio.sleep_forever)


@seeds
@on_both
async def test_collectives_give_the_right_results(make_net):
    large = random.Random(0).randbytes(200_000)

    async def main(mesh):
        assert await mesh.world.broadcast(large if mesh.rank == 0 else None) == large
        return [await mesh.world.all_reduce(mesh.rank * step, Reduce.SUM) for step in range(3)]

    assert await run_ranks(4, main, network=make_net()) == [[0, 6, 12]] * 4


@seeds
@on_both
async def test_a_closed_peer_cancels_the_scope_and_reaches_every_waiting_collective(
    make_net, monkeypatch
):
    streams = {}
    monkeypatch.setattr(
        _run_ranks,
        "wrap_streams",
        lambda rank, mine, **options: wrap_streams(rank, streams.setdefault(rank, mine), **options),
    )
    seen = [[], []]

    async def main(mesh):
        if mesh.rank < 2:
            await wait_everywhere(mesh, seen[mesh.rank])
        await trio.sleep(10)
        # With no word to its peers, as when a process dies.
        async with trio.open_nursery() as nursery:
            for stream in streams[2].values():
                nursery.start_soon(stream.aclose)
        await trio.sleep_forever()

    with pytest.raises(CollectiveErrorGroup):
        await run_ranks(3, main, network=make_net())
    for endings in seen:
        assert sorted(endings, key=str) == [[PeerClosed], [PeerClosed], "cancelled"]


@seeds
@on_both
async def test_a_desync_cancels_the_scope_and_reaches_every_waiting_collective(make_net):
    seen = []

    async def main(mesh):
        if mesh.rank == 0:
            await wait_everywhere(mesh, seen)
        pair = mesh.group("pair", [1, 2])
        await trio.sleep(10)
        await (pair.barrier() if mesh.rank == 1 else pair.all_gather(b""))

    with pytest.raises(CollectiveErrorGroup) as caught:
        await run_ranks(3, main, network=make_net())
    assert {type(cause) for cause in causes(caught.value)} == {Desync}
    assert sorted(seen, key=str) == [[Desync], [Desync], "cancelled"]


@pytest.mark.parametrize("one_way", [False, True])
async def test_a_cut_between_idle_ranks_is_peer_lost_within_liveness(autojump_clock, one_way):
    net = FakeNet()

    def route(packet):
        if trio.current_time() < 100 or (one_way and packet.source.port == 10000):
            net.deliver_packet(packet)

    async def idle(mesh):
        try:
            await trio.sleep_forever()
        finally:
            assert 100 < trio.current_time() <= 110.001

    net.route_packet = route
    with pytest.raises(CollectiveErrorGroup) as caught:
        await run_ranks(2, idle, network=net, settings=Settings(liveness=10))
    assert [type(cause) for cause in causes(caught.value)] == [PeerLost]


async def test_a_rank_that_blocks_the_loop_is_slow_and_not_lost(autojump_clock):
    async def main(mesh):
        await mesh.world.barrier()
        autojump_clock.jump(3600)
        return await mesh.world.all_reduce(1, Reduce.SUM)

    assert await run_ranks(2, main, network=FakeNet()) == [2, 2]


async def test_calls_that_overlap_must_share_one_network(autojump_clock):
    async def rest(mesh, seconds):
        await trio.sleep(seconds)

    net = FakeNet()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(run_ranks, 2, rest, 2, network=net))
        await trio.sleep(1)
        with pytest.raises(RuntimeError, match="only one FakeNet at a time"):
            await run_ranks(2, rest, 0, network=FakeNet())
        await run_ranks(2, rest, 2, network=net)
    assert trio.socket.set_custom_socket_factory(None) is None


async def test_a_stuck_test_is_noticed_once_keepalives_are_off(autojump_clock):
    async def stuck(mesh):
        await trio.sleep_forever()

    with pytest.raises(RuntimeError, match="can never finish"):
        await run_ranks(2, stuck, network=FakeNet(), settings=Settings(liveness=math.inf))


async def test_it_is_enabled_for_the_call_and_may_be_used_again():
    async def kind_of_socket(mesh):
        with trio.socket.socket(type=socket.SOCK_DGRAM) as sock:
            return type(sock).__module__

    net = FakeNet()
    for size in 2, 1:
        assert await run_ranks(size, kind_of_socket, network=net) == [FakeNet.__module__] * size
    assert await kind_of_socket(None) != FakeNet.__module__


async def test_an_error_in_route_packet_fails_the_test(autojump_clock):
    net = FakeNet()
    net.route_packet = lambda packet: packet.sender
    with pytest.raises(ExceptionGroup) as caught:
        await run_ranks(2, trio.sleep, network=net)
    assert caught.group_contains(AttributeError, match="sender")


async def test_the_class_is_not_a_network():
    with pytest.raises(TypeError, match=r"a FakeNet\(\)"):
        await run_ranks(2, trio.sleep, network=FakeNet)
