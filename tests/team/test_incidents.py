"""Everyday incidents, with default settings, in which a service must keep its state."""

import contextlib
import fractions
import logging
import math
import signal
import sys

import pytest
import trio

from trio_collective import DecodeError, NoQuorum, Pickle, Settings, join_team
from trio_collective._team.joining import FROZEN_AFTER

from ..cli.support import complete, linux_only, read_lines, started
from ..core.connect.support import reserved
from .support import count, idle, only_cause, open_crew

DEFAULTS = {"settings": None}


class Service:
    """Each member saves a job, passes a barrier, and only then acknowledges it."""

    def __init__(self, crew):
        self.crew, self.acknowledged = crew, 0

    def start(self, *hosts):
        self.crew.start(*hosts, body=self._work, **DEFAULTS)

    async def _work(self, team, mesh):
        assert team.state >= self.acknowledged, "an acknowledged job was lost"
        async for _ in mesh.world.ticks(1):
            team.save(team.state + 1)
            await mesh.world.barrier()
            self.acknowledged = max(self.acknowledged, team.state)

    async def goes_on(self, *hosts):
        """Wait until these work together, and return their generation."""
        generation, before = await self.crew.together(*hosts), self.acknowledged
        await trio.sleep(3)
        assert self.acknowledged > before
        return generation

    async def waits(self, seconds):
        await trio.sleep(1)
        before = self.acknowledged
        await trio.sleep(seconds)
        assert self.acknowledged == before


@contextlib.asynccontextmanager
async def open_service(others=0):
    async with open_crew(3, others) as crew:
        service = Service(crew)
        service.start(*range(3 + others))
        assert not (await service.goes_on(*range(3 + others))).recovered
        yield service, crew
        await crew.stop(1)


async def test_the_state_outlasts_a_crash_during_a_rolling_update(autojump_clock):
    async with open_service() as (service, crew):
        crew.teams[2].leave()
        await service.goes_on(0, 1)
        crew.cluster.crash(0)
        await service.waits(400)
        crew.restart(2)
        await service.waits(5)
        crew.restart(0)
        assert (await service.goes_on(0, 1, 2)).recovered


async def test_the_state_outlasts_two_restarts_at_once(autojump_clock, caplog):
    async with open_service() as (service, crew):
        crew.restart(0)
        crew.restart(1)
        generation = await service.goes_on(0, 1, 2)
        assert generation.members == crew.addresses(2, 0, 1)
        assert [crew.generations[host][-1].recovered for host in range(3)] == [True] * 3
        crew.restart(0)
        assert not (await service.goes_on(0, 1, 2)).recovered
    warnings = [record for record in caplog.records if "later saves may be lost" in record.message]
    assert [record.levelno for record in warnings] == [logging.WARNING] * 3


async def test_the_state_outlasts_six_minutes_without_a_network(autojump_clock):
    async with open_service() as (service, crew):
        crew.network.partition(0, [1, 2])
        crew.network.partition(1, 2)
        await service.waits(360)
        crew.network.heal()
        assert not (await service.goes_on(0, 1, 2)).recovered


async def test_one_voter_of_three_never_works_alone(autojump_clock):
    async with open_service() as (service, crew):
        crew.network.partition(2, [0, 1])
        await service.goes_on(0, 1)
        crew.network.partition(1, 0)
        await service.waits(100)
        crew.network.heal()
        assert not (await service.goes_on(0, 1, 2)).recovered


@pytest.mark.parametrize("seconds_down", [0, 0.3, 20.26])
async def test_members_with_no_vote_keep_the_state_while_every_voter_restarts(
    seconds_down, autojump_clock
):
    async with open_service(others=2) as (service, crew):
        for host in range(3):
            crew.cluster.crash(host)
        await trio.sleep(seconds_down)
        for host in range(3):
            crew.restart(host)
        assert (await service.goes_on(*range(5))).recovered


async def test_the_voters_wait_for_a_copy_that_only_some_of_them_reach(autojump_clock):
    async with open_service(others=1) as (service, crew):
        crew.network.partition(3, [0, 1])
        for host in range(3):
            crew.restart(host)
        await service.waits(60)
        crew.network.heal()
        assert (await service.goes_on(0, 1, 2, 3)).recovered


async def test_a_copy_that_comes_too_late_is_given_up_and_that_is_said(autojump_clock):
    async with open_crew(1, 1) as crew:
        crew.start(0, 1)
        await crew.together(0, 1)
        await trio.sleep(20)
        crew.network.partition(0, 1)
        crew.restart(0)
        assert not (await crew.together(0)).recovered
        await trio.sleep(6)
        crew.network.heal()
        assert (await crew.together(0, 1)).recovered
        assert 0 < crew.states[1][-1] < 100
        await crew.stop(0)


