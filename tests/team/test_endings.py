"""What ends a generation, a member's loop and the team, and what comes out of each block."""

import contextlib
import dataclasses
import itertools
import signal
import sys

import pytest
import trio

from trio_collective import (
    CollectiveErrorGroup,
    Deadlock,
    Desync,
    LengthMismatch,
    NoQuorum,
    PeerClosed,
    Reduce,
    causes,
)
from trio_collective.testing import simulated

from .support import count, idle, only_cause, open_crew


async def test_a_normal_end_with_no_change_pending_ends_the_team(autojump_clock):
    async def once(team, mesh):
        team.save(await mesh.world.all_reduce(mesh.rank, Reduce.SUM))

    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=once)
        outcomes = await crew.cluster.outcomes()
    assert [outcome.value for outcome in outcomes] == [3, 3, 3]
    assert [len(generations) for generations in crew.generations.values()] == [1, 1, 1]
    assert trio.current_time() < 1


@pytest.mark.parametrize("asked", ["team", "mesh"])
async def test_a_stop_ends_the_very_next_tick_and_every_loop(asked, autojump_clock):
    async def to_five(team, mesh):
        async for _ in mesh.world.ticks(0.1):
            team.save(team.state + 1)
            if team.state == 5 and mesh.rank == 1:
                (team if asked == "team" else mesh).request_stop()

    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=to_five)
        assert [outcome.value for outcome in await crew.cluster.outcomes()] == [5, 5, 5]
    assert all(team.stop_requested for team in crew.teams.values())


async def test_a_stop_outlasts_the_member_that_asked_and_ends_a_waiting_joiner(autojump_clock):
    async def slow(team, mesh):
        await trio.sleep(10)

    async with open_crew(3, 1) as crew:
        crew.start(0, 1, 2, body=slow)
        await crew.together(0, 1, 2)
        crew.start(3)
        crew.teams[0].request_stop()
        await trio.sleep(1)
        crew.cluster.crash(0)
        assert await crew.errors(within=0.1) == dict.fromkeys([1, 2, 3])
    assert (len(crew.generations[1]), len(crew.generations[3])) == (1, 0)


@pytest.mark.parametrize("how", ["exits", "is cancelled"])
async def test_a_stop_is_heard_though_it_is_a_members_last_act(how, autojump_clock):
    async def main():
        with trio.move_on_after(1 if how == "is cancelled" else 9), contextlib.suppress(SystemExit):
            async with crew.join(0) as team:
                try:
                    async with await anext(team):
                        await trio.sleep(2)
                        sys.exit()
                finally:
                    team.request_stop()

    async with open_crew(3) as crew:
        crew.cluster.start(main, ranks=[0])
        crew.start(1, 2)
        assert await crew.errors(within=3) == dict.fromkeys(range(3))


async def test_a_cancelled_member_may_still_leave_under_a_shield(autojump_clock):
    async def main():
        with trio.move_on_after(1):
            async with crew.join(0) as team:
                with trio.CancelScope(shield=True):
                    async for generation in team:
                        async with generation:
                            await trio.sleep(2)
                            team.leave()

    async with open_crew(3) as crew:
        crew.cluster.start(main, ranks=[0])
        crew.start(1, 2, body=idle)
        await crew.together(1, 2, within=4)
        await crew.stop(1)


async def test_a_stop_from_a_minority_ends_the_team_once_it_is_heard(autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, 1, 2)
        await crew.together(0, 1, 2)
        crew.network.partition(2, [0, 1])
        await crew.together(0, 1)
        crew.teams[2].request_stop()
        await trio.sleep(1)
        crew.network.heal()
        assert await crew.errors() == dict.fromkeys(range(3))


async def test_a_stop_that_meets_a_failed_forming_still_gives_each_block_a_mesh(autojump_clock):
    async def main(host):
        async with crew.join(host) as team:
            async for generation in team:
                if host == 2:
                    team.request_stop()
                    await trio.sleep(1)
                    return "gone"
                async with generation as mesh:
                    await count(team, mesh)
            return generation.number

    async with open_crew(3) as crew:
        for host in range(3):
            crew.cluster.start(main, host, ranks=[host])
        values = [outcome.value for outcome in await crew.cluster.outcomes()]
    assert values == [1, 1, "gone"]


async def test_break_is_leave(autojump_clock):
    async def main(host):
        sizes = []
        async with crew.join(host) as team:
            async for generation in team:
                async with generation as mesh:
                    sizes.append(mesh.size)
                if host == 0:
                    break
        return sizes

    async with open_crew(3) as crew:
        for host in range(3):
            crew.cluster.start(main, host, ranks=[host])
        values = [outcome.value for outcome in await crew.cluster.outcomes()]
    assert values == [[3], [3, 2], [3, 2]]


