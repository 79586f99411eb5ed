"""A timeout names the rank at fault, and not those that only waited for it."""

import trio

from trio_collective import ConnectTimeout

from .support import by_rendezvous, ip, member, run_hosts, seeds


@seeds(10)
async def test_a_rank_that_cannot_be_dialled_is_named_by_rank_0_too():
    # Rank 0 is connected to everyone, and its time is up first.
    results = await run_hosts(
        member(by_rendezvous, 0, 4, timeout=5),
        member(by_rendezvous, 1, 4),
        member(by_rendezvous, 2, 4, bind=f"{ip(2)}:7000", advertise=f"{ip(2)}:7001"),
        member(by_rendezvous, 3, 4),
    )
    missing = [result.cause(ConnectTimeout).missing for result in results]
    assert missing[0] in [(2,), (3,)]
    assert missing[1] in [(2,), (3,)]
    assert missing[2:] == [(3,), (2,)]
    assert "refused" in str(results[3].cause(ConnectTimeout))


@seeds(10)
async def test_ranks_that_ran_out_of_time_earlier_are_not_named():
    async def register_and_leave():
        with trio.move_on_after(1):
            await member(by_rendezvous, 1, 4)()

    results = await run_hosts(
        member(by_rendezvous, 0, 4, timeout=20),
        register_and_leave,
        member(by_rendezvous, 2, 4, after=2, timeout=5),
        member(by_rendezvous, 3, 4, after=2, timeout=10),
    )
    assert [results[r].cause(ConnectTimeout).missing for r in (0, 2, 3)] == [(1,)] * 3
