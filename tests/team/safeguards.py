"""Each safeguard of the protocol, and a way to take it out."""

import contextlib
import re
from unittest import mock

import attrs

from trio_collective._team import agreement, choosing, records
from trio_collective._team.agreement import Agreement

from . import model
from .oracle import Broken

judge, majority_team = records.judge, records.majority_team


def counting_with(replacement):
    return [(module, "majority_team", replacement) for module in (records, choosing)]


def majority_of_those_present(voters, listed):
    return majority_team(voters, len(voters))


def majority_with_those_that_forgot(voters, listed):
    teams = [record.team for record in voters if record.established]
    return max(teams) if teams and 2 * len(voters) > listed else None


def judging_with(change):
    """Alter each verdict, given the offers that led to it."""

    def altered(offers, *arguments):
        verdict = judge(offers, *arguments)
        return verdict and attrs.evolve(verdict, **change(verdict, offers))

    return [(records, "judge", altered)]


def established_at_once(verdict, offers):
    return {"record": attrs.evolve(verdict.record, established=True)}


def under_the_old_id(verdict, offers):
    old = offers[verdict.source].record
    return {"record": attrs.evolve(verdict.record, team=old.team)} if old.established else {}


def judge_with_no_memory(offers, *arguments):
    return judge([attrs.evolve(offer, recovered=False) for offer in offers], *arguments)


def store_in_two_writes(self, process, record, state, then):
    self.write(process, record, process.keeper.state, lambda: self.write(process, record, state, then))


#: For each safeguard: what takes it out, what the oracle then finds, and a seed that shows it.
SAFEGUARDS = {
    "a majority of all the listed voters": (
        counting_with(majority_of_those_present),
        "a minority went on",
        0,
    ),
    "no vote for a voter that forgot": (
        counting_with(majority_with_those_that_forgot),
        "a lost save|two memberships",
        0,
    ),
    "the promise on disk": (
        [(model.DiskModel, "store_promise", lambda self, process, number, then: then())],
        "a lost save|two memberships|two states",
        0,
    ),
    "generation before length": (
        [(records, "newness", lambda record: record.position)],
        "a lost save",
        0,
    ),
    "one write for state and number": (
        [(model.DiskModel, "store_state", store_in_two_writes)],
        "a lost save",
        0,
    ),
    "every voter has the id before any is established": (
        judging_with(established_at_once),
        "a stranded member",
        0,
    ),
    "a new id after a recovery": (
        judging_with(under_the_old_id),
        "a lost save|two memberships",
        0,
    ),
    "a recovery is reported": (
        judging_with(lambda verdict, offers: {"recovered": False}),
        "a lost save",
        0,
    ),
    "even if its own generation never begins": (
        [(records, "judge", judge_with_no_memory)],
        "a lost save",
        0,
    ),
    "a wait for members with no vote": ([(agreement, "GATHERING_TIME", 0)], "a lost save", 0),
    "admit only who reaches everyone": (
        [(agreement, "choose_more", lambda chosen, others: [o for o in others if o not in chosen])],
        "endless generations",
        0,
    ),
    "a failing newcomer is put off": (
        [(Agreement, "_less_suspects", lambda self, others: others)],
        "a stalled team|endless generations",
        0,
    ),
    "a newcomer has a time limit": (
        [(agreement, "JOINING_TIME", 1000)],
        "a stalled team",
        0,
    ),
    "a stop is passed on before its member goes": (
        [(Agreement, "may_go", lambda self: self.status.ending or self.status.leaving)],
        "a stop that was missed",
        0,
    ),
}


def seeds_that_fail_without(safeguard, seeds):
    removals, finding, _ = SAFEGUARDS[safeguard]
    with contextlib.ExitStack() as stack:
        for removal in removals:
            stack.enter_context(mock.patch.object(*removal))
        for seed in seeds:
            try:
                model.run_seed(seed)
            except Broken as broken:
                if re.match(finding, str(broken)):
                    yield seed
            except AssertionError:
                pass
