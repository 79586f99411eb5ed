"""A member that must go back to another's older snapshot, which takes a rare run of failures."""

import marshal

from trio_collective._replica.copy import Copy
from trio_collective._replica.log import Log
from trio_collective._replica.machine import Machine, pack_command

from . import history
from .model import CODEC, ModelDirectory


async def test_going_back_shows_no_older_state_and_reuses_no_serial():
    async def run(job):
        job()

    directory = ModelDirectory()
    copy = Copy(Log(directory, run, directory.open(), {}), Machine([], history.apply, CODEC), 999)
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
