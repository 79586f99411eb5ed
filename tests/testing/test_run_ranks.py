import dataclasses
import signal
import socket
import traceback

import pytest
import trio

from trio_collective import (
    CollectiveErrorGroup,
    Desync,
    PeerFailed,
    PeerLost,
    Reduce,
    Settings,
    Wire,
    causes,
)
from trio_collective.testing import FakeNetwork, run_ranks, simulated


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("wire", Wire)
async def test_results_come_in_rank_order(size, wire, monkeypatch):
    async def main(mesh, offset):
        return mesh.rank + offset, await mesh.world.all_reduce(mesh.rank, Reduce.MAX)

    monkeypatch.setattr(socket, "socket", None)
    results = await run_ranks(size, main, 10, settings=Settings(wire=wire))
    assert results == [(rank + 10, size - 1) for rank in range(size)]


async def test_calls_may_overlap_on_one_network_or_two(autojump_clock):
    async def main(mesh, word):
        assert await mesh.world.all_gather(word) == [word] * 3

    shared = FakeNetwork(latency=(0, 1))
    async with trio.open_nursery() as nursery:
        for word, network in (b"a", shared), (b"b", shared), (b"c", None):
            nursery.start_soon(lambda w=word, n=network: run_ranks(3, main, w, network=n))


@pytest.mark.trio(run=simulated(range(10)))
async def test_a_ranks_own_exception_is_raised_as_itself():
    mine = KeyError("mine")

    async def faulty(mesh):
        if mesh.rank == 2:
            raise mine
        await mesh.world.barrier()

    with pytest.raises(KeyError) as caught:
        await run_ranks(4, faulty, network=FakeNetwork(latency=(0, 0.1)))
    assert caught.value is mine
    assert mine.__notes__ == ["raised on rank 2"]
    assert mine.__context__ is None
    assert traceback.extract_tb(mine.__traceback__)[-1].name == "faulty"


async def test_pytests_own_failures_count_too():
    async def main(mesh):
        if mesh.rank == 1:
            pytest.fail("on purpose")

    with pytest.raises(pytest.fail.Exception, match="raised on rank 1"):
        await run_ranks(2, main)


@pytest.mark.trio(run=simulated(range(10)))
async def test_later_exceptions_are_notes_on_the_first():
    async def main(mesh):
        await mesh.world.barrier()
        if mesh.rank == 2:
            await trio.sleep(1)
            raise KeyError("first")
        try:
            await trio.sleep_forever()
        finally:
            if mesh.rank == 0:
                raise ValueError("second")

    with pytest.raises(KeyError) as caught:
        await run_ranks(3, main, network=FakeNetwork(latency=(0, 0.1)))
    assert caught.value.__notes__ == ["raised on rank 2", "rank 0 also raised ValueError: second"]


async def test_a_failure_of_the_mesh_is_raised_once():
    async def main(mesh):
        await mesh.world.barrier(label=f"rank {mesh.rank}'s idea")

    with pytest.raises(CollectiveErrorGroup, match=r"raised on rank \d") as caught:
        await run_ranks(3, main)
    assert {type(cause) for cause in causes(caught.value)} == {Desync}


async def test_the_others_get_to_see_a_failure(autojump_clock):
    seen = {}

    async def main(mesh):
        if mesh.rank == 0:
            await trio.sleep(10)
            raise KeyError
        with pytest.raises(CollectiveErrorGroup) as caught:
            await mesh.world.barrier()
        seen[mesh.rank] = [(type(cause), cause.rank) for cause in causes(caught.value)]

    with pytest.raises(KeyError):
        await run_ranks(3, main, network=FakeNetwork(latency=0.1))
    assert seen == {1: [(PeerFailed, 0)], 2: [(PeerFailed, 0)]}


