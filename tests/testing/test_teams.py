import threading

import pytest
import trio

from trio_collective import join_team
from trio_collective.testing import FakeNetwork, open_cluster, simulated


def start_team(cluster, **options):
    """Start three voters. Returns the members of the generation that each is in."""
    voters, inside = [cluster.address(rank) for rank in range(3)], {}

    async def member(rank):
        async with join_team(voters[rank], voters, **options) as team:
            async for generation in team:
                async with generation as mesh:
                    inside[rank] = len(generation.members)
                    await mesh.wait_stop_requested()

    for rank in range(3):
        cluster.start(member, rank, ranks=[rank])
    return inside


def crash(cluster, *ranks):
    for rank in ranks:
        cluster.crash(rank)


@pytest.mark.trio(run=simulated(range(10)))
async def test_wait_connected_returns_once_every_member_is_in_the_new_generation():
    async with open_cluster(3, network=FakeNetwork(latency=(0.001, 0.05))) as cluster:
        inside = start_team(cluster)
        await cluster.wait_connected()
        assert inside == {0: 3, 1: 3, 2: 3}
        cluster.crash(0)
        await cluster.wait_connected()
        assert inside[1] == inside[2] == 2
        cluster.restart(0)
        await cluster.wait_connected()
        assert inside == {0: 3, 1: 3, 2: 3}
        crash(cluster, 0, 1, 2)


@pytest.mark.parametrize("fault", ["crashes", "cuts", "none"])
@pytest.mark.trio(run=simulated(range(2)))
async def test_a_test_whose_team_can_never_end_is_ended(fault):
    network = FakeNetwork(latency=(0.001, 0.05))
    with pytest.raises(RuntimeError, match="this test can never finish") as stuck:
        async with open_cluster(3, network=network) as cluster:
            start_team(cluster)
            await cluster.wait_connected()
            if fault == "crashes":
                crash(cluster, 0, 1)
            elif fault == "cuts":
                network.partition(0, [1, 2])
                network.partition(1, 2)
    assert ("waits for a generation" in str(stuck.value)) == (fault != "none")


async def sleep_in_a_task(seconds):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep, seconds)


@pytest.mark.parametrize("sleep", [trio.sleep, sleep_in_a_task])
@pytest.mark.trio(run=simulated([0]))
async def test_a_waiting_team_is_left_alone_while_the_test_sleeps(sleep):
    async with open_cluster(3) as cluster:
        inside = start_team(cluster)
        await cluster.wait_connected()
        crash(cluster, 0, 1)
        await sleep(500)
        cluster.restart(0)
        cluster.restart(1)
        await cluster.wait_connected()
        assert inside == {0: 3, 1: 3, 2: 3}
        crash(cluster, 0, 1, 2)


@pytest.mark.trio(run=simulated([0]))
async def test_a_member_that_will_give_up_is_waited_for():
    async with open_cluster(3) as cluster:
        start_team(cluster, give_up_after=500)
        await cluster.wait_connected()
        crash(cluster, 0, 1)
        assert (await cluster.outcomes())[2].error is not None
        assert trio.current_time() > 500


@pytest.mark.trio(run=simulated([0]))
async def test_a_team_is_left_alone_while_a_thread_may_wake_the_test():
    """The thread acts once the kit has had several chances to give up."""
    token, done, checked = trio.lowlevel.current_trio_token(), trio.Event(), threading.Event()

    class Watcher(trio.abc.Instrument):
        def before_io_wait(self, timeout):
            if trio.current_time() > 500:
                checked.set()

    def wake_the_test():
        checked.wait(60)
        token.run_sync_soon(done.set)

    trio.lowlevel.add_instrument(Watcher())
    async with open_cluster(3) as cluster:
        start_team(cluster)
        await cluster.wait_connected()
        (thread := threading.Thread(target=wake_the_test)).start()
        await done.wait()
        thread.join()
        crash(cluster, 0, 1, 2)
    assert trio.current_time() > 500
