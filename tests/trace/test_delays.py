"""Who is named for keeping the others waiting."""

import itertools

import pytest
import trio

from trio_collective import Reduce
from trio_collective._core.recording import Recorder
from trio_collective._core.tag import Tag
from trio_collective.testing import FakeNetwork, run_ranks

from .support import change_header, delays_by_rank, file_of, merged


def only_large(delays):
    return {rank: seconds for rank, seconds in delays.items() if seconds}


async def run(size, main):
    await run_ranks(size, main, network=FakeNetwork(latency=(0.00005, 0.0001)))


@pytest.mark.parametrize("size", [3, 20], ids=["directly", "through a tree"])
async def test_the_late_rank_is_named_and_not_those_that_pass_its_data_on(
    traces, autojump_clock, size
):
    async def main(mesh):
        await trio.sleep(mesh.rank == size - 1)
        await mesh.world.all_reduce(1, Reduce.SUM)

    await run(size, main)
    assert only_large(delays_by_rank(merged(traces)[0])) == {size - 1: size - 1}


async def test_a_rank_that_was_held_up_is_not_blamed_for_being_late(traces, autojump_clock):
    async def main(mesh):
        pair = mesh.group("pair", [0, 1] if mesh.rank < 2 else [2, 3])
        await trio.sleep(mesh.rank == 3)
        await pair.barrier()
        await mesh.world.barrier()

    await run(4, main)
    assert only_large(delays_by_rank(merged(traces)[0])) == {3: 3.0}


@pytest.mark.parametrize("ranks", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("meshes", [1, 2])
@pytest.mark.parametrize("ends_at", [1, 1.5], ids=["all in one instant", "the late rank last"])
async def test_blame_does_not_depend_on_who_ends_first(
    tmp_path, mock_clock, ranks, meshes, ends_at
):
    late, held_up, waiting = ranks
    places = [("host", 100 + rank) for rank in range(3)]
    files = [[Recorder(str(tmp_path), rank, places) for rank in range(3)] for _ in range(meshes)]
    first, second = (Tag("barrier", n, 0, tuple(sorted(ranks[n : n + 2]))) for n in (0, 1))
    files[-1][late].note_call(first, 1, 1, ends_at, None)
    files[-1][held_up].note_call(first, 1, 0, 1, late)
    files[0][held_up].note_call(second, 1, 1, 1, None)
    files[0][waiting].note_call(second, 1, 0, 1, held_up)
    for recorder in itertools.chain(*files):
        recorder.finish(None)
    assert delays_by_rank(merged(tmp_path)[0]) == {late: 2.0}


@pytest.mark.parametrize("later_has_a_file", [True, False])
async def test_a_broadcast_waits_for_its_root_and_not_for_a_later_member(
    traces, autojump_clock, later_has_a_file
):
    async def main(mesh):
        await trio.sleep([1, 0, 5][mesh.rank])
        await mesh.world.broadcast(bytes(300_000))  # The root too must wait, for the network.
        await trio.sleep_until(6)

    await run(3, main)
    if not later_has_a_file:
        file_of(traces, 2).unlink()
    assert only_large(delays_by_rank(merged(traces)[0])) == {0: 1.0}


async def test_a_slow_network_is_nobodys_fault(traces, autojump_clock):
    async def main(mesh):
        await trio.sleep_until(100)
        for _ in range(10):
            await mesh.world.barrier()
        await trio.sleep_until(200)

    await run_ranks(2, main, network=FakeNetwork(latency=0.5))
    assert only_large(delays_by_rank(merged(traces)[0])) == {}


async def test_a_rank_that_is_late_to_end_its_block_is_named(traces, autojump_clock):
    async def main(mesh):
        await trio.sleep(4 * (mesh.rank == 1))

    await run(3, main)
    assert only_large(delays_by_rank(merged(traces)[0])) == {1: 8.0}


async def test_a_call_that_was_cancelled_and_made_again_counts_each_wait(traces, autojump_clock):
    async def main(mesh):
        if mesh.rank == 0:
            await trio.sleep(3)
        else:
            with trio.move_on_after(1):
                await mesh.world.broadcast(None)
            await trio.sleep(1)
        await mesh.world.broadcast(b"")

    await run(2, main)
    assert only_large(delays_by_rank(merged(traces)[0])) == {0: 2.0}


async def test_clocks_that_disagree_are_lined_up(traces, autojump_clock):
    async def main(mesh):
        for _ in range(5):
            await trio.sleep(mesh.rank == 1)
            await mesh.world.barrier()

    await run(3, main)
    report, truth = merged(traces)
    for rank, error in (1, -3600), (2, 7):
        change_header(
            file_of(traces, rank),
            lambda old, error=error: {"clock": str(error), "epoch": old["epoch"] + error * 10**6},
        )
    skewed_report, skewed = merged(traces)
    assert (
        only_large(delays_by_rank(skewed_report)) == only_large(delays_by_rank(report)) == {1: 10}
    )

    def starts(slices):
        return [start for _, start in sorted((s.rank, s.start) for s in slices)]

    assert starts(skewed) == pytest.approx(starts(truth), abs=300)
