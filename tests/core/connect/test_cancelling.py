"""Connecting may be cancelled, or run out of time, at any moment."""

import itertools

import pytest
import trio

from trio_collective import ConnectTimeout, PeerClosed, Settings, causes
from trio_collective.testing import FakeNetwork

from .support import CancelAtStep, both_openers, member, members, open_sockets, run_hosts, seeds

GUARDED = Settings(secret="hush")


@both_openers
@pytest.mark.parametrize("victim", range(3))
@seeds(1)
async def test_cancelling_at_any_point_leaves_no_socket_or_task(opener, victim):
    async def cancelled_after(steps):
        entered = False
        with trio.CancelScope() as scope:
            instrument = CancelAtStep(scope, steps)
            trio.lowlevel.add_instrument(instrument)
            async with opener(victim, 3, settings=GUARDED):
                entered = True
                await trio.sleep_forever()
        trio.lowlevel.remove_instrument(instrument)
        assert scope.cancelled_caught
        assert open_sockets() == []
        assert trio.lowlevel.current_task().child_nurseries == []
        return entered

    # Three ranks take turns, so this stride reaches about every step of one of them.
    for steps in itertools.count(1, 3):
        mains = members(opener, 3, timeout=0.05, settings=GUARDED)
        mains[victim] = lambda steps=steps: cancelled_after(steps)
        results = await run_hosts(*mains, network=FakeNetwork())
        if results.pop(victim):
            break
        for result in results:
            assert result.error is not None
            for cause in causes(result.error):
                assert isinstance(cause, ConnectTimeout) or cause.rank == victim
    assert steps > 50


@both_openers
@pytest.mark.parametrize("hasty", range(3))
@seeds(1)
async def test_a_timeout_at_any_point_lets_in_all_ranks_or_none(opener, hasty):
    # A latency of 1/64 s makes deadlines coincide exactly with arrivals.
    for ticks in itertools.count(1):
        mains = members(opener, 3, timeout=2)
        mains[hasty] = member(opener, hasty, 3, timeout=ticks / 64)
        results = await run_hosts(*mains, network=FakeNetwork(latency=1 / 64))
        if all(result.error is None for result in results):
            break
        results[hasty].cause(ConnectTimeout)
        for result in results:
            assert result.error is not None
            assert all(isinstance(c, ConnectTimeout | PeerClosed) for c in causes(result.error))
    assert ticks > 5
