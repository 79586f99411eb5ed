"""Decisions that the simulators do not reach: a full team, and directories that do not belong."""

import pytest

from trio_collective._team.agreement import Agreement
from trio_collective._team.explaining import explain_wait
from trio_collective._team.messages import MAX_MEMBERS, WAITING, MemberStatus
from trio_collective._team.safety import Offer, Record, judge

OURS, THEIRS = Record(5, True, 3, 3, 10), Record(6, True, 9, 9, 99)
RESTORED, EMPTY = Record(0, False, 2**32, 2**32, 7), Record()


def leader_among(records, voters):
    """The agreement of the first of these members, which all wait, reach each other and follow."""
    lives = [f"host:{port + 1}#t" for port in range(len(records))]
    listed = [life.partition("#")[0] for life in lives[:voters]]
    leader = Agreement(lives[0], listed, records[0], durable=True)
    leader.update(phase=WAITING, port=1)
    for life, record in zip(lives[1:], records[1:], strict=True):
        leader.hear(
            MemberStatus(life, WAITING, record, reach=tuple(lives), port=1, leader=lives[0])
        )
    leader.step(0)
    return leader


def test_a_full_team_admits_nobody_and_does_not_stop_for_them():
    leader = leader_among([OURS] + [EMPTY] * MAX_MEMBERS, voters=1)
    assert len(leader.status.proposal.members) == MAX_MEMBERS
    leader.accept(*leader.invitation())
    leader.begin()
    leader.step(1)
    assert not leader.wants_change


@pytest.mark.parametrize("foreign", [THEIRS, RESTORED], ids=["another team's", "restored"])
def test_a_directory_that_does_not_belong_is_never_invited(foreign):
    assert len(leader_among([OURS, OURS, foreign], voters=3).status.proposal.members) == 2
    stranger = leader_among([foreign, OURS, OURS], voters=3)
    assert stranger.is_foreign()
    assert (stranger.status.proposal, stranger.invitation()) == (None, None)
    offers = [Offer(record, True, 1) for record in (OURS, OURS, foreign)]
    assert judge(offers, 2**33, 3, durable=True) is None


@pytest.mark.parametrize(
    ("records", "advice"),
    [
        ([OURS, EMPTY, EMPTY], "trio-collective recover"),
        ([EMPTY, EMPTY, EMPTY, OURS], "trio-collective recover"),
        ([RESTORED, EMPTY, OURS], "trio-collective recover"),
        ([RESTORED, RESTORED, EMPTY], "keep one, and empty the rest"),
    ],
)
def test_a_team_on_disk_never_recovers_by_itself_and_says_what_to_do(records, advice):
    leader = leader_among(records, voters=3)
    assert leader.status.proposal is None
    assert advice in "\n".join(explain_wait(leader, []).__notes__)


def test_a_restored_directory_is_the_source_of_a_new_team():
    assert leader_among([EMPTY, RESTORED, EMPTY], voters=3).status.proposal.number == 2**32 + 1
    offers = [Offer(record, True, 8) for record in (EMPTY, RESTORED, EMPTY)]
    verdict = judge(offers, 2**32 + 1, 3, durable=True)
    assert (verdict.source, verdict.record) == (1, Record(8, False, 2**32 + 1, 2**32 + 1, 7))


def test_two_voters_never_follow_each_other_after_a_recovery_that_failed_half_way():
    lives, listed = ("a:1#t", "b:1#t"), ["a:1", "b:1"]
    old, new = (Agreement(life, listed, EMPTY, durable=False) for life in lives)
    old.update(record=OURS, began=3, since=(1, 0))
    new.update(record=Record(6, True, 4, 4), began=3, since=(4, 1))
    old.members = new.members = frozenset(lives[:1])
    for _ in range(4):
        for one, other in [(old, new), (new, old)]:
            one.update(phase=WAITING, port=1)
            one.hear(other.status)
            one.step(0)
    assert old.status.leader == new.status.leader != ""
