"""A member that waits for a generation says why, gives up only when told to, and costs little."""

import pytest
import trio

from trio_collective import NoQuorum
from trio_collective._team.agreement import Agreement

from .support import idle, only_cause, open_crew


def reports(caplog, address):
    return [text for text in caplog.messages if text.startswith(f"{address} has waited")]


async def test_timeout_limits_only_the_wait_for_a_first_generation(autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=idle, timeout=20)
        await crew.together(0, 1, 2)
        crew.cluster.crash(0)
        crew.restart(1)
        await trio.sleep(200)
        crew.teams[2].leave()
        errors = await crew.errors()
    assert only_cause(errors.pop(1), NoQuorum)
    assert errors == {2: None}


async def test_give_up_after_limits_later_waits_and_the_error_says_why(autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=idle, timeout=21, give_up_after=20)
        await crew.together(0, 1, 2)
        crew.cluster.crash(0)
        crew.restart(1)
        cause = only_cause((await crew.errors(within=22))[2], NoQuorum)
    assert (cause.reached, cause.voters) == (crew.addresses(2), crew.voters)
    needed, restarted, refused = cause.__notes__
    assert "needs 2 of the 3 voters" in needed and "start every voter" in needed
    assert restarted.startswith(f"{crew.voters[1]} has restarted")
    assert refused.startswith(crew.voters[0]) and "refused" in refused


async def test_every_member_reports_a_long_wait_at_ever_longer_intervals(autojump_clock, caplog):
    async with open_crew(3, 1) as crew:
        crew.start(0, 1, 2, 3, body=idle)
        await crew.together(0, 1, 2, 3)
        crew.cluster.crash(0)
        crew.restart(1)
        await trio.sleep(250)
        crew.restart(0)
        await crew.together(0, 1, 2, 3)
        await crew.stop(0)
    late = ["60", "120", "240"]
    for address in crew.addresses(1, 2, 3):
        said = reports(caplog, address)
        assert [text.split()[3] for text in said] == ["5"] * (address != crew.voters[1]) + late
        assert "can count on 1 of 3 voters" in said[0]
        assert f"\n  {crew.voters[1]} has restarted" in said[0]
        assert f"\n  {crew.voters[0]}: " in said[0]


async def test_a_slow_start_is_reported_early_but_is_no_warning(autojump_clock, caplog):
    caplog.set_level("INFO", "trio_collective")
    async with open_crew(2) as crew:
        crew.start(0, body=idle)
        await trio.sleep(30)
        crew.start(1, body=idle)
        await crew.together(0, 1)
        await crew.stop(0)
    [report] = reports(caplog, crew.voters[0])
    assert "waited 5 s" in report
    assert {record.levelname for record in caplog.records} == {"INFO"}


async def test_a_founder_says_that_a_new_team_needs_every_voter(autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, 1, timeout=5)
        cause = only_cause((await crew.errors())[0], NoQuorum)
    assert cause.__notes__[0] == "a new team needs every voter"


async def test_a_member_that_is_left_out_names_the_missing_link(autojump_clock, caplog):
    async with open_crew(3, 2) as crew:
        crew.start(0, 1, 2, 3, body=idle)
        await crew.together(0, 1, 2, 3)
        crew.network.partition(3, 4)
        crew.start(4, body=idle)
        await trio.sleep(61)
        await crew.stop(0)
    three, four = crew.addresses(3, 4)
    [report] = reports(caplog, four)
    assert f"{three} cannot reach {four}" in report or f"{three}: no answer" in report


@pytest.mark.parametrize("where", ["must heed the stop", "between two generations"])
async def test_those_that_wait_for_a_busy_member_name_it(where, autojump_clock, caplog):
    async def busy():
        async with crew.join(2) as team:
            async for generation in team:
                async with generation as mesh:
                    await mesh.wait_stop_requested()
                if generation.number == 1 and where == "between two generations":
                    await trio.sleep(70)

    async def deaf(team, mesh):
        await trio.sleep(70 if mesh.size == 3 and where == "must heed the stop" else 0)
        await mesh.wait_stop_requested()

    async with open_crew(3, 1) as crew:
        crew.start(0, 1, body=deaf)
        crew.cluster.start(busy, ranks=[2])
        await crew.cluster.wait_connected()
        crew.start(3, body=idle)
        await trio.sleep(71)
        await crew.stop(0)
    [report] = reports(caplog, crew.addresses(3)[0])
    assert where in report and crew.voters[2] in report


async def test_a_waiting_member_takes_no_steps(autojump_clock, monkeypatch):
    steps, step = [], Agreement.step
    async with open_crew(3, 1) as crew:
        crew.start(0, 3)
        await trio.sleep(6)
        monkeypatch.setattr(Agreement, "step", lambda *given: steps.append(step(*given)))
        await trio.sleep(50)
        assert steps == []
        crew.start(1, 2)
        await crew.together(0, 1, 2, 3)
        assert steps
        await crew.stop(0)
