"""The promises hold in both simulators, and the oracle notices when a safeguard is taken away."""

import re
from collections import Counter

import pytest

from trio_collective._team.agreement import Agreement
from trio_collective._team.messages import INSIDE, Plan, Status

from . import model, stack
from .oracle import Broken
from .story import STAGES


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 900), marks=pytest.mark.long)], ids=str
)
def test_the_agreement_keeps_every_promise(seeds):
    seen = sum(map(model.run_seed, seeds), Counter())
    aimed = [f"aimed at one that {stage}" for stage in (*STAGES, "offered to found")]
    assert [what for what in (*aimed, "one-way cuts", "lost quorums") if not seen[what]] == []


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 16))]
)
def test_real_members_keep_every_promise(seed):
    assert stack.run_seed(seed)["request_stop"] == 1


def test_a_mesh_is_not_waited_for_once_a_member_has_turned_to_another_founding():
    me, voter = "other:1#t", "voter:1#t"
    agreement = Agreement(me, ["voter:1"])
    agreement.update(founding="first", plan=Plan(3, (me, voter)), phase=INSIDE)
    agreement.heard[voter] = Status(voter, "first")
    assert agreement.absent() == []
    agreement.heard[voter] = Status(voter, "second", Plan(1, (voter,)), INSIDE)
    assert agreement.absent() == [voter]


def quorum_of_those_heard(self, lives):
    reached = [voter for voter in self.voters if self._status_of(voter) is not None]
    return 2 * sum(voter in lives for voter in reached) > len(reached)


#: For each safeguard: what takes it away, what the oracle then finds, and a seed to look from.
SAFEGUARDS = {
    "Paxos takes the earlier value": (
        (Agreement, "_earlier_value", lambda self, promises: None),
        "two memberships",
        0,
    ),
    "a token for each start": (
        (model.Model, "new_life", lambda self, address: f"{address}#0"),
        "two memberships|a lost save",
        4,
    ),
    "a member holds the state": (
        (Agreement, "_holders", lambda self, ready, floor: [one.life for one in ready]),
        "a lost save",
        21,
    ),
    "a leaver waits until the others know": (
        (Agreement, "_others_know_of_leaving", lambda self: True),
        "a stranded member",
        124,
    ),
    "only listed voters vote": (
        (Agreement, "_voters_among", lambda self, members: tuple(members)),
        "two live teams",
        47,
    ),
    "a refused connection is no proof of death": (
        (Agreement, "_is_quorum", quorum_of_those_heard),
        "two memberships",
        0,
    ),
    "admit only who reaches everyone": (
        (Agreement, "_reaches_all", lambda self, life, others: True),
        "endless generations",
        38,
    ),
}


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_the_oracle_fails_without(safeguard, monkeypatch):
    removal, finding, first = SAFEGUARDS[safeguard]
    monkeypatch.setattr(*removal)
    assert any(re.match(finding, broken_by(seed)) for seed in range(first, first + 2000))


def broken_by(seed):
    try:
        model.run_seed(seed)
    except Broken as broken:
        return str(broken)
    return ""
