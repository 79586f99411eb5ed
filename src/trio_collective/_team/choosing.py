"""Whom a leader puts in a generation.

This is policy, and has no I/O. A bad choice costs time and never safety, since `safety.judge`
has the last word inside the mesh. For the sake of progress, the members of a generation must all
reach each other. Whom a failed mesh blamed plays no part, because the two ends of a cut link blame
each other.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Final

from .messages import MAX_MEMBERS, MemberStatus
from .safety import majority_team, may_begin

#: Sets of voters that are tried. That is all there are, for up to 13 voters.
_MOST_TRIES: Final = 1000


def team_among(statuses: Iterable[MemberStatus], listed: Collection[str]) -> int | None:
    """The team that a majority of the listed voters remember, as far as these statuses show."""
    return majority_team([one.record for one in statuses if one.address in listed], len(listed))


def choose_needed(
    leader: MemberStatus, others: Sequence[MemberStatus], listed: Collection[str], *, durable: bool
) -> list[MemberStatus]:
    """Members that are just enough for a generation, or none. `others` has the preferred first."""
    voters = [one for one in others if one.address in listed]
    team = team_among([leader, *voters], listed)
    if team is None:
        return _choose_without_majority([leader, *voters], others, listed, durable)
    remembering = [one for one in voters if one.record.team == team]
    lacking = len(listed) // 2 + (leader.record.team != team)
    for some in itertools.islice(itertools.combinations(remembering, lacking), _MOST_TRIES):
        if _can_begin([leader, *some], listed, durable):
            return [leader, *some]
    return []


def _choose_without_majority(
    voters: list[MemberStatus],
    others: Sequence[MemberStatus],
    listed: Collection[str],
    durable: bool,
) -> list[MemberStatus]:
    """Every voter, and a holder of the newest copy that any of them hears of."""
    newest = max(one.newest for one in voters)
    for holder in [*voters, *others]:
        members = voters if holder.address in listed else [*voters, holder]
        if holder.copy >= newest and _can_begin(members, listed, durable):
            return members
    return []


def _can_begin(members: Sequence[MemberStatus], listed: Collection[str], durable: bool) -> bool:
    lives = {one.life for one in members}
    voters = [one.record for one in members if one.address in listed]
    return (
        len(members) <= MAX_MEMBERS
        and all(lives <= one.hears for one in members)
        and may_begin([one.record for one in members], voters, len(listed), durable)
    )


def choose_more(
    chosen: Sequence[MemberStatus], others: Iterable[MemberStatus]
) -> list[MemberStatus]:
    """Those of `others`, in turn, that reach all the chosen members and each other."""
    lives = {one.life for one in chosen}
    heard_by_all = frozenset.intersection(*(one.hears for one in chosen))
    more = []
    for one in others:
        fits = one.life in heard_by_all and lives <= one.hears
        if fits and one.life not in lives and len(lives) < MAX_MEMBERS:
            more.append(one)
            lives.add(one.life)
            heard_by_all &= one.hears
    return more
