"""A cycle of waits within a lane is a `Deadlock`; a wait that can still end never is."""

import pytest
import trio

from trio_collective import Deadlock, Reduce, Settings

from ..transports import Fake, KiB, MiB, cause, pattern


def find_deadlock(transport, size, body, settings=None, *, formed_at=0):
    """Return each rank's error, having checked that all were out within 3 s."""
    left_at = []

    async def main(rank, opening):
        try:
            async with opening as mesh:
                await body(mesh)
        finally:
            left_at.append(trio.current_time())

    errors = [cause(outcome, Deadlock) for outcome in transport.launch(size, main, settings)]
    assert formed_at <= min(left_at) <= max(left_at) <= formed_at + 3
    return errors


def test_each_of_two_ranks_names_the_other_as_root(virtual):
    errors = find_deadlock(virtual, 2, lambda mesh: mesh.world.broadcast(root=1 - mesh.rank))
    for error in errors:
        assert sorted(error.cycle) == [0, 1]
        assert "broadcast(root=0)" in str(error)
        assert "broadcast(root=1)" in str(error)


@pytest.mark.parametrize("size", [3, 4, 9])
def test_a_cycle_of_any_length_across_groups(virtual, size):
    async def body(mesh):
        pair = mesh.group(f"pair {mesh.rank}", [mesh.rank, (mesh.rank + 1) % size])
        await pair.on_lane("ring").broadcast(root=1)

    for error in find_deadlock(virtual, size, body):
        assert error.cycle == tuple((error.cycle[0] + n) % size for n in range(size))
        assert all(f"in group 'pair {rank}' on lane 'ring'" in str(error) for rank in range(size))


def test_a_cycle_of_calls_that_have_all_sent(virtual):
    async def body(mesh):
        ahead = (mesh.rank + 1) % 3
        await mesh.group(f"to {ahead}", [mesh.rank, ahead]).all_reduce(1, Reduce.SUM)

    assert [sorted(error.cycle) for error in find_deadlock(virtual, 3, body)] == [[0, 1, 2]] * 3


def test_ranks_outside_the_cycle_hear_of_it_and_are_not_in_it(virtual):
    async def body(mesh):
        if mesh.rank < 3:
            await mesh.world.broadcast(root=[1, 2, 1][mesh.rank])
        if mesh.rank == 3:
            await trio.sleep_forever()

    assert [sorted(error.cycle) for error in find_deadlock(virtual, 5, body)] == [[1, 2]] * 5


def test_a_cycle_that_closes_late_is_found_as_quickly(virtual):
    async def body(mesh):
        await trio.sleep_until([0, 17.3, 200][mesh.rank])
        await mesh.world.broadcast(root=(mesh.rank + 1) % 3)

    assert len(find_deadlock(virtual, 3, body, formed_at=200)[0].cycle) == 3


def test_a_cycle_of_waits_for_credit(virtual):
    async def body(mesh):
        while True:
            await mesh.world.broadcast(bytes(KiB), root=mesh.rank)

    assert sorted(find_deadlock(virtual, 2, body, Settings(window=4 * KiB))[0].cycle) == [0, 1]


def test_a_cycle_of_waits_for_credit_and_for_frames(virtual):
    async def body(mesh):
        while mesh.rank == 0:
            await mesh.group("flood", [0, 1]).broadcast(bytes(KiB))
        await mesh.group(mesh.rank, [mesh.rank, (mesh.rank + 1) % 3]).broadcast(root=1)

    assert sorted(find_deadlock(virtual, 3, body, Settings(window=4 * KiB))[0].cycle) == [0, 1, 2]


def test_a_cycle_is_found_while_other_lanes_are_busy(virtual):
    async def chatter(group):
        async for _ in group.ticks(0.1):
            pass

    async def body(mesh):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(chatter, mesh.world.on_lane("chatter"))
            await mesh.world.broadcast(root=1 - mesh.rank)

    assert [call.lane for call in find_deadlock(virtual, 2, body)[0].calls] == ["", ""]


def test_a_cycle_is_found_over_links_with_latency():
    async def body(mesh):
        await trio.sleep_until(10)
        await mesh.world.broadcast(root=(mesh.rank + 1) % 4)

    assert len(find_deadlock(Fake(latency=(0.01, 0.1)), 4, body, formed_at=10)[0].cycle) == 4


def test_a_deadline_around_the_whole_block_hides_no_deadlock(virtual):
    async def main(rank, opening):
        with trio.fail_after(600):
            async with opening as mesh:
                await mesh.world.broadcast(root=1 - rank)

    assert [len(cause(outcome, Deadlock).cycle) for outcome in virtual.launch(2, main)] == [2, 2]


