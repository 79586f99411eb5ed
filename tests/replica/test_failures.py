"""The promises, one scenario at a time."""

import errno
import shutil
import types

import pytest
import trio

from trio_collective import HandshakeError, Pickle, ResultLost, Settings, causes
from trio_collective._replica import handover
from trio_collective._replica.directory import Directory

from . import history
from .history import Refused, old_apply
from .support import files_in, open_members, waits


async def expect(kind, call, *arguments):
    with pytest.raises(kind):
        await call(*arguments)


# Crashes, cuts and lost disks


async def test_a_majority_goes_on_after_a_power_cut_with_higher_numbers(autojump_clock):
    async with open_members() as members:
        await members[0].submit("kept")
        number = members[0].generation.number
        await members.crash(0, 1, 2)
        await members.join(1, 2, state=["not used"])
        assert members[1].state == members[2].state == ["kept"]
        assert members[1].generation.number > number


async def test_a_command_is_applied_once_at_whatever_moment_another_member_crashes(autojump_clock):
    async with open_members() as members:
        for n in range(12):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(members[0].submit, str(n))
                await trio.sleep(n * 0.0005)
                await members.crash(1)
            await members.join(1)
            await trio.sleep(2)
        assert members[1].state == [str(n) for n in range(12)]


async def test_a_member_that_is_cut_off_neither_reads_nor_writes_and_is_fenced_by_number(
    autojump_clock,
):
    async with open_members() as members:
        [old] = [rank for rank in range(3) if members[rank].is_leader]
        others, number = sorted({0, 1, 2} - {old}), members[old].generation.number
        members.network.partition(old, others)
        await members[others[0]].submit("elsewhere")
        [new] = [rank for rank in others if members[rank].is_leader]
        assert members[new].generation.number > number
        assert await waits(members[old].catch_up)
        assert not members[old].is_leader
        async with trio.open_nursery() as nursery:
            nursery.start_soon(members[old].submit, "late")
            await trio.sleep(100)
            assert await members.state(new) == ["elsewhere"]
            members.network.heal()
        assert await members.state(old) == ["elsewhere", "late"]


async def test_a_wiped_voter_does_not_count_until_it_has_the_state_again(autojump_clock, caplog):
    async with open_members() as members:
        await members.crash(2)
        await members[0].submit("only on 0 and 1")
        await members.crash(0, 1)
        members.wipe(1)
        members.start(1, 2)
        assert await waits(members.entered, 2, seconds=200)
        await members.join(0)
        await members.together(0, 1, 2)
        await members.crash(0)
        assert await members.state(1) == await members.state(2) == ["only on 0 and 1"]


async def test_with_most_disks_gone_a_replica_waits_and_names_the_way_on(autojump_clock, caplog):
    async with open_members() as members:
        await members[0].submit("kept")
        await members.crash(1, 2)
        members.wipe(1), members.wipe(2)
        members.start(1, 2)
        assert await waits(members[0].catch_up, seconds=200)
        assert members[0].state == ["kept"]
    assert "trio-collective recover" in caplog.text


@pytest.mark.parametrize("missed", [3, 60])
async def test_a_member_gets_only_what_it_missed_or_else_a_snapshot(
    autojump_clock, missed, monkeypatch
):
    sent, unpack, big = [], handover._unpack, ["x" * 20_000]
    monkeypatch.setattr("trio_collective._replica.log._LEAST_BYTES", 0)
    monkeypatch.setattr(handover, "_unpack", lambda parcel: sent.append(parcel) or unpack(parcel))
    async with open_members(state=big, settings=Settings(max_payload=4096)) as members:
        await members.leave(2)
        for n in range(missed):
            await members[0].submit(f"{n:0500}")
        sent.clear()
        await members.join(2)
        assert members[2].state == members[0].state and len(members[2].state) == 1 + missed
    assert sum(map(len, sent)) < 2000 if missed == 3 else sum(map(len, sent)) > 40_000


