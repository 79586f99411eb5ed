"""Letting Hypothesis draw and shrink the seed with the other arguments.

Under `@given`, pytest-trio ignores the mark's `run`. So the test is a plain function, and calls
`simulated` itself.
"""

from hypothesis import given, settings
from hypothesis import strategies as st

from trio_collective import Reduce
from trio_collective.testing import FakeNetwork, run_ranks, simulated


async def busiest(mesh, loads):
    return await mesh.world.all_reduce(loads[mesh.rank], Reduce.MAX)


@settings(deadline=None, max_examples=20)
@given(loads=st.lists(st.integers(0, 100), min_size=1, max_size=4), seed=st.integers(0, 2**32))
def test_every_rank_learns_the_highest_load(loads, seed):
    async def main():
        return await run_ranks(len(loads), busiest, loads, network=FakeNetwork(latency=(0, 1)))

    assert simulated([seed])(main) == [max(loads)] * len(loads)
