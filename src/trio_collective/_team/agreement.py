"""How members come to try the same generation, and how their loops end. It has no I/O.

Each member publishes one `MemberStatus`, and hears the latest of every member that it can reach.
What it hears may be stale and may skip statuses, but never goes backwards. `step` works out this
member's own status from those, and from the time.

A voter that reaches enough members for a generation says that it is able, and everyone follows the
oldest able voter that it hears. That leader proposes members and a number, once they all wait and
follow it, and withdraws the proposal if one of them goes. Two leaders may propose at once. That
only wastes a number, since safety rests on the rules in `safety`, and not on anything here.

A slow member of the last generation is waited for, because slow is not dead. A newcomer is not:
one that holds up a proposal is put off for a while, and for longer each time.
"""

import math
from collections.abc import Sequence
from typing import Any, Final

import attrs

from .choosing import choose_more, choose_needed, team_among
from .messages import (
    FINISHED,
    GONE,
    INSIDE,
    OUTSIDE,
    STOPPED,
    WAITING,
    Life,
    MemberStatus,
    Proposal,
    address_of,
)
from .newcomers import Suspects
from .safety import Record, Verdict, may_promise

#: Seconds for which a team in memory waits before it goes on without a majority. Members with no
#: vote may hold the state, and they dial a restarted voter again within half a second.
GATHERING_TIME: Final = 0.7
#: Seconds for which a status that nobody waits for is held back, to go with the next.
UNHURRIED: Final = 0.25


def delay_for(known: MemberStatus, status: MemberStatus, listener: Life) -> float:
    """How long the change from `known` to `status` may take to move `listener`.

    Only speed depends on this. A regroup goes through the leader, and so costs a few messages for
    each member, where it would otherwise cost a few for each pair.
    """
    has_begun = known.proposal is not None and known.proposal.number <= status.began
    proposes = known.proposal != status.proposal and not (has_begun and status.proposal is None)
    has_met = listener in status.hears and listener not in known.hears
    reaches_more = len(status.reach) > len(known.reach)
    is_for_leader = listener == status.leader and (status.phase == WAITING or reaches_more)
    if proposes or has_met or is_for_leader or _news(known) != _news(status):
        return 0
    # While members come, who reaches whom decides who can lead.
    return UNHURRIED / 10 if reaches_more or not status.leader else UNHURRIED


def _news(one: MemberStatus) -> object:
    ending = one.ending and (one.ending, one.entering)
    return one.able, one.is_willing, one.phase == GONE, one.since, one.blamed, ending


def _precedence(one: MemberStatus) -> tuple[object, ...]:
    """Orders the able voters by what each says itself, or two could follow each other for ever."""
    return one.since or (math.inf, 0), one.address