async def test_a_member_may_leave_on_a_signal_before_there_is_any_team(autojump_clock):
    async def main():
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            async with crew.join(0) as team, trio.open_nursery() as nursery:

                @nursery.start_soon
                async def leave():
                    await anext(signals)
                    team.leave()

                return [generation async for generation in team]

    async with open_crew(3) as crew:
        crew.cluster.start(main, ranks=[0])
        await trio.sleep(1)
        crew.cluster.signal(0, signal.SIGTERM)
        [outcome] = await crew.cluster.outcomes()
    assert (outcome.value, trio.current_time()) == ([], 1)


@pytest.mark.parametrize(("request_", "seconds"), [("leave", 0.1), ("request_stop", 10.1)])
async def test_a_wait_for_a_majority_ends_when_asked(request_, seconds, autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=idle)
        await crew.together(0, 1, 2)
        crew.cluster.crash(0)
        crew.cluster.crash(1)
        await trio.sleep(100)
        getattr(crew.teams[2], request_)()
        assert await crew.errors(within=seconds) == {2: None}


async def test_a_leaver_does_not_wait_for_a_mesh_that_has_no_quorum(autojump_clock):
    async def main():
        async with crew.join(0) as team:
            generation = await anext(team)
            crew.cluster.crash(1)
            crew.cluster.crash(2)
            team.leave()
            async with generation:
                pytest.fail("a generation began")

    async with open_crew(3) as crew:
        crew.cluster.start(main, ranks=[0])
        crew.start(1, 2)
        cause = only_cause((await crew.errors(within=11))[0], NoQuorum)
    assert "is to stop or leave" in cause.__notes__[-1]


@pytest.mark.parametrize("delay", [0, 1], ids=["as the generation begins", "later"])
@pytest.mark.parametrize("host", [0, 3], ids=["rank 0", "no vote"])
async def test_an_exception_ends_only_its_own_member(host, delay, autojump_clock, caplog):
    bug, others = KeyError("a bug"), [other for other in range(4) if other != host]

    async def raise_it(team, mesh):
        if delay:
            await trio.sleep(delay)
        raise bug

    async with open_crew(3, 1, latency=(0.001, 0.02)) as crew:
        crew.start(host, body=raise_it)
        crew.start(*others)
        await crew.together(*others, within=4)
        crew.teams[1].request_stop()
        assert await crew.errors() == dict.fromkeys(others) | {host: bug}
    for address in crew.addresses(*others):
        [report] = [text for text in caplog.messages if text.startswith(f"{address} goes on")]
        assert f"without {crew.addresses(host)[0]}" in report
        assert "in raise_it" in report and "KeyError: 'a bug'" in report


async def test_an_exception_that_is_frozen_comes_out_as_itself(autojump_clock):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    async def main():
        try:
            async with crew.join(0) as team, await anext(team):
                raise Frozen
        except Frozen:
            return "caught"

    async with open_crew(1) as crew:
        crew.cluster.start(main)
        assert [outcome.value for outcome in await crew.cluster.outcomes()] == ["caught"]


async def desync(mesh, is_odd):
    await mesh.world.barrier(label=int(is_odd))


async def wrong_length(mesh, is_odd):
    await mesh.world.all_reduce([1] * (1 + is_odd), Reduce.SUM)


async def returns(mesh, is_odd):
    if not is_odd:
        await mesh.world.barrier()


async def deadlock(mesh, is_odd):
    if mesh.rank in (1, 2):
        await mesh.group("pair", [1, 2]).broadcast(root=2 - mesh.rank)
    await mesh.wait_stop_requested()


