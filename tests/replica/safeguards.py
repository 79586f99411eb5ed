"""Each safeguard of the protocol, and an edit to the source that removes it.

`python -m tests.replica.safeguards` says how soon the simulator misses each.
"""

import contextlib
import inspect
import textwrap

from trio_collective._replica import handover, rounds
from trio_collective._replica.copy import Copy
from trio_collective._replica.handover import LogKeeper
from trio_collective._replica.requests import Requests
from trio_collective._team import safety

from . import model

EDITS = {
    "the promise on disk": (
        LogKeeper.store,
        "await self.copy.log.write(record=record)",
        "self.copy.log._record = record\n"
        "    if record.promised == record.synced: await self.copy.log.write()",
    ),
    "a promise above the last": (safety.may_promise, "number > ", "number >= "),
    "no vote after a wipe": (
        safety.majority_team,
        "2 * teams.count(record.team) > listed",
        "2 * len(voters) > listed",
    ),
    "generation before length": (
        safety.newness,
        "record.synced, record.position",
        "0, record.position",
    ),
    "a founding in two steps": (safety.judge, "wanted is not None, number", "True, number"),
    "one transaction for log and number": (
        LogKeeper.synchronize,
        "    start, snapshot = starts",
        "    await log.write(record=record); start, snapshot = starts",
    ),
    "dropping an entry that was not committed": (
        handover._start,
        "return member.applied if",
        "return max(member.applied, min(member.settled + 1, source.applied)) if",
    ),
    "storing before the barrier": (
        rounds.make_rounds,
        "await log.append(entry)\n            await world.barrier()",
        "await world.barrier()\n            await log.append(entry)",
    ),
    "the barrier before applying": (rounds.make_rounds, "await world.barrier()", "pass"),
    "replaying only what is settled": (Copy.load, "self.log.settled", "self.log.position"),
    "two rounds for a read": (rounds.make_rounds, "confirmed = earlier_reads", "confirmed = reads"),
    "knowing own commands in a snapshot": (
        Requests.note_snapshot,
        "serials.get(self.token, 0)",
        "0",
    ),
    "serials that go on after a restart": (Requests.acknowledge, "serials.get(self.token, 0)", "0"),
    "agreeing before acknowledging": (
        rounds.make_rounds,
        "copy.apply(entry)",
        "copy.apply(entry); requests.acknowledge(machine.serials)",
    ),
    "comparing what raised": (rounds.make_rounds, "head.lineage != own.lineage", "False"),
    "a snapshot after a command that raised": (
        rounds._save_together,
        "await copy.log.write(snapshot=snapshot, settled=snapshot.position)",
        "pass",
    ),
    "the barrier after that snapshot": (rounds._save_together, "await world.barrier()", "pass"),
    "comparing lineages at a hand-over": (
        handover._start,
        "member.lineage == source.lineage and",
        "",
    ),
    "forgetting outcomes of another lineage": (
        Copy.take,
        "outcomes_stand=agrees",
        "outcomes_stand=True",
    ),
    "showing no older state": (Copy._show, ">= self._shown_position", ">= 0"),
    "ending when a settled command raises": (
        Copy._check_settled,
        "if self.machine.errors",
        "if False",
    ),
}


@contextlib.contextmanager
def without(safeguard):
    function, old, new = EDITS[safeguard]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{function.__qualname__} no longer has {old!r} once"
    edited = {}
    exec(source.replace(old, new), function.__globals__, edited)
    original, function.__code__ = function.__code__, edited[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = original


def first_failure(safeguard, seeds):
    """The first seed that fails without this safeguard, with its error, or None."""
    found = None
    with without(safeguard):
        for seed in seeds:
            try:
                model.run_seeds([seed])
            except Exception as error:
                found = seed, error
                break
    model.run_seeds(found[:1] if found else [])  # With the safeguard, that seed must pass.
    return found


if __name__ == "__main__":
    for name in EDITS:
        seed, error = first_failure(name, range(20_000)) or ("none", None)
        print(f"without {name}: seed {seed}, {repr(error)[:120]}", flush=True)
