"""What a member remembers of its team, and the rules that make a generation safe.

The protocol is Zab (Junqueira, Reed and Serafini, 2011), with a generation for an epoch. It
departs from Zab in three ways. A write goes to every member of the generation, where Zab waits
for a majority. Records are compared by all members, inside the mesh, and not by a leader. And a
voter may lose its record, after which it is not counted until it has been given the state again.

A generation begins in four steps:

1. Some member proposes members and a number. Safety does not depend on who, or on its choice.
2. A member takes part only if the number is above any that it has promised. It leaves its old
   mesh for good, stores the promise, and only then connects.
3. Once the mesh has formed, the members exchange their records, and each calls `judge`. The mesh
   counts only if it has a majority of the listed voters that remember the team. Any two such
   majorities share a voter, so no earlier generation can take another step, and some member here
   has everything that all the members of an earlier generation had.
4. Every member stores the source's state together with the new number, and passes a barrier.

This module has no I/O. A `Keeper` stores the record, in memory or on disk. A team in memory that
has no such majority goes on from the newest copy, once every voter is present. A *durable* team,
whose records are on disk, never does, and turns away a member that is established in another team.
"""

from collections.abc import Sequence
from typing import Protocol

import attrs

from .._core import Group


@attrs.frozen
class Record:
    """What one member remembers. The default is that of a member that remembers nothing."""

    #: Names one start of the team, or is 0. Only records of one team are compared.
    team: int = 0
    #: False while a founding may be unfinished, so that this copy may be replaced without loss.
    established: bool = False
    #: The highest generation number that this member has agreed to take part in.
    promised: int = 0
    #: The last generation whose starting state this member stored.
    synced: int = 0
    #: How far this copy has come. It is only compared between records with the same `synced`.
    position: int = 0

    @property
    def is_restored(self) -> bool:
        """Whether an operator has set this copy aside, for a new team to start from."""
        return self.team == 0 and self.synced > 0

    def belongs_elsewhere(self, team: int | None) -> bool:
        """Whether to join `team` would cost a copy that matters. None stands for a new team."""
        return self.team != team and (self.established or (self.is_restored and team is not None))


class Keeper(Protocol):
    """Holds one member's record, and the state that the record describes.

    Either method may be cancelled, and must then have changed everything or nothing. `record`
    must be settled by the time that the call ends. Any other error that is not the mesh's own
    failure ends this member alone.
    """

    @property
    def record(self) -> Record:
        """What is stored now. It is read often, and must not block."""

    async def store(self, record: Record) -> None:
        """Replace the record. Only `promised` or `established` differs from the present one."""

    async def synchronize(
        self, group: Group, source: int, records: Sequence[Record], record: Record
    ) -> None:
        """Make this member's state that of rank `source`, and store it with `record`, atomically.

        Every member calls this at once, and may make any calls on `group`, which has them all.
        `records` has what each rank held. A copy whose `team` is not the source's shares nothing
        with it, and neither does any copy if the source is not `established`. A source whose
        `synced` is 0 has no copy, and gives its initial state. A barrier follows.
        """


@attrs.frozen
class Offer:
    """What each member puts forward, inside a mesh that has formed."""

    record: Record
    is_voter: bool
    #: The id that it would give to a new team.
    fresh_team: int
    #: The last generation of its team that it knows to have begun.
    began: int = 0
    #: Its copy went through a recovery, in a generation that never began to say so.
    recovered: bool = False


@attrs.frozen
class Verdict:
    """How a mesh that counts is to begin."""

    #: The rank whose state every member takes, and what they all store with it.
    source: int
    record: Record
    #: Whether saves may have been lost, because a majority was missing or a copy is given up.
    recovered: bool
    #: The last generation that began, and a rank that knows who was in it.
    began: int
    witness: int


def may_promise(record: Record, number: int) -> bool:
    return number > record.promised


def majority_team(voters: Sequence[Record], listed: int) -> int | None:
    """The team that a majority of the `listed` voters remember, given the records of some."""
    teams = [record.team for record in voters]
    for record in voters:
        if record.established and 2 * teams.count(record.team) > listed:
            return record.team
    return None


def may_begin(
    records: Sequence[Record], voters: Sequence[Record], listed: int, durable: bool
) -> bool:
    """Whether members with these records, of which `voters` are some, make a generation."""
    team = majority_team(voters, listed)
    if team is None and len(voters) < listed:
        return False
    # A copy on disk is never given up, and nobody chooses between two that an operator restored.
    return not durable or not (
        any(record.belongs_elsewhere(team) for record in records)
        or sum(record.is_restored for record in records) > 1
    )


def judge(offers: Sequence[Offer], number: int, listed: int, durable: bool) -> Verdict | None:
    """How generation `number` begins with these members, or None if it may not."""
    records = [offer.record for offer in offers]
    voters = [offer.record for offer in offers if offer.is_voter]
    if not may_begin(records, voters, listed, durable):
        return None
    team = majority_team(voters, listed)
    given_up = [record.team for record in records if record.belongs_elsewhere(team)]
    # Without a majority, take the copy of the team that started last, whose id is the highest.
    wanted = max(given_up, default=None) if team is None else team
    ranks = [rank for rank, record in enumerate(records) if wanted in (None, record.team)]
    source = max(ranks, key=lambda rank: newness(records[rank]))
    witness = max(ranks, key=lambda rank: offers[rank].began)

    # Without a majority the team gets a new id, since a member that is absent may have used these
    # numbers. A first founding is not established until every voter has stored that id. A crash
    # would otherwise leave one voter established and the rest empty, as if they had lost theirs.
    new_team = max(offers[0].fresh_team, 1 + max(record.team for record in records))
    record = Record(team or new_team, wanted is not None, number, number, records[source].position)
    recovered = bool(given_up) or any(offer.recovered for offer in offers)
    return Verdict(source, record, recovered, offers[witness].began, witness)


def newness(record: Record) -> tuple[int, int]:
    """The generation comes first: a long copy from an old one has steps that were never agreed."""
    return record.synced, record.position
