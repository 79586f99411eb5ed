"""The first calls in a generation's mesh, which are steps 3 and 4 of the protocol in `safety`."""

import secrets
import time
from typing import Final

import attrs

from .._core import Mesh, records
from .agreement import Agreement
from .changes import Change
from .messages import Life, Proposal, Roster, read_offer, read_roster
from .safety import Keeper, Offer, judge

#: A group of its own, so that the user's calls are numbered as in any other mesh.
_GROUP: Final = "the team's hand-over"


class HandOver:
    """Carries the state from one generation to the next, and with it who was in the last."""

    def __init__(self, agreement: Agreement, keeper: Keeper) -> None:
        self._agreement, self._keeper = agreement, keeper
        self._roster = Roster()

    def note_departure(self, life: Life, reason: str) -> None:
        """Keep the first reason that is given for a member's going."""
        if life in self._agreement.members:
            self._roster.reasons.setdefault(life, reason)

    async def run(self, mesh: Mesh, proposal: Proposal) -> Change | None:
        """Give every member the newest state. Returns None, on all, if the mesh does not count."""
        agreement, keeper = self._agreement, self._keeper
        everyone = mesh.group(_GROUP, range(mesh.size))
        me = agreement.status
        is_voter = me.address in agreement.listed
        own = Offer(keeper.record, is_voter, _fresh_team(), me.began, agreement.recovered)
        said = await everyone.all_gather(records.dumps(own) + b"\n" + records.dumps(self._roster))
        try:
            offers = [read_offer(body.partition(b"\n")[0]) for body in said]
            verdict = judge(offers, proposal.number, len(agreement.listed), agreement.durable)
            if verdict is None:
                return None
            roster = read_roster(said[verdict.witness].partition(b"\n")[2])
        except records.WireError:
            return None

        held = [offer.record for offer in offers]
        await keeper.synchronize(everyone, verdict.source, held, verdict.record)
        agreement.take_state(verdict, roster.members)
        own_reasons, self._roster = self._roster.reasons, roster
        for life, reason in own_reasons.items():
            self.note_departure(life, reason)
        await everyone.barrier()
        if not verdict.record.established:
            # Voters go first. If only a member with no vote were established when the power failed,
            # it would look like the last copy of a team whose voters have all lost theirs.
            established = attrs.evolve(verdict.record, established=True)
            if is_voter:
                await keeper.store(established)
            await everyone.barrier()
            if not is_voter:
                await keeper.store(established)

        agreement.begin()
        self._roster = Roster(proposal.members)
        return Change.between(roster, proposal, verdict)


def _fresh_team() -> int:
    """An id that rises with the time, so that of two copies the later team's can be preferred."""
    return (time.time_ns() // 10**6 % 2**43) << 18 | secrets.randbits(18)
