"""One address, used many times: by restarted ranks, later attempts, other jobs and named meshes."""

import itertools
import random

import pytest
import trio

from trio_collective import (
    CollectiveErrorGroup,
    ConnectTimeout,
    HandshakeError,
    PeerClosed,
    Settings,
    TransportError,
    join_mesh,
)
from trio_collective.testing import open_cluster

from .support import (
    RENDEZVOUS,
    assert_formed,
    both_openers,
    by_rendezvous,
    ip,
    jittery,
    member,
    members,
    run_hosts,
    seeds,
    take_part,
    values_of,
)


def on_each(size, main):
    return [lambda rank=rank: main(rank) for rank in range(size)]


@both_openers
@seeds(2)
async def test_a_killed_mesh_forms_again_20_times(opener):
    formed = []

    async def main(rank, generation):
        async with opener(rank, 3) as mesh:
            formed.append(await mesh.world.all_gather_object(generation))
            await trio.sleep_forever()

    async with open_cluster(3, network=jittery()) as cluster:
        for generation in range(20):
            for rank in range(3):
                cluster.start(main, rank, generation, ranks=[rank])
            await cluster.wait_connected()
            await trio.sleep(1)
            for rank in range(3):
                cluster.crash(rank)
    assert formed == [[generation] * 3 for generation in range(20) for _ in range(3)]


@seeds(2)
async def test_survivors_join_again_whenever_a_rank_is_restarted():
    done = trio.Event()
    luck = random.Random(0)

    async def main():
        while True:
            try:
                async with join_mesh(bind="0.0.0.0:5000") as mesh:
                    await done.wait()
                    return await mesh.world.all_gather_object(mesh.rank)
            except* PeerClosed:
                pass

    async with open_cluster(4, network=jittery()) as cluster:
        cluster.start(main)
        for _ in range(20):
            # Forming takes about as long, so ranks die in every stage of it.
            await trio.sleep(luck.uniform(0, 0.8))
            cluster.restart(luck.randrange(4))
        await trio.sleep(30)
        done.set()
        assert await values_of(cluster) == [[0, 1, 2, 3]] * 4


@seeds(5)
async def test_a_rank_that_still_dials_for_an_old_attempt_does_not_get_in():
    network = jittery()
    fixed = {"bind": "0.0.0.0:5000", "settings": Settings(liveness=1000)}
    async with open_cluster(4, network=network) as cluster:
        # Host 3 gets a table, but cannot reach rank 1; and then never hears that rank 0 died.
        network.partition(3, 1)
        for host, rank in [(0, 0), (1, 1), (3, 2)]:
            cluster.start(member(by_rendezvous, rank, 3, timeout=40, **fixed), ranks=[host])
        await trio.sleep(2)
        network.partition(3, 0)
        cluster.restart(0)
        cluster.restart(1)
        await trio.sleep(1)
        # The new attempt gets its table, and rank 1 waits for rank 2 with only host 3 in reach.
        network.partition(2, 1)
        cluster.start(member(by_rendezvous, 2, 3, **fixed), ranks=[2])
        await trio.sleep(1)
        network.heal()
        network.partition(3, 0)
        network.partition(2, 1)
        await trio.sleep(15)
        network.heal()
        old, *new = await values_of(cluster)
    assert_formed(new)
    assert old.cause(PeerClosed).rank == 0


@pytest.mark.parametrize("silent", [False, True], ids=["closed", "silent"])
@pytest.mark.parametrize("last", [2, 6], ids=["others first", "replacement first"])
@seeds(5)
async def test_a_restarted_rank_replaces_its_stale_registration(silent, last):
    network = jittery()
    async with open_cluster(4, network=network) as cluster:
        cluster.start(member(by_rendezvous, 0, 3), ranks=[0])
        cluster.start(member(by_rendezvous, 1, 3), ranks=[3])
        cluster.start(member(by_rendezvous, 1, 3, after=3), ranks=[1])
        cluster.start(member(by_rendezvous, 2, 3, after=last), ranks=[2])
        await trio.sleep(1)
        if silent:
            network.partition(3, range(3))
        cluster.crash(3)
        results = await values_of(cluster)
    assert_formed(results)
    assert results[0].at < 7


