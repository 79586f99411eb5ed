"""What is saved, and what each generation starts from."""

import fractions

import pytest
import trio

from trio_collective import DecodeError, Pickle, Settings
from trio_collective._team.state import SavedState

from .support import idle, only_cause, open_crew


async def test_the_first_generation_starts_from_rank_0s_state(autojump_clock):
    async with open_crew(2) as crew:
        for host in range(2):
            crew.start(host, body=idle, state=f"of {host}")
        await crew.together(0, 1)
        assert await crew.stop(0) == ["of 0", "of 0"]


@pytest.mark.parametrize(("saves", "newest"), [((1, 1, 1), 0), ((1, 2, 2), 1), ((0, 0, 1), 2)])
async def test_the_newest_save_is_of_most_saves_and_then_lowest_rank(saves, newest, autojump_clock):
    async def body(team, mesh):
        for _ in range(saves[mesh.rank] if mesh.size == 3 else 0):
            team.save(mesh.rank)
        await mesh.wait_stop_requested()

    async with open_crew(3, 1) as crew:
        crew.start(0, 1, 2, body=body, state=None)
        await crew.together(0, 1, 2)
        crew.start(3, body=body, state="a joiner's")
        await crew.together(0, 1, 2, 3)
        assert await crew.stop(0) == [newest] * 4


async def test_a_later_generations_save_beats_any_number_of_earlier_ones(autojump_clock):
    async def body(team, mesh):
        if not team.state:
            for _ in range(9 if mesh.rank == 0 else 1):
                team.save("early")
        elif mesh.size == 2:
            team.save("late")
        await mesh.wait_stop_requested()

    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=body)
        await crew.together(0, 1, 2)
        crew.network.partition(0, [1, 2])
        await crew.together(1, 2)
        crew.network.heal()
        await crew.together(0, 1, 2)
        assert await crew.stop(0) == ["late"] * 3


async def test_a_save_is_encoded_at_once_and_a_refused_one_changes_nothing(autojump_clock):
    initial = ["initial"]

    async def body(team, mesh):
        if mesh.size == 1:
            team.state.append("saved")
            team.save(team.state)
            team.state.append("never saved")
            with pytest.raises(TypeError, match="Fraction"):
                team.save(fractions.Fraction())
            with pytest.raises(ValueError, match="over max_payload"):
                team.save(bytes(2000))
        await mesh.wait_stop_requested()

    async with open_crew(1, 1) as crew:
        options = {"body": body, "state": initial, "settings": Settings(max_payload=1000)}
        crew.start(0, **options)
        await crew.together(0)
        crew.start(1, **options)
        await crew.together(0, 1)
        assert await crew.stop(0) == [["initial", "saved"]] * 2
    assert initial == ["initial"]


async def test_a_large_state_goes_only_to_those_that_lag(autojump_clock):
    received = {}

    async def body(team, mesh):
        if mesh.size == 2:
            team.save(bytes(300_000))
        received[mesh.rank] = sum(peer.bytes_received for peer in mesh.statistics().peers.values())
        await mesh.wait_stop_requested()

    async with open_crew(2, 1) as crew:
        crew.start(0, 1, body=body)
        await crew.together(0, 1)
        crew.start(2, body=body)
        await crew.together(0, 1, 2)
        assert await crew.stop(0) == [bytes(300_000)] * 3
    assert [received[rank] > 300_000 for rank in range(3)] == [False, False, True]


async def test_a_joiner_that_cannot_read_the_state_fails_alone(autojump_clock):
    settings = Settings(codec=Pickle(allow=[fractions.Fraction]))
    async with open_crew(2, 1) as crew:
        crew.start(0, 1, body=idle, state=fractions.Fraction(1, 3), settings=settings)
        await crew.together(0, 1)
        crew.start(2, body=idle)
        await trio.sleep(1)
        await crew.together(0, 1)
        crew.teams[0].request_stop()
        errors = await crew.errors()
    assert "Fraction" in str(only_cause(errors.pop(2), DecodeError))
    assert errors == {0: None, 1: None}


async def test_a_joiner_whose_max_payload_is_too_small_fails_alone(autojump_clock):
    async with open_crew(2, 1) as crew:
        crew.start(0, 1, body=idle, state=bytes(10_000))
        await crew.together(0, 1)
        crew.start(2, body=idle, settings=Settings(max_payload=2000))
        await trio.sleep(1)
        await crew.together(0, 1)
        crew.teams[0].request_stop()
        errors = await crew.errors()
    assert "over max_payload (2000)" in str(only_cause(errors.pop(2), DecodeError))
    assert errors == {0: None, 1: None}


async def test_a_save_that_older_members_cannot_read_ends_only_its_maker(autojump_clock):
    async def upgraded(team, mesh):
        team.save(fractions.Fraction(1, 3))
        await mesh.wait_stop_requested()

    async with open_crew(3, 1) as crew:
        crew.start(0, 1, body=idle, state="old")
        crew.start(2, body=upgraded, settings=Settings(codec=Pickle(allow=[fractions.Fraction])))
        await crew.together(0, 1, 2)
        crew.start(3, body=idle, settings=Settings(codec=Pickle(allow=[fractions.Fraction])))
        await crew.together(0, 1, 3)
        crew.teams[0].request_stop()
        errors = await crew.errors()
    assert "Fraction" in str(only_cause(errors.pop(2), DecodeError))
    assert not any(errors.values())
    assert [crew.teams[host].state for host in errors] == ["old"] * 3


async def test_the_users_calls_are_numbered_as_in_any_mesh(autojump_clock):
    async def body(team, mesh):
        await mesh.world.barrier()
        team.save(mesh.statistics().recent_calls[-1].sequence)

    async with open_crew(2) as crew:
        crew.start(0, 1, body=body)
        assert [outcome.value for outcome in await crew.cluster.outcomes()] == [1, 1]


async def test_at_a_founding_the_voters_are_established_before_any_other(
    autojump_clock, monkeypatch
):
    order, store = [], SavedState.store

    async def store_slowly(keeper, record):
        [host] = [host for host, team in crew.teams.items() if team._saved is keeper]
        await trio.sleep(0.1 if host < 2 else 0)
        order.extend([host] * record.established)
        await store(keeper, record)

    monkeypatch.setattr(SavedState, "store", store_slowly)
    async with open_crew(2, 1) as crew:
        crew.start(0, 1, 2, body=idle)
        assert (await crew.together(0, 1, 2)).number == 1
        await crew.stop(0)
    assert order[2:] == [2]
