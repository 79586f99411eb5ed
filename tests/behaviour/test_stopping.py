"""`request_stop`, `wait_stop_requested` and `ticks`."""

import pytest
import trio
import trio.testing

from trio_collective import Reduce

from .transports import Fake


@pytest.mark.parametrize("asker", range(3))
def test_any_rank_asks_and_every_rank_hears_and_nothing_is_cancelled(transport, asker):
    async def body(mesh):
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(mesh.wait_stop_requested)
            if mesh.rank == asker:
                mesh.request_stop()
                mesh.request_stop()
        with trio.testing.assert_checkpoints():
            await mesh.wait_stop_requested()
        return await mesh.world.all_reduce(1, Reduce.SUM)

    assert transport.run(3, body) == [3] * 3


def test_waiting_for_a_stop_lasts_until_one_and_may_be_cancelled(virtual):
    async def body(mesh):
        with trio.move_on_at(10):
            await mesh.wait_stop_requested()
        if mesh.rank == 1:
            await trio.sleep_until(20)
            mesh.request_stop()
        await mesh.wait_stop_requested()
        return trio.current_time()

    assert virtual.run(2, body) == [20, 20]


def test_a_request_from_a_rank_that_then_finishes_is_heard(virtual):
    async def body(mesh):
        if mesh.rank == 0:
            return mesh.request_stop()
        await trio.sleep(5)
        return [tick async for tick in mesh.group("rest", [1, 2]).ticks()]

    assert virtual.run(3, body) == [None, [], []]


def test_ticks_count_up_and_end_on_the_round_after_a_request(transport):
    async def body(mesh):
        seen, ticks = [], mesh.world.ticks()
        async for tick in ticks:
            seen.append(await mesh.world.all_reduce(tick, Reduce.MAX))
            if (mesh.rank, tick) == (1, 4):
                mesh.request_stop()
        assert await anext(ticks, "still ended") == "still ended"
        return seen

    assert transport.run(3, body) == [[0, 1, 2, 3, 4]] * 3


@pytest.mark.parametrize("seed", range(8))
def test_ticks_end_on_the_same_round_however_late_each_member_hears(seed):
    async def body(mesh):
        await trio.sleep_until(5)
        if mesh.rank == 3:
            await trio.sleep(1 + seed / 13)
            return mesh.request_stop()
        return [tick async for tick in mesh.group("loop", [0, 1, 2]).ticks(0.05 * (seed % 2))]

    first, second, third, _ = Fake(seed=seed, latency=(0.001, 0.2)).run(4, body)
    assert first == second == third == list(range(len(first)))
    assert len(first) > 2


def test_ticks_keep_their_interval_and_a_stop_does_not_wait_it_out(virtual):
    async def stop_at(mesh, moment):
        await trio.sleep_until(moment)
        mesh.request_stop()

    async def body(mesh):
        moments = []
        async with trio.open_nursery() as nursery:
            if mesh.rank == 1:
                nursery.start_soon(stop_at, mesh, 55)
            async for tick in mesh.world.ticks(10):
                moments.append(trio.current_time())
                await trio.sleep(22 if tick == 1 else 3)
        return moments, trio.current_time()

    assert virtual.run(2, body) == [([0, 10, 32, 42, 52], 55)] * 2


def test_a_loop_in_the_background_stops_cleanly(transport):
    async def report(group, rounds):
        async for tick in group.ticks():
            rounds.append(await group.all_gather_object(tick))

    async def body(mesh):
        rounds = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(report, mesh.world.on_lane("metrics"), rounds)
            for _ in range(10):
                await mesh.world.barrier()
            mesh.request_stop()
        return rounds

    first, second, third = transport.run(3, body)
    assert first == second == third != []


def test_leaving_ticks_by_break_leaves_the_lane_free(memory):
    async def body(mesh):
        async for tick in mesh.world.ticks():
            if tick == 2:
                break
        return await anext(mesh.world.ticks())

    assert memory.run(2, body) == [0, 0]


def test_a_rank_that_waits_at_the_end_of_its_block_can_still_ask(virtual):
    async def ask_later(mesh):
        await trio.sleep(5)
        mesh.request_stop()

    async def main(rank, opening):
        async with trio.open_nursery() as outside, opening as mesh:
            if rank == 0:
                outside.start_soon(ask_later, mesh)
            else:
                await mesh.wait_stop_requested()
        return trio.current_time() >= 5

    assert virtual.launch(2, main) == [True, True]
