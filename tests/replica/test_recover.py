"""`trio-collective recover`, and the directories that releases have written."""

import itertools
import shutil
import types
from pathlib import Path

import pytest

from trio_collective._cli import main

from . import history
from .support import back_up, files_in, open_members, waits


async def test_the_last_disk_starts_a_new_team_with_higher_numbers(autojump_clock, capsys):
    async with open_members() as members:
        await members[0].submit("kept")
        await members.crash(2)
        for _ in range(3):
            await members.crash(1)
            await members.join(1)
        number = members[0].generation.number
        await members.crash(0, 1)
        members.wipe(0), members.wipe(1)
        assert main(["recover", str(members.cluster.directory(2))]) == 0
        await members.join(0, 1, 2, state=["not used"])
        assert await members[0].submit("next") == 1
        assert members[1].state == ["kept", "next"]
        assert members[0].generation.number > number
    assert "every other member with an empty one" in capsys.readouterr().out


async def test_a_backup_of_a_running_member_starts_teams_anywhere(autojump_clock, tmp_path):
    async with open_members() as members:
        await members[0].submit("backed up")
        back_up(members.cluster.directory(1), tmp_path / "backup")
        await members[0].submit("too late")
        number = members[0].generation.number
    for attempt in ("first", "second"):
        restored = shutil.copytree(tmp_path / "backup", tmp_path / attempt)
        assert main(["recover", str(restored / "log.db")]) == 0
        async with open_members(2, voters=2, start=False, name=attempt) as members:
            members.start(0, directory=restored)
            await members.join(1)
            assert members[1].state == ["backed up"]
            assert number < (number := members[1].generation.number)


async def test_numbers_rise_through_a_restore_drill(autojump_clock, tmp_path, monkeypatch):
    """A backup is restored, then one of that team twice, and then the first again."""
    minutes = itertools.count(30_000_000)
    clock = types.SimpleNamespace(time_ns=lambda: next(minutes) * 60 * 10**9)
    monkeypatch.setattr("trio_collective._replica.log.time", clock)
    async with open_members(1, voters=1) as members:
        back_up(members.cluster.directory(0), tmp_path / "backup 0")
        numbers = [members[0].generation.number]
    for n, source in enumerate([0, 1, 1, 0], 1):
        restored = shutil.copytree(tmp_path / f"backup {source}", tmp_path / f"team {n}")
        assert main(["recover", str(restored)]) == 0
        async with open_members(1, voters=1, directory=restored) as members:
            back_up(restored, tmp_path / f"backup {n}")
            numbers.append(members[0].generation.number)
    assert numbers == sorted(set(numbers))


async def test_a_backup_over_a_members_log_gets_the_right_advice(autojump_clock, tmp_path, capsys):
    async with open_members(1, voters=1) as members:
        directory = members.cluster.directory(0)
        back_up(directory, tmp_path)
        await members[0].submit("later")
        await members.leave(0)
        shutil.copy(tmp_path / "log.db", directory)
        assert main(["recover", str(directory)]) == 1
    assert "Put a backup alone in an empty directory" in capsys.readouterr().err


async def test_a_recovered_copy_is_not_given_up_to_the_old_team(autojump_clock):
    async with open_members() as members:
        await members.crash(0)
        assert main(["recover", str(members.cluster.directory(0))]) == 0
        before = files_in(members.cluster.directory(0))
        members.start(0)
        assert await members.ended(0) is not None
        assert files_in(members.cluster.directory(0)) == before
        assert await members[1].submit("unharmed") == 0


async def test_two_recovered_copies_start_no_team(autojump_clock, caplog):
    async with open_members() as members:
        await members.crash(0, 1, 2)
        members.wipe(2)
        assert [main(["recover", str(members.cluster.directory(n))]) for n in (0, 1)] == [0, 0]
        members.start(0, 1, 2)
        assert await waits(members.entered, 2, seconds=100)
    assert "recover" in caplog.text


async def test_it_refuses_a_directory_that_is_in_use_missing_or_without_state(
    autojump_clock, tmp_path, capsys
):
    async with open_members(1, voters=1) as members:
        assert main(["recover", str(members.cluster.directory(0))]) == 1
        assert "is in use" in capsys.readouterr().err
    assert main(["recover", str(tmp_path / "typo")]) == 1
    assert "is no replica's directory" in capsys.readouterr().err
    assert files_in(tmp_path) == {}
    (tmp_path / "log.db").touch()
    assert main(["recover", str(tmp_path)]) == 1
    assert "holds no state" in capsys.readouterr().err


SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize("recovered", [False, True])
@pytest.mark.parametrize("sample", ["format-1"])
async def test_a_directory_that_a_release_wrote_opens_whole(
    autojump_clock, sample, recovered, tmp_path
):
    """The sample is of a lone voter that was killed. It must never be made again."""
    directory = shutil.copytree(SAMPLES / sample, tmp_path / sample)
    if recovered:
        assert main(["recover", str(directory)]) == 0
    async with open_members(1, voters=1, directory=directory, name="sample") as members:
        assert members[0].state == ["initial", "first", "bad!", "second", "third"]
        assert members[0].generation.number > 1
        assert await members[0].submit("next") == 5
        with pytest.raises(history.Refused):
            await members[0].submit("bad again")