class Agreement:
    """One member's part. Tell it what has happened, call `step`, and publish `status`."""

    def __init__(self, life: Life, listed: Sequence[str], record: Record, *, durable: bool) -> None:
        self.life, self.durable = life, durable
        #: The place of each voter's address in this member's list.
        self.listed = {address: place for place, address in enumerate(listed)}
        self.status = MemberStatus(life, record=attrs.evolve(record, position=0))
        self.heard: dict[Life, MemberStatus] = {}
        #: The members of the generation that `status.began` names.
        self.members: frozenset[Life] = frozenset()
        #: Whether this member's copy went through a recovery that no generation has told it of.
        self.recovered = False
        #: The proposal that this member is inside, and whether its mesh has formed.
        self.accepted: Proposal | None = None
        self.has_formed = False
        #: Whether a running generation should be asked to stop.
        self.wants_change = False
        #: When `step` is due again, even if nothing has happened.
        self.wake_at = math.inf
        self._now = self._proposed_at = 0.0
        self._gathered_at = math.inf
        #: The latest generation that anyone knows to have begun, with its team.
        self._latest = (0, 0)
        #: Those that were heard while both their loop and this one's ran. Any other belongs to an
        #: earlier or a later team at the same address, whose ending is no concern of this one.
        self._met: set[Life] = set()
        #: The addresses that have said that the team ends.
        self._ending_at: set[str] = set()
        #: Those that have taken the blame for the last mesh. They may have gone since.
        self.blamed: set[Life] = set()
        #: The addresses in this leader's proposal that are new, and that it could do without.
        self._newcomers: list[str] = []
        self._suspects = Suspects()

    # What has happened

    def update(self, **changes: Any) -> None:
        """Change the status. It stays the same object if nothing differs."""
        for name, value in changes.items():
            if getattr(self.status, name) != value:
                self.status = attrs.evolve(self.status, **changes)
                return

    def hear(self, other: MemberStatus) -> None:
        self.heard[other.life] = other
        if GONE not in (other.phase, self.status.phase):
            self._met.add(other.life)
        if other.ending and other.life in self._met:
            self._ending_at.add(other.address)
            self.update(ending=STOPPED if self.status.ending == STOPPED else other.ending)
        if other.blamed and other.blamed == self.status.record.promised:
            self.blamed.add(other.life)

    def lose(self, life: Life) -> None:
        self.heard.pop(life, None)
        self._met.discard(life)

    def ask_to_leave(self) -> None:
        """Say that this member leaves, unless it must first stay for one more generation.

        It must if its user is entering one, or if others could take a state that only it holds.
        When the team ends, it goes with the rest, some of whom may need it for a last generation.
        """
        me, others = self.status, [one for one in self.heard.values() if one.is_willing]
        is_held = any(one.life in self.members or one.copy >= me.copy for one in others)
        holds_the_only_copy = others and me.leader and not (is_held or self.durable)
        if not (me.entering or me.ending or holds_the_only_copy):
            self.update(leaving=True)

    def accept(self, proposer: Life, proposal: Proposal) -> None:
        """Take up an invitation. The promise must be stored before this member connects."""
        self.accepted, self.has_formed = proposal, False
        self.blamed.clear()
        record = attrs.evolve(self.status.record, promised=proposal.number)
        self.update(phase=INSIDE, record=record, proposer=proposer, finished=False)

    def take_state(self, verdict: Verdict, members: Sequence[Life]) -> None:
        """Note that the state is stored. `members` are those of the verdict's last generation."""
        assert self.accepted is not None
        self.members, self.recovered = frozenset(members), verdict.recovered
        self.update(record=attrs.evolve(verdict.record, position=0), began=verdict.began)
        if self.life not in self.members or self.status.since is None:
            self.update(since=(self.accepted.number, self.accepted.members.index(self.life)))

    def begin(self) -> None:
        assert self.accepted is not None
        self.members, self.recovered = frozenset(self.accepted.members), False
        record = attrs.evolve(self.status.record, established=True)
        self.update(record=record, began=self.accepted.number)
        for life in self.members:
            self._suspects.clear(address_of(life))

    def come_out(self, record: Record, *, finished: bool) -> None:
        """Note that this member has left its mesh for good."""
        promised, self.accepted = self.status.record.promised, None
        record = attrs.evolve(record, promised=promised, position=0)
        self.update(phase=OUTSIDE, record=record, finished=finished)

    # What follows from it

    def step(self, now: float) -> None:
        self._now, self.wake_at = now, math.inf
        everyone = self.everyone()
        self._latest = max(((s.record.team, s.began) for s in everyone if s.began), default=(0, 0))
        newest = max((one.copy for one in everyone if one.is_willing), default=(0, 0))
        since = None if self._is_behind(self.status) else self.status.since
        self.update(reach=tuple(self.heard), newest=newest, since=since)
        needed, others = [], []
        if self.status.address in self.listed and self._is_candidate(self.status):
            others = self._candidates()
            needed = choose_needed(self.status, others, self.listed, durable=self.durable)
        self.update(able=bool(needed))
        able = [one for one in self.everyone() if one.able and one.reaches(self.status)]
        self.update(leader=min(able, key=_precedence).life if able else "")

        if self.status.proposal is not None:
            self._review(self.status.proposal)
        me = self.status
        is_free = me.leader == self.life and me.proposal is None and me.phase == WAITING
        if self._has_gathered(needed) and is_free:
            self._propose(others)
        self.wants_change = bool(me.ending or me.leaving) or self._would_admit(others)

    def invitation(self) -> tuple[Life, Proposal] | None:
        """A proposal that this member may take up, and who made it."""
        me = self.status
        if not me.is_willing or self.is_foreign():
            return None
        for one in self.everyone():
            proposal = one.proposal
            is_named = proposal is not None and proposal.ports.get(self.life) == me.port
            if proposal and is_named and may_promise(me.record, proposal.number):
                return one.life, proposal
        return None

    def should_give_up(self) -> bool:
        """Whether the accepted proposal has come to nothing.

        Once the mesh has formed, it reports by itself whoever goes, and for what cause. Only the
        proposer then gives up, if a newcomer is too slow.
        """
        me, accepted = self.status, self.accepted
        if accepted is None or (self.has_formed and me.proposer != self.life):
            return False
        proposer = me if me.proposer == self.life else self.heard.get(me.proposer)
        if proposer is None or proposer.proposal != accepted:
            return True
        return not self.has_formed and not me.hears.issuperset(accepted.members)

    def may_go(self) -> bool:
        """Whether this member's loop can end, without stranding another or losing a stop."""
        me = self.status
        if me.entering or not me.ending or me.leaving:
            return me.leaving and not me.entering
        told = self.listed.keys() & {me.address, *self._ending_at}
        others = [one for one in self.heard.values() if one.is_willing]
        will_outlast_me = 2 * len(told) > len(self.listed) or not me.began
        return will_outlast_me and all(one.ending and not one.entering for one in others)

    def is_foreign(self) -> bool:
        """Whether this member's record is on disk, and of another team than the voters'."""
        team = team_among(self.everyone(), self.listed) if self.durable else None
        return team is not None and self.status.record.belongs_elsewhere(team)

    def busy_members(self) -> list[MemberStatus]:
        """The members of the last generation that have yet to come round their loops."""
        busy = [one for one in self.heard.values() if one.is_willing and one.phase != WAITING]
        return [s for s in busy if s.record.promised <= self._latest[1] and self._is_member(s)]

    def is_awaiting_members(self) -> bool:
        return self._is_member(self.status) and bool(self.busy_members())

    def has_left_my_mesh(self, life: Life) -> bool:
        one, number = self.heard.get(life), self.status.record.promised
        if one is None or one.record.promised > number:
            return True
        return one.record.promised == number and one.phase != INSIDE

    def companions(self) -> list[MemberStatus]:
        """Those that are heard, and that an ending of this member's team concerns."""
        return [one for one in self.heard.values() if one.life in self._met]

    def everyone(self) -> list[MemberStatus]:
        return [self.status, *self.heard.values()]

    # Leading

    def _candidates(self) -> list[MemberStatus]:
        """The others that this voter could choose."""
        me = self.status
        team = team_among(self.everyone(), self.listed) if self.durable else None
        return [
            one
            for one in self.heard.values()
            if one.reaches(me)
            and self._is_candidate(one)
            and (team is None or not one.record.belongs_elsewhere(team))
        ]

    def _is_candidate(self, one: MemberStatus) -> bool:
        return one.is_willing and (one.phase != OUTSIDE or self._is_member(one))

    def _less_suspects(self, others: list[MemberStatus]) -> list[MemberStatus]:
        """Leave out those that are put off, and try the other suspects one at a time."""
        # One that has not heard of the latest generation may be frozen.
        suspects = [s for s in others if s.address in self._suspects and s.newest >= self._latest]
        due = [
            one for one in suspects if self._has_passed(self._suspects.put_off_until(one.address))
        ]
        return [one for one in others if one.address not in self._suspects] + due[:1]

    def _would_admit(self, others: list[MemberStatus]) -> bool:
        """Only the next leader stops a generation for a newcomer, as it alone knows its choice."""
        me = self.status
        is_running = self.accepted is not None and me.began == self.accepted.number
        if not (is_running and me.leader == self.life and self.members <= me.hears):
            return False
        members = [one for one in self.everyone() if one.life in self.members]
        waiting = [one for one in others if one.phase == WAITING and one.life not in self.members]
        waiting.sort(key=self._preference)
        return bool(choose_more(members, self._less_suspects(waiting)))

    def _has_gathered(self, needed: list[MemberStatus]) -> bool:
        if not needed or self.durable or team_among(needed, self.listed) is not None:
            self._gathered_at = math.inf
            return bool(needed)
        self._gathered_at = min(self._gathered_at, self._now + GATHERING_TIME)
        return self._has_passed(self._gathered_at)

    def _propose(self, others: list[MemberStatus]) -> None:
        if any(one.reaches(self.status) for one in self.busy_members()):
            return
        others = sorted(others, key=self._preference)
        if not (needed := choose_needed(self.status, others, self.listed, durable=self.durable)):
            return
        lives = {one.life for one in needed}
        more = choose_more(needed, self._less_suspects([o for o in others if o.life not in lives]))
        chosen = sorted([self.status, *needed[1:], *more], key=self._age)
        if not all(map(self._is_ready, chosen)):
            return
        if self.members == {one.life for one in chosen} and all(one.finished for one in chosen):
            self.update(ending=self.status.ending or FINISHED)
        if self.status.ending and not any(one.entering for one in chosen):
            return
        self._newcomers = [one.address for one in more if not self._is_member(one)]
        self._proposed_at = self._now
        number = 1 + max(one.record.promised for one in chosen)
        self.update(proposal=Proposal(number, {one.life: one.port for one in chosen}))

    def _is_ready(self, one: MemberStatus) -> bool:
        # A member's status from before the last generation says that it waits, too.
        is_stale = one.life in self.members and one.record.promised < self.status.began
        return one.phase == WAITING and one.leader == self.life and not is_stale

    def _review(self, proposal: Proposal) -> None:
        """Withdraw this member's own proposal if it is over, or is held up by a newcomer."""
        if self.status.began >= proposal.number:
            return self.update(proposal=proposal if self.accepted == proposal else None)
        is_lost = timed_out = False
        unanswered = []
        # Once the mesh has formed, it notices by itself if a member goes.
        if not (self.accepted == proposal and self.has_formed):
            members = [one for one in self.everyone() if self._may_take_part(one, proposal)]
            new = [one for one in members if one.address in self._newcomers]
            unanswered = [one for one in new if one.phase != INSIDE]
            is_away = any(one.phase == OUTSIDE for one in unanswered)
            is_lost = is_away or len(members) < len(proposal.ports)
        if self._newcomers and not is_lost:
            allowed = self._suspects.time_allowed(self._newcomers, have_answered=not unanswered)
            timed_out = self._has_passed(self._proposed_at + allowed)
        if is_lost or timed_out:
            wasted = self._now - self._proposed_at
            self._suspects.add(self._newcomers, self._now, wasted, timed_out=timed_out)
            self.update(proposal=None)

    def _may_take_part(self, one: MemberStatus, proposal: Proposal) -> bool:
        """Whether it is inside this member's proposal, or can still take it up."""
        if not one.is_willing or proposal.ports.get(one.life) != one.port:
            return False
        is_inside = one.phase == INSIDE and one.proposer == self.life
        has_accepted = is_inside and one.record.promised == proposal.number
        return has_accepted or may_promise(one.record, proposal.number)

    def _has_passed(self, moment: float) -> bool:
        if self._now < moment:
            self.wake_at = min(self.wake_at, moment)
        return self._now >= moment

    # Reading statuses

    def _is_behind(self, one: MemberStatus) -> bool:
        """Whether it missed the latest generation. Its status may be from just before that."""
        me = self.status
        ran_the_latest = me.copy == (me.record.team, me.began) == self._latest
        if ran_the_latest and one.life in self.members:
            return False
        return one.since is None or (one.record.team, one.record.synced) < self._latest

    def _is_member(self, one: MemberStatus) -> bool:
        return not self._is_behind(one) and one.address not in self._suspects

    def _age(self, one: MemberStatus) -> tuple[object, ...]:
        """Gives the order of ranks. Of those that join together, the voters come first."""
        since = None if self._is_behind(one) else one.since
        return since or (math.inf, 0), self.listed.get(one.address, math.inf), one.address

    def _preference(self, one: MemberStatus) -> tuple[object, ...]:
        """Says who is kept, of two that do not reach each other."""
        put_off = self._suspects.put_off_until(one.address)
        has_no_vote = one.address not in self.listed
        return not self._is_member(one), put_off, has_no_vote, -len(one.reach), self._age(one)
