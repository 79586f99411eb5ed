import pytest
import trio

from trio_collective.testing import open_cluster, simulated


async def hang_up(stream):
    await stream.aclose()


async def story_of(seconds):
    with pytest.raises(AssertionError) as failure:
        async with open_cluster(3) as cluster:
            cluster.start(trio.sleep_forever)
            await cluster.disturb(seconds)
            raise AssertionError
    [story] = [note for note in failure.value.__notes__ if note.startswith("disturb()")]
    return story


def test_a_failing_test_shows_the_steps_which_the_seed_decides():
    story = simulated([1])(story_of, 300)
    assert all(step in story for step in ("crash rank", "restart rank", "cut", "heal"))
    assert simulated([1])(story_of, 300) == story != simulated([2])(story_of, 300)


@pytest.mark.trio(run=simulated(range(20)))
async def test_even_a_short_disturbance_has_a_fault():
    story = await story_of(0.001)
    assert "crash" in story or "cut" in story


@pytest.mark.trio(run=simulated(range(20)))
async def test_in_the_end_every_rank_runs_and_reaches_every_other():
    calm, reached = trio.Event(), []

    async def main():
        async with trio.open_nursery() as nursery:
            await nursery.start(trio.serve_tcp, hang_up, 80)
            await calm.wait()
            for rank in range(3):
                await (await trio.open_tcp_stream(f"rank{rank}", 80)).aclose()
                reached.append(rank)
            await trio.sleep(1)
            nursery.cancel_scope.cancel()

    async with open_cluster(3) as cluster:
        cluster.start(main)
        await cluster.disturb(100)
        await trio.sleep(1)
        calm.set()
    assert sorted(reached) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.trio(run=simulated([0]))
async def test_a_rank_that_has_returned_stays_ended():
    async with open_cluster(2) as cluster:
        cluster.start(trio.lowlevel.checkpoint)
        await cluster.outcomes()
        await cluster.disturb(100)
        assert len(await cluster.outcomes()) == 2


async def test_there_must_be_something_to_disturb():
    async with open_cluster(2) as cluster:
        with pytest.raises(RuntimeError, match="no rank was started"):
            await cluster.disturb(1)
