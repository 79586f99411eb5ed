"""Members die, restart, leave and join, and links are cut. The team carries on."""

import logging

import pytest
import trio

from trio_collective import NoQuorum, Settings

from ..testing.hosts import point_name
from .support import LIVENESS, idle, only_cause, open_crew


async def test_the_voters_found_the_team_in_their_listed_order(autojump_clock):
    async with open_crew(3) as crew:
        crew.voters = order = crew.addresses(2, 0, 1)
        crew.start(0, 1)
        await trio.sleep(20)
        assert not crew.generations
        crew.start(2)
        first = await crew.together(0, 1, 2, within=1)
        assert (first.number, first.members, first.joined, first.left) == (1, order, order, ())
        await trio.sleep(0.95)
        assert await crew.stop(1) == [10, 10, 10]


@pytest.mark.parametrize("victim", range(3))
async def test_any_member_may_die_and_come_back(victim, autojump_clock):
    survivors = [host for host in range(3) if host != victim]
    async with open_crew(3) as crew:
        crew.start(0, 1, 2)
        await crew.together(0, 1, 2)
        await trio.sleep(0.95)
        crew.cluster.crash(victim)
        second = await crew.together(*survivors, within=0.1)
        assert (second.number, second.joined, second.left) == (2, (), crew.addresses(victim))
        assert crew.states[survivors[0]] == [0, 10]

        crew.restart(victim)
        third = await crew.together(0, 1, 2, within=0.1)
        assert third.members == crew.addresses(*survivors, victim)
        assert crew.generations[victim][-1].joined == third.joined == crew.addresses(victim)
        assert crew.states[victim][-1] == crew.states[survivors[0]][-1] >= 10
        assert len(set(await crew.stop(victim))) == 1


async def test_a_restarted_voter_votes_again_so_that_all_can_restart_in_turn(autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, 1, 2)
        await crew.together(0, 1, 2)
        await trio.sleep(1)
        for host in (0, 1, 2, 0):
            crew.restart(host)
            await trio.sleep(1)
            last = await crew.together(0, 1, 2)
        assert last.number > 4
        assert min(await crew.stop(0)) >= 45
    assert not any(generation.recovered for generation in crew.generations[0])


@pytest.mark.parametrize("leaver", range(3))
async def test_any_member_may_leave(leaver, autojump_clock, caplog):
    stayers = [host for host in range(3) if host != leaver]
    async with open_crew(3) as crew:
        crew.start(0, 1, 2)
        await crew.together(0, 1, 2)
        crew.teams[leaver].leave()
        smaller = await crew.together(*stayers, within=0.2)
        assert smaller.left == crew.addresses(leaver)
        assert not crew.teams[stayers[0]].stop_requested
        await crew.stop(stayers[0])
    assert len(crew.generations[leaver]) == 1
    assert caplog.messages == []


async def test_all_may_leave_at_once(autojump_clock):
    async with open_crew(3, 1) as crew:
        crew.start(0, 1, 2, 3)
        await crew.together(0, 1, 2, 3)
        for team in crew.teams.values():
            team.leave()
        assert await crew.errors(within=0.5) == dict.fromkeys(range(4))


async def test_a_leaver_with_the_only_copy_hands_it_over_first(autojump_clock):
    async def save(team, mesh):
        team.save(team.state or 42)
        await mesh.wait_stop_requested()

    async with open_crew(3) as crew:
        crew.start(0, body=save)
        crew.start(1, 2, body=idle)
        await crew.together(0, 1, 2)
        crew.restart(1)
        crew.restart(2)
        await trio.sleep(0.2)
        crew.teams[0].leave()
        await crew.together(1, 2)
        assert crew.states[1][-1] == crew.states[2][-1] == 42
        assert len(crew.generations[0]) == 1
        await crew.stop(1)


async def test_members_with_no_vote_cannot_go_on_alone(autojump_clock):
    async with open_crew(1, 2) as crew:
        crew.start(1, 2, give_up_after=20)
        await trio.sleep(3)
        crew.start(0)
        await crew.together(0, 1, 2)
        crew.cluster.crash(0)
        for error in (await crew.errors()).values():
            cause = only_cause(error, NoQuorum)
            assert (cause.reached, cause.voters) == ((), crew.voters)


async def test_a_planned_change_waits_for_every_body_however_slow(autojump_clock):
    async def slow(team, mesh):
        await mesh.wait_stop_requested()
        await trio.sleep(100 * mesh.rank)
        team.save(team.state + mesh.rank)

    async with open_crew(2, 1) as crew:
        crew.start(0, 1, body=slow)
        await crew.together(0, 1)
        crew.start(2, body=slow)
        await crew.together(0, 1, 2, within=101)
        assert trio.current_time() > 100
        crew.teams[0].request_stop()
        assert await crew.errors(within=201) == dict.fromkeys(range(3))


@pytest.mark.parametrize("one_way", [False, True])
async def test_one_cut_link_costs_one_member_and_no_more_generations(one_way, autojump_clock):
    async with open_crew(4) as crew:
        crew.start(0, 1, 2, 3, body=idle)
        await crew.together(0, 1, 2, 3)
        crew.network.partition(0, 1, one_way=one_way)
        smaller = await crew.together(0, 2, 3)
        await trio.sleep(60)
        assert await crew.together(0, 2, 3) is smaller
        crew.network.heal()
        await crew.together(0, 1, 2, 3)
        await crew.stop(1)


