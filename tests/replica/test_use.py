"""A replica's calls, while nothing fails."""

import logging
import pathlib

import pytest
import trio
import trio.testing

from trio_collective import CollectiveErrorGroup, NoQuorum, Settings, causes, open_replica
from trio_collective._replica import requests
from trio_collective._replica.directory import Directory
from trio_collective.testing import open_cluster

from . import history
from .support import open_members, waits


@pytest.fixture
def writes(monkeypatch):
    """Gets an item for each transaction, on any member."""
    marks, real = [], Directory._set_mark
    monkeypatch.setattr(Directory, "_set_mark", lambda *given: marks.append(real(*given)))
    return marks


async def test_submit_returns_what_apply_did_and_every_member_has_the_command(
    autojump_clock, caplog
):
    async with open_members(4) as members:
        assert [await members[rank].submit(f"from {rank}") for rank in range(4)] == [0, 1, 2, 3]
        for rank in range(4):
            assert members[rank].state == ["from 0", "from 1", "from 2", "from 3"]
        await members.leave(3)
        await members.together(0, 1, 2)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


async def test_the_kits_wait_connected_waits_until_every_block_is_entered(autojump_clock):
    async with open_members(start=False) as members:
        members.start(0, 1, 2)
        await members.cluster.wait_connected()
        assert [members[rank].state for rank in range(3)] == [[]] * 3


async def test_one_voter_is_a_team(autojump_clock):
    async with open_members(1, voters=1) as members:
        await members[0].submit("kept")
        await members.crash(0)
        await members.join(0)
        assert (members[0].state, members[0].is_leader) == (["kept"], True)


async def test_apply_gets_a_copy_of_the_command_and_changes_a_copy_of_the_state(autojump_clock):
    initial, command = [], ["mutable"]
    async with open_members(state=initial, apply=list.append) as members:
        await members[0].submit(command)
        command.clear()
        assert (members[0].state, members[1].state, initial) == ([["mutable"]], [["mutable"]], [])


async def test_members_that_differ_in_their_initial_state_all_take_one(autojump_clock, caplog):
    caplog.set_level(logging.INFO)
    async with open_members(start=False) as members:
        for rank in range(3):
            members.start(rank, state=[f"of {rank}"])
        await members.entered(0, 1, 2)
        assert members[0].state == members[1].state == members[2].state
    assert "no voter had any state" in caplog.text


async def test_tasks_share_rounds_and_writes(autojump_clock, writes):
    async with open_members() as members:
        writes.clear()
        async with trio.open_nursery() as nursery:
            for n in range(300):
                nursery.start_soon(members[n % 3].submit, str(n))
        assert sorted(map(int, members[0].state)) == list(range(300))
        assert 3 <= len(writes) <= 6


async def test_reading_writes_nothing(autojump_clock, writes):
    async with open_members() as members:
        await members[0].submit("one")
        await trio.sleep(10)
        writes.clear()
        assert [await members.state(rank) for rank in range(3)] == [["one"]] * 3
        await trio.sleep(100)
        assert writes == []


async def test_wait_until_looks_again_after_a_command_and_after_a_change_of_members(autojump_clock):
    async with open_members(4) as members, trio.open_nursery() as nursery:
        nursery.start_soon(members[1].submit, "awaited")
        await members[0].wait_until(lambda: "awaited" in members[0].state)
        nursery.start_soon(members.leave, 3)
        await members[0].wait_until(lambda: members[0].generation.left)
        assert members[0].generation.left == (members.cluster.address(3),)


async def test_a_refused_command_does_nothing(autojump_clock):
    async with open_members(settings=Settings(max_payload=5000)) as members:
        with pytest.raises(TypeError, match="object"):
            await members[0].submit(object())
        with pytest.raises(ValueError, match="a command may take 4,936 bytes"):
            await members[0].submit("x" * 5000)
        async with trio.open_nursery() as nursery:
            for letter in "abc":
                nursery.start_soon(members[0].submit, letter * 4900)
        assert sorted(await members.state(1)) == [letter * 4900 for letter in "abc"]


async def test_a_round_fits_the_member_with_the_least_max_payload(autojump_clock):
    async with open_members(start=False) as members:
        members.start(0)
        members.start(1, 2, settings=Settings(max_payload=4096))
        await members.together(0, 1, 2)
        number = members[0].generation.number
        async with trio.open_nursery() as nursery:
            for n in range(10):
                nursery.start_soon(members[0].submit, str(n) * 1000)
        assert members[0].generation.number == number


