"""A host that stops answering is lost; one that is only slow is not."""

import math

import pytest
import trio

from trio_collective import CollectiveErrorGroup, PeerLost, Reduce, Settings, Wire, causes

from ..transports import Fake, KiB, MiB, cause, pattern

CUT_AT = 7.3
ACTIVITIES = {
    "idle": lambda mesh: mesh.wait_stop_requested(),
    "waiting": lambda mesh: mesh.world.broadcast(b"", root=2),
    "sending": lambda mesh: mesh.world.broadcast(bytes(8 * MiB)),
}


@pytest.mark.parametrize("liveness", [2, 5, 30])
@pytest.mark.parametrize("activity", ACTIVITIES)
def test_a_host_that_vanishes_is_lost_within_liveness(activity, liveness):
    fake, noticed_at = Fake(latency=0.001), []

    async def body(mesh):
        if mesh.rank == 2:
            await trio.sleep_until(CUT_AT)
            fake.network.partition(2, [0, 1])
            await trio.sleep_forever()
        try:
            await trio.sleep_until(CUT_AT - 0.01)
            await ACTIVITIES[activity](mesh)
            await trio.sleep_forever()
        finally:
            noticed_at.append(trio.current_time())

    *survivors, vanished = fake.outcomes(3, body, Settings(liveness=liveness))
    assert [cause(outcome, PeerLost).rank for outcome in survivors] == [2, 2]
    assert "rank2" in str(cause(survivors[0], PeerLost))
    assert {type(error) for error in causes(vanished)} == {PeerLost}
    assert CUT_AT < min(noticed_at) <= max(noticed_at) <= CUT_AT + liveness + 0.01


def test_a_link_that_fails_one_way_is_lost_too():
    fake = Fake()

    async def body(mesh):
        await trio.sleep(1)
        fake.network.partition(1, 0, one_way=True)
        await trio.sleep_forever()

    assert [cause(outcome, PeerLost).rank for outcome in fake.outcomes(2, body)] == [1, 0]


@pytest.mark.parametrize(("liveness", "outage"), [(30, 24), (math.inf, 300)])
@pytest.mark.parametrize("length", [None, 8, MiB], ids=["idle", "small call", "mid-send"])
def test_a_shorter_partition_is_harmless(liveness, outage, length):
    fake, payload = Fake(latency=0.001), pattern(length or 0)

    async def interrupt():
        fake.network.partition(0, 1)
        await trio.sleep(outage)
        fake.network.heal()

    async def body(mesh):
        await trio.sleep_until(CUT_AT)
        async with trio.open_nursery() as nursery:
            if mesh.rank == 0:
                nursery.start_soon(interrupt)
            await trio.sleep(0.5 if length else outage + 60)
            assert await mesh.world.all_gather(payload) == [payload] * 2
        return trio.current_time() >= CUT_AT + outage

    assert fake.run(2, body, Settings(liveness=liveness)) == [True, True]


def test_a_rank_that_idles_or_does_not_read_is_never_lost():
    async def body(mesh):
        await trio.sleep(200 * mesh.rank)
        for _ in range(4):
            await mesh.world.broadcast(bytes(300 * KiB))
        return await mesh.world.all_reduce(1, Reduce.SUM)

    assert Fake().run(2, body, Settings(liveness=2, window=KiB)) == [2, 2]


def test_a_peer_whose_event_loop_stops_is_lost_if_unresponsive_is_set(valved):
    async def main(rank, opening):
        try:
            async with opening:
                await trio.sleep(10)
                for stream in valved.ends[2].values():
                    stream.hold_after(0)
                await trio.sleep_forever()
        except CollectiveErrorGroup as error:
            return cause(error, PeerLost).rank, trio.current_time()

    for rank, at in valved.launch(3, main, Settings(unresponsive=4))[:2]:
        assert rank == 2
        assert 14 <= at <= 15


def test_a_peer_that_only_idles_is_not_unresponsive(virtual):
    async def body(mesh):
        await trio.sleep(20 * mesh.rank)
        await mesh.world.barrier()
        await trio.sleep(20 * mesh.rank)
        return mesh.rank

    assert virtual.run(2, body, [Settings(unresponsive=2), Settings()]) == [0, 1]


def test_the_rust_wire_cannot_tell_that_a_peer_is_unresponsive():
    with pytest.raises(ValueError, match="unresponsive"):
        Settings(wire=Wire.TS_COLLECTIVE, unresponsive=1)