@pytest.mark.parametrize(("size", "stay"), [(5, (2, 3, 4)), (4, (1, 2, 3)), (3, (0, 2))])
async def test_a_minority_waits_and_then_takes_the_majoritys_state(size, stay, autojump_clock):
    wait = [host for host in range(size) if host not in stay]
    async with open_crew(size) as crew:
        crew.start(*range(size))
        await crew.together(*range(size))
        crew.network.partition(stay, wait)
        await crew.together(*stay)
        await trio.sleep(2)
        assert [len(crew.generations[host]) for host in wait] == [1] * len(wait)
        crew.network.heal()
        await crew.together(*range(size))
        assert min(await crew.stop(0)) >= 20


@pytest.mark.parametrize("size", [2, 4])
async def test_half_of_the_voters_is_no_majority(size, autojump_clock):
    async with open_crew(size) as crew:
        crew.start(*range(size), body=idle)
        await crew.together(*range(size))
        crew.network.partition(range(size // 2), range(size // 2, size))
        await trio.sleep(30)
        assert [len(generations) for generations in crew.generations.values()] == [1] * size
        crew.network.heal()
        assert not (await crew.together(*range(size))).recovered
        await crew.stop(0)


async def test_a_majority_is_found_among_voters_that_reach_only_some_others(autojump_clock):
    async with open_crew(5) as crew:
        crew.start(*range(5), body=idle)
        await crew.together(*range(5))
        crew.network.partition(1, [2, 3, 4])
        crew.network.partition(2, [3, 4])
        await crew.together(0, 3, 4)
        crew.network.heal()
        await crew.together(*range(5))
        await crew.stop(0)


async def test_a_cut_between_a_voter_and_an_older_member_keeps_the_voter(autojump_clock):
    async with open_crew(3, 1) as crew:
        crew.start(0, 1, 2, 3, body=idle)
        await crew.together(0, 1, 2, 3)
        crew.restart(2)
        assert (await crew.together(0, 1, 2, 3)).members == crew.addresses(0, 1, 3, 2)
        crew.network.partition(2, 3)
        await crew.together(0, 1, 2)
        crew.network.heal()
        await crew.together(0, 1, 2, 3)
        await crew.stop(0)


async def test_rank_0_stays_when_an_older_member_comes_back(autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=idle)
        await crew.together(0, 1, 2)
        crew.network.partition(0, [1, 2])
        await crew.together(1, 2)
        crew.network.heal()
        assert (await crew.together(0, 1, 2)).members == crew.addresses(1, 2, 0)
        await crew.stop(0)


async def test_names_may_resolve_late_and_move(autojump_clock):
    names = ["pod-0:7000", "pod-1:7000", "pod-2:7000"]
    async with open_crew(4) as crew:
        for host, name in enumerate(names):
            crew.start(host, address=name, voters=names)
        await trio.sleep(10)
        for host in range(3):
            point_name(crew.network, f"pod-{host}", host)
        await crew.together(0, 1, 2, within=1)

        # Its machine goes without a word, and its name follows it only later.
        crew.network.partition(0, [1, 2])
        crew.cluster.crash(0)
        crew.start(3, address=names[0], voters=names)
        await crew.together(1, 2)
        point_name(crew.network, "pod-0", 3)
        assert (await crew.together(1, 2, 3, within=11)).joined == (names[0],)
        await crew.stop(3)


async def regroup_behind_a_firewall(crew, monkeypatch):
    """From the second generation on, member 2 reaches the others' team ports alone."""
    crew.start(0, 1, 2, 3, give_up_after=60)
    await crew.together(0, 1, 2, 3)
    crew.block_mesh_ports(2, monkeypatch)
    crew.cluster.crash(3)


async def test_blocked_mesh_ports_end_in_an_error_that_says_so(autojump_clock, monkeypatch):
    async with open_crew(4, 1) as crew:
        await regroup_behind_a_firewall(crew, monkeypatch)
        errors = await crew.errors(within=70)
    found = [only_cause(errors[host], NoQuorum) for host in range(3)]
    assert all("did not connect in time" in "".join(cause.__notes__) for cause in found)


async def test_the_team_carries_on_once_its_mesh_ports_open(autojump_clock, monkeypatch):
    async with open_crew(4, 1) as crew:
        await regroup_behind_a_firewall(crew, monkeypatch)
        await trio.sleep(40)
        monkeypatch.undo()
        assert (await crew.together(0, 1, 2, within=10)).left == crew.addresses(3)
        await crew.stop(0)


async def test_each_member_logs_a_change_once_with_its_reason(caplog, autojump_clock):
    caplog.set_level(logging.INFO, "trio_collective")
    async with open_crew(3, 1) as crew:
        crew.start(0, 1, 2, 3, settings=Settings(liveness=LIVENESS))
        await crew.together(0, 1, 2, 3)
        crew.teams[3].leave()
        await crew.together(0, 1, 2)
        crew.cluster.crash(1)
        await crew.together(0, 2)
        crew.restart(1)
        await crew.together(0, 1, 2)
        crew.network.partition(1, [0, 2])
        await crew.together(0, 2)
        crew.cluster.crash(1)
        await crew.stop(0)
    zero, one, two, three = crew.addresses(0, 1, 2, 3)
    silent = (
        "it stopped answering; Settings.liveness is 5 s for its host, and Settings.unresponsive is "
        "300 s for its event loop"
    )
    said = [(r.levelname, r.message) for r in caplog.records if r.message.startswith(zero)]
    assert [(level, text.removeprefix(f"{zero} is rank 0 of ")) for level, text in said] == [
        ("INFO", f"4 in generation 1: {zero}, {one}, {two} and {three} came"),
        ("INFO", f"3 in generation 2: {three} went (it left)"),
        ("WARNING", f"2 in generation 3: {one} went (its connection closed)"),
        ("INFO", f"3 in generation 4: {one} came"),
        ("WARNING", f"2 in generation 5: {one} went ({silent})"),
    ]
