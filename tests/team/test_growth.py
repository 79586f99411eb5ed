"""The work of a recovery, counted in function calls, grows no faster than the number of pairs."""

import cProfile
import pstats

import pytest
import trio

from .support import idle, open_crew


async def calls_to_recover(size):
    async with open_crew(size, latency=0) as crew:
        crew.start(*range(size), body=idle)
        await crew.together(*range(size))
        await trio.sleep(1)
        with cProfile.Profile() as profile:
            crew.cluster.crash(0)
            await crew.together(*range(1, size))
            await trio.sleep(0.6)
        for host in range(1, size):
            crew.cluster.crash(host)
    return pstats.Stats(profile).total_calls


@pytest.mark.long
async def test_a_recovery_costs_the_same_for_each_pair_in_a_larger_team(autojump_clock):
    small, large = [await calls_to_recover(size) / (size - 1) ** 2 for size in (8, 24)]
    assert large < 1.05 * small