async def test_a_result_that_arrives_inside_a_snapshot_is_lost_but_applied(
    autojump_clock, small_logs
):
    async with open_members() as members, trio.open_nursery() as nursery:
        nursery.start_soon(expect, ResultLost, members[0].submit, "cut off")
        await trio.sleep(0.0016)  # The others have the command, and rank 0 cannot apply it yet.
        members.network.partition(0, [1, 2])
        for n in range(20):
            await members[1].submit(str(n))
        members.network.heal()
        assert (await members.state(0)).count("cut off") == 1


async def test_disk_and_restart_are_bounded_however_many_commands_there_were(
    autojump_clock, small_logs
):
    applied = []

    def overwrite(state, command):
        applied.append(command)
        state[:] = [command]

    async with open_members(1, voters=1, apply=overwrite) as members:
        for n in range(300):
            await members[0].submit(f"{n:01000}" if n < 298 else "short")
        await members.crash(0)
        assert sum(map(len, files_in(members.cluster.directory(0)).values())) < 50_000
        applied.clear()
        await members.join(0)
    assert len(applied) <= 3


# Commands that raise


async def test_a_command_that_raises_everywhere_raises_in_submit_and_never_runs_again(
    autojump_clock,
):
    async with open_members(apply=old_apply) as members:
        await expect(Refused, members[1].submit, "new")
        await members.crash(0, 1, 2)
        await members.join(0, 1, 2, apply=history.apply)
        assert await members[2].submit("next") == 1
        assert members[0].state == ["new!", "next"]


@pytest.mark.parametrize("old", [[0], [0, 1]])
async def test_members_on_which_alone_it_raises_end_and_can_be_mended(autojump_clock, old):
    async with open_members(start=False) as members:
        for rank in range(3):
            members.start(rank, apply=old_apply if rank in old else history.apply)
        await members.together(0, 1, 2)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(members[2].submit, "new")
            for rank in old:
                error = await members.ended(rank)
                assert isinstance(error, Refused)
                assert str(members.cluster.directory(rank)) in error.__notes__[0]
            await members.join(*old)
        assert [await members.state(rank) for rank in range(3)] == [["new"]] * 3


async def test_a_member_that_raises_something_else_than_the_others_ends(autojump_clock):
    def short_of_memory(state, command):
        raise MemoryError

    async with open_members(start=False) as members:
        members.start(0, apply=short_of_memory)
        members.start(1, 2)
        await members.together(0, 1, 2)
        await expect(Refused, members[1].submit, "bad")
        assert isinstance(await members.ended(0), MemoryError)


async def test_a_member_that_cannot_decode_a_command_ends_alone(autojump_clock):
    async with open_members(start=False, apply=list.append) as members:
        members.start(0)
        members.start(1, 2, settings=Settings(codec=Pickle(allow=[history.Call])))
        await members.together(0, 1, 2)
        await members[1].submit(history.Call("a new class", 0))
        assert "Call" in str(await members.ended(0))


@pytest.mark.parametrize("later", [[], ["later"]], ids=["last", "earlier"])
async def test_code_that_raises_for_an_acknowledged_command_ends_and_loses_nothing(
    autojump_clock, later
):
    async with open_members() as members:
        for command in ["new", *later]:
            await members[0].submit(command)
        for _ in range(0 if later else 20):  # Reads must not put off storing that it is settled.
            await members[1].catch_up()
            await trio.sleep(0.1)
        await members.crash(0, 1, 2)
        members.start(0, 1, 2, apply=old_apply)
        assert [type(await members.ended(rank)) for rank in range(3)] == [Refused] * 3
        await members.join(0, 1, 2)
        assert members[0].state == ["new", *later]


async def test_a_last_command_that_only_new_code_refuses_is_reported(autojump_clock, caplog):
    async with open_members() as members:
        await members[0].submit("new")
        await members.crash(0, 1, 2)
        await members.join(0, 1, 2, apply=old_apply)
        assert members[0].state == ["new!"]
    assert "`apply` raised for one of the log's last commands: Refused('new')" in caplog.text


async def test_after_leaving_upgraded_code_replays_nothing(autojump_clock):
    async with open_members() as members:
        await members[0].submit("new")
        await members.leave(0, 1, 2)
        await members.join(0, 1, 2, apply=old_apply)
        assert members[0].state == ["new"]


