"""What one member does after rare runs of failures."""

import marshal

import pytest

from trio_collective._replica.copy import Copy
from trio_collective._replica.log import Log
from trio_collective._replica.machine import Machine, pack_command

from . import history
from .model import CODEC, ModelDirectory


async def new_copy(changed=lambda: None):
    async def run(job):
        job()

    directory = ModelDirectory()
    log = Log(directory, run, directory.open(), {})
    copy = Copy(log, Machine([], history.apply, CODEC), 999, changed)
    await log.write(snapshot=copy.machine.snapshot())
    return copy


async def commit(copy, command):
    await copy.log.append(entry := pack_command(0, 1, marshal.dumps(command)))
    copy.apply(entry)


async def test_waiters_hear_of_a_command_before_it_is_settled():
    seen = []
    copy = await new_copy(lambda: seen.append(list(copy.state)))
    await commit(copy, "applied")
    assert seen == [["applied"]]


@pytest.mark.parametrize(
    ("command", "is_settled", "is_saved"),
    [("a", True, True), ("a", False, False), ("bad", True, False)],
)
async def test_a_leaver_saves_only_a_state_that_all_agreed_on(command, is_settled, is_saved):
    copy = await new_copy()
    await commit(copy, command)
    if is_settled:
        copy.log.settle()
    await copy.save()
    assert (copy.log.base == 1) == is_saved


async def test_a_snapshot_does_not_hide_that_a_command_raised_here_alone():
    copy = await new_copy()
    await commit(copy, "bad")
    elsewhere = Machine([], list.append, CODEC)
    elsewhere.restore(copy.log.snapshot, "the test")
    elsewhere.apply(*copy.log.entries_after(0), own_token=1)
    with pytest.raises(history.Refused):
        copy.take(elsewhere.snapshot())


async def test_going_back_shows_no_older_state_and_reuses_no_serial():
    copy = await new_copy()
    older = copy.machine.snapshot()
    of_an_earlier_start = pack_command(copy.log.token, 1, marshal.dumps("old"))
    copy.apply(of_an_earlier_start)
    copy.requests.acknowledge(copy.machine.serials)

    copy.take(older)
    assert copy.state == ["old"]
    submission = copy.requests.add(marshal.dumps("new"))
    copy.apply(of_an_earlier_start)
    assert submission.outcome is None
    copy.apply(copy.requests.unapplied(999))
    assert (copy.state, submission.outcome.value) == (["old", "new"], 1)
