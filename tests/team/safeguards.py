"""Each safeguard of the protocol, and a way to take it out."""

import re
from unittest import mock

import attrs

from trio_collective._team import agreement, newcomers, safety
from trio_collective._team.agreement import Agreement

from . import model, walk
from .oracle import Broken

judge, majority_team = safety.judge, safety.majority_team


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

    return safety, "judge", altered


def established_at_once(verdict, offers):
    return {"record": attrs.evolve(verdict.record, established=True)}


def under_the_old_id(verdict, offers):
    old = offers[verdict.source].record
    return {"record": attrs.evolve(verdict.record, team=old.team)} if old.established else {}


def judge_with_no_memory(offers, *arguments):
    return judge([attrs.evolve(offer, recovered=False) for offer in offers], *arguments)


def admit_everyone(chosen, others):
    return [one for one in others if one not in chosen]


def store_in_two_writes(self, keeper, record, state):
    keeper.record = record
    yield
    keeper.state = state


#: For each safeguard: its simulator, what takes it out, what is then found, and the first seed.
SAFEGUARDS = {
    "a majority of all the listed voters": (
        walk,
        (safety, "majority_team", majority_of_those_present),
        "a minority went on",
        5,
    ),
    "no vote for a voter that forgot": (
        walk,
        (safety, "majority_team", majority_with_those_that_forgot),
        "a lost save",
        161,
    ),
    "a number above every promise": (
        walk,
        (safety, "may_promise", lambda record, number: True),
        "two memberships",
        10,
    ),
    "the promise on disk": (
        walk,
        (walk.Walk, "store_promise", lambda *_: None),
        "a lost save|two memberships",
        2810,
    ),
    "generation before length": (
        walk,
        (safety, "newness", lambda record: record.position),
        "a lost save",
        904,
    ),
    "one write for state and number": (
        walk,
        (walk.Walk, "store_state", store_in_two_writes),
        "a lost save",
        5,
    ),
    "a new id after a recovery": (
        walk,
        judging_with(under_the_old_id),
        "a lost save|two memberships",
        161,
    ),
    "a recovery is reported": (
        walk,
        judging_with(lambda verdict, offers: {"recovered": False}),
        "a lost save",
        619,
    ),
    "and by the next generation if its own never begins": (
        walk,
        (safety, "judge", judge_with_no_memory),
        "a lost save",
        1580,
    ),
    "every voter has the id before any is established": (
        model,
        judging_with(established_at_once),
        "a stranded member",
        96,
    ),
    "a wait for members with no vote": (model, (agreement, "GATHERING_TIME", 0), "a lost save", 59),
    "admit only who reaches everyone": (
        model,
        (agreement, "choose_more", admit_everyone),
        "endless generations",
        52,
    ),
    "a failing newcomer is put off": (
        model,
        (Agreement, "_less_suspects", lambda self, others: others),
        "a stalled team|endless",
        28,
    ),
    "a newcomer has a time limit": (model, (newcomers, "JOINING_TIME", 1000), "a stalled team", 28),
}


def first_seed_that_fails_without(safeguard, count):
    simulator, removal, finding, first = SAFEGUARDS[safeguard]
    with mock.patch.object(*removal):
        for seed in range(first, first + count):
            try:
                simulator.run_seed(seed)
            except Broken as broken:
                if re.match(finding, str(broken)):
                    return seed
    return None