async def test_a_state_that_the_codec_refuses_ends_the_member_and_loses_nothing(autojump_clock):
    def keep_calls(state, command):
        state.append(history.Call(command, 0))

    async with open_members(1, voters=1, apply=keep_calls) as members:
        await members[0].submit("kept")
        with pytest.raises(AssertionError):
            await members.leave(0)
        assert "snapshot" in members.endings[0].__notes__[0]
        await members.join(0, settings=Settings(codec=Pickle(allow=[history.Call])))
        assert [call.command for call in members[0].state] == ["kept"]


async def test_a_snapshot_that_cannot_be_decoded_does_not_replace_the_log(autojump_clock):
    def decode(data):
        if (value := Pickle().decode(data)) == ["kept"]:
            raise ValueError("unreadable")
        return value

    codec = types.SimpleNamespace(encode=Pickle().encode, decode=decode)
    async with open_members(1, voters=1, settings=Settings(codec=codec)) as members:
        await members[0].submit("kept")
        with pytest.raises(AssertionError):
            await members.leave(0)
        assert "snapshot" in members.endings[0].__notes__[0]
        await members.join(0)
        assert members[0].state == ["kept"]


# Disks and directories


async def test_a_failed_write_ends_that_member_alone(autojump_clock, monkeypatch):
    def append(store, *arguments, real=Directory.append):
        if store.path == members.cluster.directory(1):
            store._writer().execute("PRAGMA max_page_count = 1")
        real(store, *arguments)

    async with open_members() as members:
        monkeypatch.setattr(Directory, "append", append)
        assert await members[0].submit("x" * 100_000) == 0
        error = await members.ended(1)
        assert error.errno == errno.ENOSPC
        assert str(members.cluster.directory(1) / "log.db") in str(error)


async def test_a_member_whose_write_is_stuck_is_dropped_and_then_returns(autojump_clock, caplog):
    async def run_late(run, job):
        await trio.sleep(stalls.pop() if stalls else 0)
        await run(job)

    stalls = []
    async with open_members(settings=Settings(liveness=10), around_disk=run_late) as members:
        stalls.append(100)
        began = trio.current_time()
        async with trio.open_nursery() as nursery:
            for rank in range(3):
                nursery.start_soon(members[rank].submit, f"stuck {rank}")
            await trio.sleep(15)
            assert sorted(len(members[rank].state) for rank in range(3)) == [0, 3, 3]
        assert 100 <= trio.current_time() - began < 120
        await members.together(0, 1, 2)
    assert "log.db has taken more than 10 s" in caplog.text


@pytest.mark.parametrize("key", ["address", "voters", "name"])
async def test_a_directory_of_another_member_is_refused_and_left_untouched(autojump_clock, key):
    async with open_members() as members:
        await members.crash(0, 1)
        directory = members.cluster.directory(1 if key == "address" else 0)
        before, changes = files_in(directory), {"voters": members.voters[:1], "name": "other"}
        members.start(0, directory=directory, **({key: changes[key]} if key in changes else {}))
        error = await members.ended(0)
        assert isinstance(error, ValueError)
        assert f"{directory} belongs to a member with {key}=" in str(error)
        assert files_in(directory) == before


async def test_voters_may_be_listed_in_another_order(autojump_clock):
    async with open_members() as members:
        await members.crash(0)
        await members.join(0, voters=members.voters[::-1])
        assert await members[0].submit("served") == 0


async def test_a_directory_of_another_team_is_refused_and_left_untouched(autojump_clock, tmp_path):
    async with open_members() as members:
        await members[0].submit("of the first team")
        await members.leave(0, 1, 2)
        stranger = shutil.copytree(members.cluster.directory(2), tmp_path / "first")
    async with open_members() as members:
        await members.crash(2)
        before = files_in(stranger)
        members.start(2, directory=stranger)
        error = await members.ended(2)
        assert [type(cause) for cause in causes(error)] == [HandshakeError]
        assert str(stranger) in error.__notes__[-1]
        assert files_in(stranger) == before
        assert await members[0].submit("unharmed") == 0