@pytest.mark.parametrize(
    ("bug", "odd", "kinds", "ends"),
    [
        (desync, 3, [Desync], {3}),
        (desync, 0, [Desync], {1, 2, 3}),
        (wrong_length, 3, [Desync, LengthMismatch], {3}),
        (returns, 1, [PeerClosed], {1}),
        (deadlock, None, [Deadlock], {2}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.trio(run=simulated(range(3)))
async def test_a_bug_in_the_calls_ends_one_member_which_is_the_youngest(bug, odd, kinds, ends):
    async def body(team, mesh):
        if mesh.size == 4:
            await bug(mesh, mesh.rank == odd)
        team.request_stop()

    async with open_crew(4, latency=(0.001, 0.01)) as crew:
        crew.start(0, 1, 2, 3, body=body)
        errors = await crew.errors(within=90)
    [(host, error)] = [(host, error) for host, error in errors.items() if error]
    assert host in ends
    assert {type(cause) for cause in causes(error)} <= set(kinds)


async def exits(team, mesh):
    sys.exit(3)


async def times_out(team, mesh):
    with trio.fail_after(1):
        await mesh.world.barrier()


@pytest.mark.parametrize(("body", "kind"), [(exits, SystemExit), (times_out, trio.TooSlowError)])
async def test_an_exit_or_a_timeout_is_a_loss(body, kind, autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, body=body)
        crew.start(1, 2, body=idle)
        await crew.together(1, 2)
        crew.teams[1].request_stop()
        errors = await crew.errors()
    assert [type(error) for error in errors.values()] == [kind, type(None), type(None)]


class Quit(SystemExit):
    pass


@pytest.mark.parametrize(
    "error",
    [
        Quit(),
        BaseExceptionGroup("a nursery's", [KeyboardInterrupt()]),
        BaseExceptionGroup("a nursery's", [Quit()]),
        BaseExceptionGroup("a nursery's", [SystemExit(), KeyboardInterrupt()]),
    ],
    ids=repr,
)
async def test_an_interruption_is_a_loss_under_any_name(error, autojump_clock):
    async def main():
        with pytest.raises(type(error)) as caught:
            async with crew.join(0) as team, await anext(team):
                raise error
        assert caught.value is error
        assert error.__context__ is None

    async with open_crew(3) as crew:
        crew.cluster.start(main, ranks=[0])
        crew.start(1, 2)
        await crew.together(1, 2)
        await crew.stop(1)


@pytest.mark.parametrize("how", ["cancelled", "raises between generations"])
async def test_one_that_goes_in_some_other_way_is_a_loss(how, autojump_clock, caplog):
    async def main():
        with trio.move_on_after(1 if how == "cancelled" else 9) as scope:
            async with crew.join(0) as team:
                async for generation in team:
                    async with generation as mesh:
                        await count(team, mesh)
                    raise KeyError
        assert scope.cancelled_caught

    async with open_crew(3, 1) as crew:
        crew.cluster.start(main, ranks=[0])
        crew.start(1, 2)
        await trio.sleep(2)
        crew.start(3)
        await crew.together(1, 2, 3)
        crew.teams[1].request_stop()
        errors = await crew.errors()
    assert type(errors.pop(0)) is (type(None) if how == "cancelled" else KeyError)
    assert ("went (it was interrupted)" in caplog.text) == (how == "cancelled")
    assert not any(errors.values())


async def test_generations_that_keep_failing_back_off(autojump_clock):
    began = []

    async def abandon(team, mesh):
        if mesh.rank == 0:
            began.append(trio.current_time())
            with trio.move_on_after(0.001):
                await mesh.world.barrier()
        else:
            await trio.sleep_forever()

    async with open_crew(2, latency=0) as crew:
        crew.start(0, 1, body=abandon)
        await trio.sleep(10)
        await crew.stop(0)
    gaps = [later - earlier for earlier, later in itertools.pairwise(began)]
    assert gaps == sorted(gaps, key=lambda gap: round(gap, 6))
    assert gaps[0] < 0.01 and 2 <= gaps[-1] < 2.1


async def test_a_pause_is_not_begun_again_by_a_wait_that_was_cancelled(autojump_clock):
    async def main():
        async with crew.join(0) as team:
            for _ in range(10):
                generation = None
                while generation is None:
                    with trio.move_on_after(0.5):
                        generation = await anext(team)
                with trio.move_on_after(0.1):
                    async with generation:
                        await trio.sleep_forever()

    async with open_crew(1) as crew:
        crew.cluster.start(main)
        assert await crew.errors() == {0: None}


async def test_waiting_may_be_cancelled_or_time_out_and_be_taken_up_again(autojump_clock):
    async def main():
        async with crew.join(0, timeout=2) as team:
            with trio.move_on_after(1):
                await anext(team)
            with pytest.raises(CollectiveErrorGroup) as failure:
                await anext(team)
            assert only_cause(failure.value, NoQuorum).reached == crew.addresses(0)
            async with await anext(team) as mesh:
                team.request_stop()
                await count(team, mesh)
                return mesh.size

    async with open_crew(2) as crew:
        crew.cluster.start(main, ranks=[0])
        await trio.sleep(4)
        crew.start(1)
        assert [(o.value, o.error) for o in await crew.cluster.outcomes()] == [(2, None), (0, None)]


async def test_a_team_may_be_founded_again_at_once_at_the_same_addresses(autojump_clock):
    async def main(host):
        numbers = []
        for _ in range(3):
            async with crew.join(host) as team:
                async for generation in team:
                    async with generation:
                        numbers.append(generation.number)
        return numbers

    async with open_crew(3, latency=(0.001, 0.05)) as crew:
        for host in range(3):
            crew.cluster.start(main, host, ranks=[host])
        assert [outcome.value for outcome in await crew.cluster.outcomes()] == [[1, 1, 1]] * 3