def test_a_chain_of_waits_on_a_slow_rank_is_none(virtual):
    async def body(mesh):
        rank, token = mesh.rank, b"token"
        if rank == 0:
            await trio.sleep(100)
        else:
            token = await mesh.group(rank, [rank - 1, rank]).broadcast()
        if rank < 3:
            await mesh.group(rank + 1, [rank, rank + 1]).broadcast(token)
        return await mesh.world.all_gather(token)

    assert virtual.run(4, body) == [[b"token"] * 4] * 4


@pytest.mark.parametrize("latency", [0.5, 1.0, (0, 3), 2], ids=str)
@pytest.mark.parametrize("window", [1, MiB])
def test_frames_and_credit_on_slow_links_are_none(latency, window):
    async def body(mesh):
        for n in range(9):
            assert await mesh.world.broadcast(b"%d" % n, root=n // 3) == b"%d" % n
        for _ in range(3):
            assert await mesh.world.all_reduce(1, Reduce.SUM) == 3

    Fake(latency=latency).run(3, body, Settings(window=window))


def test_large_payloads_that_cross_slowly_are_none():
    payload = pattern(2 * MiB)

    async def body(mesh):
        assert await mesh.world.all_gather(payload) == [payload] * 2
        assert await mesh.world.broadcast(payload) == payload
        assert await mesh.world.broadcast(payload, root=1) == payload
        return trio.current_time() > 30

    assert Fake(latency=1).run(2, body) == [True, True]


def test_waits_on_different_lanes_are_none(virtual):
    async def answer_later(mesh):
        await trio.sleep(30)
        await mesh.world.on_lane(f"from {mesh.rank}").broadcast(b"late", root=mesh.rank)

    async def body(mesh):
        other = 1 - mesh.rank
        async with trio.open_nursery() as nursery:
            nursery.start_soon(answer_later, mesh)
            return await mesh.world.on_lane(f"from {other}").broadcast(root=other)

    assert virtual.run(2, body) == [b"late"] * 2


def test_a_slow_consumer_of_a_full_window_is_none(virtual):
    async def body(mesh):
        for _ in range(8):
            await trio.sleep(5 * mesh.rank)
            await mesh.world.broadcast(bytes(KiB))
        return await mesh.world.broadcast(b"done", root=1)

    assert virtual.run(2, body, Settings(window=2 * KiB)) == [b"done"] * 2


def test_a_wait_that_its_deadline_will_withdraw_is_none(virtual):
    async def body(mesh):
        if mesh.rank == 0:
            with trio.move_on_after(20):
                await mesh.world.broadcast(root=1)
        return await mesh.world.broadcast(b"my turn, then")

    assert virtual.run(2, body) == [b"my turn, then"] * 2


def test_a_ring_of_waits_with_credit_on_its_way_is_none(valved):
    async def delay_credit():
        valved.ends[1][0].hold_after(0)
        await trio.sleep(20)
        valved.ends[1][0].release()

    async def body(mesh):
        rank = mesh.rank
        await trio.sleep_until(2 if rank < 2 else 1)
        async with trio.open_nursery() as nursery:
            if rank == 2:
                nursery.start_soon(delay_credit)
            # Rank 1 takes the first, and waits for 2; 2 waits for 0; 0 for credit from 1.
            to_one, to_two, between = (1, [0, 1]), (2, [0, 2]), (3, [2, 1])
            turns = [[to_one, to_one, to_two], [to_one, between, to_one], [to_two, between]]
            for id, ranks in turns[rank]:
                await mesh.group(id, ranks).broadcast(b"")
            return trio.current_time()

    assert valved.run(3, body, Settings(window=1)) == [21] * 3


def test_a_deadline_that_is_set_during_a_wait_keeps_it_out_of_a_deadlock(virtual):
    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(10)
            return await mesh.world.broadcast(root=0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: mesh.world.broadcast(root=1))
            await trio.sleep(5)
            nursery.cancel_scope.deadline = 20
        return await mesh.world.broadcast(b"after all", root=0)

    assert virtual.run(2, body) == [b"after all"] * 2


def test_a_deadline_that_is_lifted_during_a_wait_lets_the_deadlock_be_found(virtual):
    async def body(mesh):
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.deadline = 20 if mesh.rank == 0 else float("inf")
            nursery.start_soon(lambda: mesh.world.broadcast(root=1 - mesh.rank))
            await trio.sleep(5)
            nursery.cancel_scope.deadline = float("inf")
            await trio.sleep(3)
            pytest.fail("it was not found in time")

    for outcome in virtual.outcomes(2, body):
        assert cause(outcome, Deadlock).culprits == (0, 1)