async def test_an_upgraded_member_that_sends_a_new_class_ends_alone(autojump_clock):
    async def body(team, mesh):
        await mesh.world.all_gather_object(fractions.Fraction() if mesh.rank == 3 else 0)
        await mesh.wait_stop_requested()

    async with open_crew(3, 1) as crew:
        crew.start(0, 1, 2, body=body)
        crew.start(3, body=body, settings=Settings(codec=Pickle(allow=[fractions.Fraction])))
        await crew.together(0, 1, 2)
        crew.teams[0].request_stop()
        errors = await crew.errors()
    assert "Fraction" in str(errors.pop(3).subgroup(DecodeError).exceptions[0])
    assert not any(errors.values())


async def test_an_upgraded_member_that_cannot_read_the_others_ends_alone(autojump_clock):
    async def body(team, mesh):
        await mesh.world.broadcast_object(fractions.Fraction(), root=0)
        await mesh.wait_stop_requested()

    async with open_crew(3) as crew:
        crew.start(0, 1, body=body, settings=Settings(codec=Pickle(allow=[fractions.Fraction])))
        crew.start(2, body=body)
        await crew.together(0, 1)
        crew.teams[0].request_stop()
        errors = await crew.errors()
    assert only_cause(errors.pop(2), DecodeError).rank == 0
    assert not any(errors.values())


# Newcomers


async def test_the_others_go_on_while_a_joiner_sleeps_before_it_enters(autojump_clock):
    async def dawdle():
        async with crew.join(3, **DEFAULTS) as team:
            generation = await anext(team)
            await trio.sleep(400)
            async with generation as mesh:
                team.request_stop()
                await count_slowly(team, mesh)
            return generation.joined

    async def count_slowly(team, mesh):
        async for _ in mesh.world.ticks(10):
            team.save(team.state + 1)

    async with open_crew(3, 1) as crew:
        crew.start(0, 1, 2, body=count_slowly, **DEFAULTS)
        await crew.together(0, 1, 2)
        crew.cluster.start(dawdle, ranks=[3])
        *_, joiner = outcomes = await crew.cluster.outcomes()
    assert [outcome.error for outcome in outcomes] == [None] * 4
    assert joiner.value == crew.addresses(3)
    assert crew.teams[0].state >= 40


@pytest.mark.long
async def test_a_joiner_behind_a_firewall_keeps_out_no_other(autojump_clock, monkeypatch):
    async with open_crew(2, 3) as crew:
        crew.start(0, 1)
        await crew.together(0, 1)
        crew.start(2, 3, timeout=100)
        await trio.sleep(0.001)
        crew.block_mesh_ports(2, monkeypatch)
        await trio.sleep(101)
        await crew.together(0, 1, 3, within=0.1)
        crew.teams[0].request_stop()
        errors = await crew.errors()
    assert "did not form" in "".join(only_cause(errors.pop(2), NoQuorum).__notes__)
    assert not any(errors.values())
    assert crew.teams[0].state > 700  # of 1,000 ticks


async def test_a_joiner_that_is_slow_to_take_the_state_gets_longer_the_next_time(
    autojump_clock, monkeypatch
):
    async def slowly(*arguments):
        await trio.sleep(45)
        await synchronize(*arguments)

    async with open_crew(2, 1) as crew:
        crew.start(0, 1, body=idle, **DEFAULTS)
        await crew.together(0, 1)
        crew.start(2, body=idle, **DEFAULTS)
        await trio.sleep(0.001)
        synchronize = crew.teams[2]._saved.synchronize
        monkeypatch.setattr(crew.teams[2]._saved, "synchronize", slowly)
        await trio.sleep(1)
        await crew.together(0, 1, within=30)
        await crew.together(0, 1, 2, within=110)
        await crew.stop(0)


async def test_a_joiner_that_never_takes_the_state_costs_ever_less(autojump_clock, monkeypatch):
    worked = []

    async def stall(*arguments):
        await trio.sleep_forever()

    async def work(team, mesh):
        began = trio.current_time()
        await mesh.wait_stop_requested()
        worked.append(trio.current_time() - began)

    async with open_crew(1, 1) as crew:
        options = {"timeout": math.inf, "settings": Settings(liveness=math.inf)}
        crew.start(0, body=work, **options)
        await crew.together(0)
        crew.start(1, **options)
        await trio.sleep(0.001)
        monkeypatch.setattr(crew.teams[1]._saved, "synchronize", stall)
        await trio.sleep(9000)
        crew.cluster.crash(1)
        await crew.stop(0)
    assert sum(worked) > 0.9 * 9000


async def test_a_joiner_that_freezes_holds_the_others_up_only_once(autojump_clock, monkeypatch):
    async with open_crew(2, 1) as crew:
        crew.start(0, 1, body=slow_to_stop, **DEFAULTS)
        await crew.together(0, 1)
        crew.start(2, body=idle, **DEFAULTS)
        await trio.sleep(0.5)
        presence = crew.teams[2]._member.presence
        monkeypatch.setattr(presence, "react", lambda: None)
        await trio.sleep(100)
        assert len(crew.generations[0]) == 2
        monkeypatch.undo()
        presence.react_within(0)
        await crew.together(0, 1, 2, within=2)
        await crew.stop(0)


