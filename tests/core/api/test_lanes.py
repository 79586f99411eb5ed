"""A lane carries one call at a time, and lanes are independent."""

import pytest
import trio
import trio.testing

from trio_collective import Desync, Reduce, TransportError, causes

from ..transports import cause, messages_sent

LIMIT = 1024


@pytest.mark.parametrize("lane", ["", "named"])
def test_a_second_call_on_a_busy_lane_is_refused_and_harms_nothing(transport, lane):
    async def body(mesh):
        world, go = mesh.world.on_lane(lane), mesh.mailbox("go")
        async with trio.open_nursery() as nursery:
            if mesh.rank == 1:
                await go.receive()
            nursery.start_soon(world.barrier)
            if mesh.rank == 0:
                await trio.testing.wait_all_tasks_blocked()
                for group in (world, mesh.group("alone", [0]).on_lane(lane)):
                    with pytest.raises(trio.BusyResourceError, match=r"barrier.*on_lane"):
                        await group.all_gather(b"")
                assert messages_sent(mesh) == 1
                await go.send(None, to=1)
        return await world.all_reduce(1, Reduce.SUM)

    assert transport.run(2, body) == [2, 2]


@pytest.mark.front_ends
def test_groups_on_one_lane_must_be_called_in_one_order(transport):
    async def body(mesh):
        for id in "ab" if mesh.rank else "ba":
            await mesh.group(id, [0, 1]).barrier()

    assert [cause(outcome, Desync).rank for outcome in transport.outcomes(2, body)] == [1, 0]


@pytest.mark.front_ends
def test_lanes_may_be_called_in_any_order(transport):
    async def body(mesh):
        got = {}
        for lane in ["a", "b", ""] if mesh.rank else ["", "b", "a"]:
            got[lane] = await mesh.world.on_lane(lane).broadcast(lane.encode())
        return got

    assert transport.run(2, body) == [{"": b"", "a": b"a", "b": b"b"}] * 2


def test_concurrent_tasks_each_take_a_lane(transport):
    async def count(group, step):
        for n in range(10):
            assert await group.all_reduce(n * step, Reduce.SUM) == 3 * n * step

    async def body(mesh):
        async with trio.open_nursery() as nursery:
            for step in range(4):
                nursery.start_soon(count, mesh.world.on_lane(f"lane {step}"), step)

    transport.run(3, body)


@pytest.mark.front_ends
def test_each_lane_has_its_own_sequence_numbers(memory):
    async def body(mesh):
        for lane in ["", "a", "a", "", "b"]:
            await mesh.world.on_lane("passed through").on_lane(lane).barrier()
        return [(call.lane, call.sequence) for call in mesh.statistics().recent_calls]

    assert memory.run(2, body) == [[("", 1), ("a", 1), ("a", 2), ("", 2), ("b", 1)]] * 2


@pytest.mark.front_ends
def test_a_lane_and_a_mailbox_of_one_name_are_apart(memory):
    async def body(mesh):
        await mesh.mailbox("same").send("mail", to=1 - mesh.rank)
        payload = await mesh.world.on_lane("same").broadcast(b"frame")
        return payload, (await mesh.mailbox("same").receive()).value

    assert memory.run(2, body) == [(b"frame", "mail")] * 2


@pytest.mark.front_ends
def test_a_lane_over_the_limit_is_refused_and_the_others_go_on(memory):
    async def body(mesh):
        lanes = [mesh.world.on_lane(str(n)) for n in range(LIMIT - 1)]
        with pytest.raises(ValueError, match=str(LIMIT)):
            mesh.world.on_lane("one more")
        with pytest.raises(ValueError, match=str(LIMIT)):
            mesh.mailbox("one more")
        await mesh.world.on_lane("0").barrier()
        return await lanes[-1].all_reduce(1, Reduce.SUM)

    assert memory.run(2, body) == [2, 2]


def test_a_peer_that_brings_the_lanes_over_the_limit_is_a_transport_error(memory):
    async def body(mesh):
        for n in range(LIMIT - 1):
            lane = mesh.world.on_lane(f"{mesh.rank}'s {n}")
        await trio.sleep(1)
        if mesh.rank == 1:
            await lane.broadcast(b"", root=1)
        await trio.sleep_forever()

    own, other = memory.outcomes(2, body)
    assert cause(own, TransportError).rank == 1
    assert str(LIMIT) in str(causes(own)[0])
    assert str(LIMIT) in str(causes(other)[0])