@seeds(3)
async def test_a_registered_rank_that_vanished_is_named_in_the_timeout():
    network = jittery()

    async def cut():
        await trio.sleep(1)
        network.partition(1, 0)

    *results, _ = await run_hosts(
        *members(by_rendezvous, 3, timeout=9)[:2],
        member(by_rendezvous, 2, 3, after=2),
        cut,
        network=network,
    )
    assert [result.cause(ConnectTimeout).missing for result in results] == [(1,), (0,), (1,)]


@seeds(3)
async def test_waiting_ranks_outlast_a_restart_of_rank_0():
    async with open_cluster(3, network=jittery()) as cluster:
        for rank in range(3):
            cluster.start(member(by_rendezvous, rank, 3, after=2 * (rank == 2)), ranks=[rank])
        await trio.sleep(1)
        cluster.restart(0)
        assert_formed(await values_of(cluster))


@seeds(3)
async def test_a_second_rank_0_cannot_serve_the_address_and_disturbs_nobody():
    *results, second = await run_hosts(*members(by_rendezvous, 2), member(by_rendezvous, 0, 2))
    assert_formed(results)
    assert RENDEZVOUS in str(second.cause(TransportError))


@seeds(3)
async def test_a_rank_of_another_job_is_turned_away_and_the_mesh_forms():
    def in_job(job, rank, after):
        variables = {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": job}
        return member(by_rendezvous, None, None, after=after, variables=variables)

    *results, other = await run_hosts(in_job("7", 0, 0), in_job("7", 1, 2), in_job("8", 1, 0))
    assert_formed(results)
    assert "serves job '7.0', and this is job '8.0'" in str(other.cause(HandshakeError))


@seeds(3)
async def test_ranks_join_again_after_a_failure():
    async def main(rank):
        with pytest.raises(ValueError if rank == 1 else CollectiveErrorGroup):
            async with by_rendezvous(rank, 3) as mesh:
                if rank == 1:
                    raise ValueError
                await mesh.world.barrier()
        return await take_part(by_rendezvous(rank, 3))

    assert_formed(await run_hosts(*on_each(3, main)))


@pytest.mark.parametrize("names", ["ab", ["", ""]], ids=["named", "unnamed"])
@pytest.mark.parametrize("nested", [False, True], ids=["in turn", "nested"])
@seeds(5)
async def test_two_meshes_share_an_address(names, nested):
    async def main(rank):
        async with by_rendezvous(rank, 3, name=names[0]) as first:
            if nested:
                second = await take_part(by_rendezvous(rank, 3, name=names[1]))
            assert await first.world.all_gather_object(rank) == [0, 1, 2]
        return second if nested else await take_part(by_rendezvous(rank, 3, name=names[1]))

    assert_formed(await run_hosts(*on_each(3, main)))


@seeds(10)
async def test_meshes_of_different_names_are_joined_at_once():
    async def main(rank):
        found = {}

        async def join(name):
            async with by_rendezvous(rank, 3, name=name) as mesh:
                found[name] = await mesh.world.all_gather_object(name)

        async with trio.open_nursery() as nursery:
            for name in list(itertools.permutations("abc"))[2 * rank]:
                nursery.start_soon(join, name)
        return found

    assert await run_hosts(*on_each(3, main)) == [{name: [name] * 3 for name in "abc"}] * 3


@seeds(2)
async def test_different_names_never_meet_and_both_timeouts_say_why():
    leader, follower = await run_hosts(
        member(by_rendezvous, 0, 2, name="train", timeout=9),
        member(by_rendezvous, 1, 2, name="eval", timeout=5),
    )
    assert f"{ip(1)} was turned away: it looks for the mesh named 'eval'" in str(
        leader.cause(ConnectTimeout)
    )
    assert "serves the mesh named 'train'" in str(follower.cause(ConnectTimeout))


@seeds(1)
async def test_a_mesh_that_never_got_its_turn_at_the_address_says_so():
    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(member(by_rendezvous, 0, 2, name="first", timeout=9))
            return await member(by_rendezvous, 0, 2, name="second", after=1, timeout=2)()

    [result] = await run_hosts(main)
    assert "the mesh named 'first'" in str(result.cause(ConnectTimeout))