async def test_waiting_commands_are_bounded_and_keep_their_order(autojump_clock, monkeypatch):
    class Counting:
        encoded, decode = 0, staticmethod(Settings().codec.decode)

        def encode(self, value):
            self.encoded += 1
            return Settings().codec.encode(value)

    monkeypatch.setattr(requests, "MAX_BYTES", 10_000)
    commands, codec = [f"{n:01000}" for n in range(50)], Counting()
    async with open_members(settings=Settings(codec=codec)) as members:
        await members.crash(1, 2)
        codec.encoded = 0
        async with trio.open_nursery() as nursery:
            for command in commands:
                nursery.start_soon(members[0].submit, command)
                await trio.sleep(1)
            assert codec.encoded == 8
            members.start(1)
        assert members[0].state == commands


async def test_a_command_that_is_cancelled_before_it_is_sent_is_never_applied(autojump_clock):
    async with open_members() as members:
        await members.crash(1, 2)
        assert await waits(members[0].submit, "cancelled")
        await members.join(1)
        assert await members[0].submit("next") == 0


async def test_a_command_that_is_cancelled_at_any_moment_is_applied_at_most_once(autojump_clock):
    async with open_members() as members:
        for n in range(40):
            with trio.move_on_after(n * 0.0002):
                await members[0].submit(str(n))
        state = await members.state(1)
        assert state == sorted(set(state), key=int)
        assert "0" not in state and "39" in state


async def test_every_call_is_a_checkpoint(autojump_clock):
    async with open_members() as members:
        replica = members[0]
        for call in (
            replica.catch_up,
            lambda: replica.submit("a"),
            lambda: replica.wait_until(object),
        ):
            with trio.testing.assert_checkpoints():
                await call()


async def test_calls_that_outlast_the_block_raise(autojump_clock):
    async def expect_closed(call, *arguments):
        with pytest.raises(trio.ClosedResourceError):
            await call(*arguments)

    async with open_members() as members:
        await members.crash(1, 2)
        calls = [(members[0].submit, "a"), (members[0].catch_up,), (members[0].wait_until, bool)]
        async with trio.open_nursery() as nursery:
            for call in calls:
                nursery.start_soon(expect_closed, *call)
            await trio.sleep(1)
            began = trio.current_time()
            await members.leave(0)
        assert trio.current_time() - began < 2
        assert not members[0].is_leader
        for call in calls:
            await expect_closed(*call)


async def test_the_bodys_exception_comes_out_as_itself_and_the_directory_is_free(autojump_clock):
    async def main():
        where = cluster.address(0), [cluster.address(0)], cluster.directory(0)
        with pytest.raises(KeyError) as caught:
            async with open_replica(*where, state=[], apply=history.apply) as replica:
                await replica.submit("kept")
                raise (error := KeyError("mine"))
        assert caught.value is error
        async with open_replica(*where, state=[], apply=history.apply) as replica:
            assert replica.state == ["kept"]

    async with open_cluster(1) as cluster:
        cluster.start(main)


async def test_a_new_team_needs_every_voter_within_the_timeout(autojump_clock):
    async with open_members(start=False, timeout=20) as members:
        members.start(0, 1)
        error = await members.ended(0)
    assert isinstance(error, CollectiveErrorGroup)
    assert [type(cause) for cause in causes(error)] == [NoQuorum]


async def wrongly_async(*_):
    pass


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"apply": wrongly_async}, TypeError, "apply must be a plain function"),
        ({"apply": None}, TypeError, "apply must be a plain function"),
        ({"state": object()}, TypeError, "object"),
        ({"directory": ""}, ValueError, "directory is empty"),
        ({"directory": None}, TypeError, "directory must be a path"),
        ({"directory": __file__}, OSError, "test_use.py"),
        ({"voters": "rank0:1"}, TypeError, "voters must be a list"),
    ],
)
async def test_a_bad_argument_is_named_and_leaves_no_files(autojump_clock, options, kind, words):
    async with open_members(start=False) as members:
        members.start(0, **options)
        error = await members.ended(0)
        assert list(members.cluster.directory(0).iterdir()) == []
    assert isinstance(error, kind) and words in str(error)


@pytest.mark.parametrize("predicate", [True, wrongly_async])
async def test_a_predicate_must_be_a_plain_function(autojump_clock, predicate):
    async with open_members(1, voters=1) as members:
        with pytest.raises(TypeError, match="predicate must be a plain function"):
            await members[0].wait_until(predicate)


async def test_a_tilde_in_the_directory_is_the_home(autojump_clock, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    async with open_members(1, voters=1, directory="~/state/jobs"):
        assert pathlib.Path(tmp_path, "state", "jobs", "log.db").exists()  # noqa: ASYNC240
