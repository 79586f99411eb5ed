"""`request_stop`, `wait_stop_requested` and `ticks`."""

import threading

import pytest
import trio
import trio.testing

from trio_collective import PeerClosed, Reduce
from trio_collective._core.engine.writer import Writer

from ..transports import EVERY, Fake, cause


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


@pytest.mark.front_ends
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


@pytest.mark.front_ends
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


def test_stop_requested_tells_without_waiting(virtual):
    async def body(mesh):
        before = mesh.stop_requested
        await mesh.world.barrier()
        if mesh.rank == 0:
            mesh.request_stop()
        await mesh.world.barrier()
        return before, mesh.stop_requested

    assert virtual.run(2, body) == [(False, True)] * 2


@pytest.mark.parametrize("name", ["tcp", "rings"])
def test_another_thread_may_request_a_stop(name):
    async def body(mesh):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.wait_stop_requested)
            await mesh.world.barrier()
            if mesh.rank == 0:
                thread = threading.Thread(target=mesh.request_stop)
                thread.start()
                thread.join()
        return mesh

    for mesh in EVERY[name]().run(2, body):
        mesh.request_stop()  # also once the event loop has gone
        assert mesh.stop_requested


def test_a_signal_handler_may_request_a_stop_in_the_middle_of_a_send(monkeypatch):
    transport, meshes, send = EVERY["rings"](), [], Writer.send_inline

    def interrupted(writer, frame):
        sent = send(writer, frame[:5]) if meshes else 0
        if sent:
            # A handler runs on top of the frame that it interrupts, as this call does.
            meshes.pop().request_stop()
        return sent + send(writer, frame[sent:])

    async def body(mesh):
        await trio.sleep(mesh.rank)
        if mesh.rank == 0:
            meshes.append(mesh)
        received = await mesh.world.broadcast(b"whole")
        await mesh.wait_stop_requested()
        return received

    monkeypatch.setattr(Writer, "send_inline", interrupted)
    assert transport.run(2, body) == [b"whole"] * 2


def test_a_waiting_receiver_outlasts_its_source_until_the_stop_cancels_it(virtual):
    async def body(mesh):
        async with trio.open_nursery() as nursery:
            if mesh.rank == 1:
                nursery.start_soon(lambda: mesh.mailbox("box").receive(source=0))
            async for _ in mesh.world.ticks(0.1):
                mesh.request_stop()
            await trio.sleep(0.9 * mesh.rank)
            nursery.cancel_scope.cancel()
        return "ended"

    assert virtual.run(2, body) == ["ended"] * 2


@pytest.mark.parametrize(("begins", "fails"), [(0, 6), (7, 7)], ids=["waiting", "begun later"])
def test_a_receiver_whose_source_has_finished_fails(virtual, begins, fails):
    async def body(mesh):
        await trio.sleep(begins if mesh.rank else 5)
        try:
            if mesh.rank:
                await mesh.mailbox("box").receive(source=0)
        finally:
            assert trio.current_time() == (fails if mesh.rank else 5)

    assert [cause(outcome, PeerClosed).rank for outcome in virtual.outcomes(2, body)] == [0, 0]


@pytest.mark.parametrize("turns", range(6))
def test_the_grace_holds_whenever_after_a_receive_began_its_source_finishes(turns):
    async def body(mesh):
        await trio.sleep(1)
        for _ in range(turns if mesh.rank else 0):
            await trio.lowlevel.checkpoint()
        if mesh.rank and not mesh._engine.peers[0].finished:
            with trio.move_on_after(0.9):
                await mesh.mailbox("box").receive(source=0)
        return "ended"

    assert EVERY["rings"]().run(2, body) == ["ended"] * 2