@pytest.mark.parametrize(("seconds", "survives"), [(20, True), (40, False)])
async def test_a_partition_is_fatal_only_past_liveness(autojump_clock, seconds, survives):
    network = FakeNetwork()

    async def main(mesh):
        await mesh.world.barrier()
        await trio.sleep(1)
        if mesh.rank == 0:
            network.partition(0, 1)
            await trio.sleep(seconds)
            network.heal()
        await mesh.world.barrier()
        return trio.current_time()

    if survives:
        assert await run_ranks(2, main, network=network) == [21, 21]
    else:
        with pytest.raises(CollectiveErrorGroup) as caught:
            await run_ranks(2, main, network=network)
        assert [type(cause) for cause in causes(caught.value)] == [PeerLost]


async def one_never_comes(mesh):
    if mesh.rank == 1:
        await trio.Event().wait()
    await mesh.world.barrier()


async def test_a_stuck_run_says_what_each_rank_is_in(autojump_clock):
    with pytest.raises(RuntimeError, match="can never finish") as caught:
        await run_ranks(2, one_never_comes)
    _, rank0, line0, rank1, line1, *_ = str(caught.value).splitlines()
    assert rank0.startswith("  rank 0: ") and "barrier" in rank0
    assert line0.endswith("await mesh.world.barrier()")
    assert rank1.startswith("  rank 1: ")
    assert line1.endswith("await trio.Event().wait()")
    assert trio.current_time() < Settings().stall_warning


async def test_a_stuck_run_is_found_on_the_real_clock():
    with pytest.raises(RuntimeError, match="can never finish"):
        await run_ranks(2, one_never_comes, settings=Settings(stall_warning=3600))


async def test_a_ranks_exception_wins_over_the_hang_that_it_causes(autojump_clock):
    async def main(mesh):
        try:
            await one_never_comes(mesh)
        finally:
            if mesh.rank == 1:
                raise KeyError("mine")

    with pytest.raises(KeyError, match=r"(?s)raised on rank 1.*can never finish"):
        await run_ranks(2, main)


async def test_a_deadline_logs_the_report_and_leaves_nothing(autojump_clock, caplog):
    before = trio.lowlevel.current_statistics().tasks_living
    with trio.move_on_after(10) as scope:
        await run_ranks(2, one_never_comes, network=FakeNetwork(latency=0.1))
    assert scope.cancelled_caught
    [report] = [r.getMessage() for r in caplog.records if r.name == "trio_collective.testing"]
    assert "await mesh.world.barrier()" in report
    assert trio.lowlevel.current_statistics().tasks_living == before


async def test_a_socket_left_open_is_a_warning():
    async def main(mesh):
        if mesh.rank == 1:
            trio.socket.socket()

    with pytest.warns(ResourceWarning, match="rank 1 left <fake socket"):
        await run_ranks(2, main)


async def test_bad_arguments():
    with pytest.raises(ValueError, match="size"):
        await run_ranks(0, one_never_comes)
    with pytest.raises(TypeError, match="size"):
        await run_ranks("2", one_never_comes)
    with pytest.raises(TypeError, match="fn"):
        await run_ranks(2, None)
    with pytest.raises(TypeError, match="network"):
        await run_ranks(2, one_never_comes, network=FakeNetwork)


async def test_signal_handlers_are_restored_in_whatever_order_ranks_end(autojump_clock):
    async def main(mesh):
        await trio.sleep(mesh.rank)
        with trio.open_signal_receiver(signal.SIGTERM):
            await trio.sleep(10)

    before = signal.getsignal(signal.SIGTERM)
    await run_ranks(2, main)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_ranks_exception_stays_itself_even_if_frozen_and_unprintable():
    @dataclasses.dataclass(frozen=True)
    class Awkward(Exception):
        def __str__(self):
            raise KeyError

    async def main(mesh):
        raise Awkward

    with pytest.raises(Awkward) as caught:
        trio.run(run_ranks, 2, main)
    assert caught.value.__notes__[-1].endswith("also raised Awkward")