async def slow_to_stop(team, mesh):
    await mesh.wait_stop_requested()
    await trio.sleep(1)


async def test_a_joiner_that_keeps_failing_is_admitted_ever_more_rarely(autojump_clock):
    async def fail_for_ever():
        while True:
            with contextlib.suppress(ExceptionGroup):
                async with crew.join(2) as team, await anext(team):
                    pytest.fail("it read the state")

    settings = Settings(codec=Pickle(allow=[fractions.Fraction]))
    async with open_crew(2, 1) as crew:
        crew.start(0, 1, body=idle, state=fractions.Fraction(1, 3), settings=settings)
        await crew.together(0, 1)
        crew.cluster.start(fail_for_ever, ranks=[2])
        await trio.sleep(60)
        assert 3 < len(crew.generations[0]) < 12
        crew.cluster.crash(2)
        await crew.stop(0)


MEMBER = """
import resource, sys, trio
from trio_collective import join_team

async def main(address, voter):
    async with join_team(address, [voter], state=bytes(10**8 * (address == voter))) as team:
        if address != voter:
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 6 * 10**7,) * 2)
        async for generation in team:
            async with generation as mesh:
                print(mesh.size, len(team.state), flush=True)
                await mesh.wait_stop_requested()

trio.run(main, *sys.argv[1:])
"""


@linux_only
@pytest.mark.long
def test_a_joiner_with_no_memory_for_the_state_ends_alone():
    with contextlib.ExitStack() as stack:
        voter, other = stack.enter_context(reserved()), stack.enter_context(reserved())
        member = stack.enter_context(started([sys.executable, "-c", MEMBER, voter, voter]))
        assert read_lines(member, 1)[0].split() == ["1", "100000000"]
        result = complete([sys.executable, "-c", MEMBER, other, voter])
        assert (result.returncode, result.stdout) == (1, "")
        assert "MemoryError" in result.stderr
        assert read_lines(member, 1)[0].split() == ["1", "100000000"]


# Frozen members


@pytest.mark.parametrize(
    ("setting", "used"),
    [({}, FROZEN_AFTER), ({"unresponsive": 7}, 7), ({"unresponsive": math.inf}, math.inf)],
)
async def test_a_team_drops_frozen_members_by_default_and_obeys_any_other_limit(setting, used):
    with reserved() as address:
        async with join_team(address, [address], settings=Settings(**setting)) as team:
            assert team._member.settings.unresponsive == used


async def test_a_team_that_never_drops_frozen_members_still_outlives_a_crash(autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, 1, 2, settings=Settings(unresponsive=math.inf))
        await crew.together(0, 1, 2)
        crew.cluster.crash(0)
        await crew.together(1, 2)
        assert len(await crew.stop(1)) == 2


FREEZABLE = """
import logging, sys, trio
from trio_collective import Settings, join_team

async def main(address, *voters):
    async with join_team(address, voters, settings=Settings(unresponsive=2)) as team:
        async for generation in team:
            async with generation as mesh:
                print(mesh.size, "members, of which I am rank", mesh.rank, flush=True)
                await mesh.wait_stop_requested()

logging.basicConfig(stream=sys.stdout)
trio.run(main, *sys.argv[1:])
"""


@linux_only
@pytest.mark.long
@pytest.mark.parametrize("frozen", [0, 3], ids=["rank 0", "no vote"])
def test_a_frozen_process_is_dropped_and_rejoins_when_it_wakes(frozen):
    def lines_until(member, size):
        lines = read_lines(member, 1)
        while not lines[-1].startswith(f"{size} members"):
            lines += read_lines(member, 1)
        return "\n".join(lines)

    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(reserved()) for _ in range(4)]
        command = [sys.executable, "-W", "error", "-c", FREEZABLE]
        members = [stack.enter_context(started([*command, a, *addresses[:3]])) for a in addresses]
        for member in members:
            lines_until(member, 4)
        victim = members.pop(frozen)
        victim.send_signal(signal.SIGSTOP)
        try:
            for member in members:
                assert "Settings.unresponsive is 2 s" in lines_until(member, 3)
        finally:
            victim.send_signal(signal.SIGCONT)
        assert lines_until(victim, 4).endswith("rank 3")


async def test_a_member_that_is_only_slow_is_never_dropped(autojump_clock):
    async def slow(team, mesh):
        await trio.sleep(3 * FROZEN_AFTER * (mesh.rank == 2))
        await count(team, mesh)

    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=slow, **DEFAULTS)
        first = await crew.together(0, 1, 2)
        await trio.sleep(3 * FROZEN_AFTER)
        assert await crew.together(0, 1, 2) is first
        await crew.stop(0)
