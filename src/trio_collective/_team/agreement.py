"""Decides who is in each generation. It has no I/O, no clock and no luck.

A member publishes one `Status`, hears the latest of each member that it can reach, and takes
every step as a function of those. What it hears may be stale, and may skip statuses, but never
goes backwards for one address.

Invariants:
- Within a founding there is one plan for each number. Plan n + 1 is one Paxos decision among the
  voters of plan n. A voter is one start of a process, so none ever forgets a vote.
- A voter votes only while it is `WAITING`, and never enters a mesh that it has left. So when
  plan n + 1 exists, some member has left the mesh of plan n for good.
- A quorum is counted against all of a plan's voters. Silence, or a refused connection, never
  lowers it: the voter may be alive behind it.
- Every plan has a member whose state is from generation `floor` or later, and no generation after
  `floor` and before the plan began. So it starts with every save that all members had made.
- Only listed voters vote, and a founding needs them all, each never yet named by a plan and
  hearing all the others. Only a listed voter's word brings a process into a founding. So no voter
  of an earlier founding is left when a new one is made.

For progress:
- A plan's members all reach each other. Whom a mesh blamed plays no part, since the two ends of
  a cut link blame each other.
- A voter follows the oldest leader that it reaches, so leaders need no timers to stop duelling.
- A leaver votes, hands over the state if it must, and stays until the others know the outcome.
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs

from .messages import INSIDE, MAX_MEMBERS, NO_BALLOT, WAITING, Life, Plan, Status, address_of


class Agreement:
    """One member's part. Change `heard`, or call `update`; then call `step`; then publish."""

    def __init__(self, life: Life, listed: Sequence[str]) -> None:
        self.status = Status(life)
        self.heard: dict[Life, Status] = {}
        #: The voters of the latest plan, oldest first.
        self.voters: tuple[Life, ...] = ()
        self._life, self._listed = life, tuple(listed)
        self._held_by_founding: dict[str, int] = {}

    def update(self, **changes: Any) -> None:
        """Change the status. It stays the same object if nothing differs."""
        for name, value in changes.items():
            if getattr(self.status, name) != value:
                self.status = attrs.evolve(self.status, **changes)
                return

    def hold_state(self) -> None:
        """Note that the state of the current plan's generation has been handed to this member."""
        self._held_by_founding = {self.status.founding: self.status.number}
        self.update(held=self.status.number)

    def step(self) -> None:
        """Do all that follows from what is known. A plan that names this member puts it INSIDE."""
        reach = tuple(sorted(self.heard))
        self.update(reach=reach, leavers=tuple(life for life in reach if self.heard[life].leaving))
        self._share_endings()
        while self.status.phase == WAITING and not self.status.is_over:
            before = self.status
            self._watch_founding()
            self._share_endings()
            self._learn()
            if self.status is before:
                self._found() if before.plan is None else self._vote()
            if self.status is before:
                break
        if self.status.phase != WAITING or self.status.is_over:
            self.update(leading=False, founders=())

    # What the member asks

    def wants_change(self) -> bool:
        """Whether the running generation should be asked to stop."""
        me = self.status
        assert me.plan is not None
        if me.stopping or me.leaving or me.is_over:
            return True
        members = me.plan.members
        # Only the one that will lead: another's view of a newcomer may differ for a long time.
        has_room = self.voters[:1] == (self._life,) and len(members) < MAX_MEMBERS
        return has_room and any(
            other.life not in members
            and self._is_ready(other)
            and _is_willing(other)
            and self._reaches_all(other.life, members)
            for other in self.heard.values()
        )

    def absent(self) -> list[Life]:
        """The members of the plan that will not, or can no longer, form its mesh."""
        me = self.status
        assert me.plan is not None
        return [
            life
            for life in me.plan.members
            if (other := self._status_of(life)) is None
            or self._has_turned_away(other)
            or (self._is_mine(other) and other.number >= me.number and not self._is_inside(other))
        ]

    def awaited(self) -> list[Life]:
        """Those of this member's generation that are heard, and have yet to come out of it."""
        members = self._members()
        heard = [self.heard[life] for life in members if life in self.heard]
        coming = [one for one in heard if not self._has_turned_away(one)]
        return [one.life for one in coming if self._life in members and not self._is_voting(one)]

    def ports(self) -> list[int] | None:
        """Where the plan's members listen for its mesh, once all have come to it."""
        assert self.status.plan is not None
        members = [self._status_of(life) for life in self.status.plan.members]
        ports = [other.port for other in members if other is not None and self._is_inside(other)]
        return ports if len(ports) == len(members) else None

    def is_urgent(self, known: Status, listener: Life) -> bool:
        """Whether `listener`, which knows an older status, waits for what is new in this one.

        Only speed depends on this. Votes go through the leader, and so cost n messages, not n * n.
        """
        me, members = self.status, self._members()
        if me.leading or known.leading or self._life not in members or _news(me) != _news(known):
            return True
        if me.phase == WAITING and listener == next(filter(self._status_of, self.voters), None):
            return True
        gave_up_forming = me.phase != known.phase and me.held < me.number
        return gave_up_forming or not set(known.reach).issuperset(me.reach)

    def may_go(self) -> bool:
        """Whether this member can exit without stranding any other."""
        me = self.status
        if me.is_over:
            return all(other.is_over for other in self.heard.values() if self._is_mine(other))
        return me.leaving and me.phase == WAITING and self._others_know_of_leaving()

    def others_know_of_ending(self) -> bool:
        """Whether this member's stop request or failure, if it has one, would outlast it."""
        me = self.status
        return not (me.stopping or me.failure) or all(
            other.is_over or (other.stopping and not me.failure)
            for other in self.heard.values()
            if self._is_mine(other)
        )

    def _others_know_of_leaving(self) -> bool:
        me, members = self.status, self._members()
        if self._life in members or (self.voters and self.heard.keys().isdisjoint(self.voters)):
            return False
        for other in self.heard.values():
            lags = self._is_mine(other) and other.number < me.number
            if lags and (other.plan is not None or other.life in members):
                return False
            # A voter may be about to name this member, from an older status.
            if self._is_listed(other.life) and not lags:
                proposed = () if other.accepted is None else other.accepted.members
                if self._life not in other.leavers or self._life in proposed:
                    return False
        return True

    # Learning from others

    def _share_endings(self) -> None:
        me = self.status
        for other in self.heard.values():
            if (other.stopping or other.failure) and self._is_mine(other) and not me.is_over:
                self.update(
                    stopping=self.status.stopping or other.stopping,
                    failure=self.status.failure or other.failure,
                )

    def _watch_founding(self) -> None:
        """Turn to the founding that the listed voters are in, unless this is one of its voters."""
        if self.status.plan is not None and self._is_listed(self._life):
            return
        foundings = [
            other.founding
            for other in self.heard.values()
            if other.plan is not None
            and self._is_listed(other.life)
            and (self._is_mine(other) or not other.is_over)
        ]
        if foundings and self.status.founding not in foundings:
            self._adopt(foundings[0], None)

    def _learn(self) -> None:
        me = self.status
        latest = me.plan
        for other in self.heard.values():
            plan = other.plan
            if plan is None or (latest is not None and plan.number <= latest.number):
                continue
            # One that copied any plan could keep a dead team's alive, and prevent a new founding.
            invited = self._is_listed(other.life) and self._life in plan.members
            if self._is_mine(other) and (me.plan is not None or invited or plan.ended):
                latest = plan
        if latest is not me.plan:
            self._adopt(me.founding, latest)

    def _adopt(self, founding: str, plan: Plan | None) -> None:
        members = () if plan is None else plan.members
        self.voters = self._voters_among(members)
        self.update(
            founding=founding,
            plan=plan,
            phase=INSIDE if self._life in members else WAITING,
            held=self._held_by_founding.get(founding, 0),
            founders=(),
            finished=False,
            leading=False,
            promised=NO_BALLOT,
            accepted_in=NO_BALLOT,
            accepted=None,
        )

    # Founding

    def _found(self) -> None:
        if not self._is_listed(self._life):
            return
        lives = {address_of(life): life for life in (*self.heard, self._life)}
        founders = tuple(lives[address] for address in self._listed if address in lives)
        if self.status.leaving or len(founders) < len(self._listed):
            return self.update(founders=())
        self.update(founders=founders)
        offers = [(self.heard.get(life) or self.status).founders for life in sorted(founders)]
        if all(set(offer) == set(founders) for offer in offers):
            # Every founder comes to the same plan by itself, however each has ordered its list.
            founding = hashlib.sha256(" ".join(offers[0]).encode()).hexdigest()[:32]
            self._adopt(founding, Plan(1, offers[0]))

    # Paxos

    def _vote(self) -> None:
        if self._life not in self.voters:
            return
        near = {self._life: self.status}
        near |= {life: other for life, other in self.heard.items() if self._life in other.reach}
        votes = [near[life] for life in self.voters if life in near and self._is_voting(near[life])]
        for ballot in {vote.accepted_in for vote in votes if vote.accepted is not None}:
            agreed = [vote for vote in votes if vote.accepted_in == ballot]
            if self._is_quorum([vote.life for vote in agreed]):
                return self._adopt(self.status.founding, agreed[0].accepted)
        for vote in votes:
            if vote.life != self._life:
                if vote.leading:
                    return self._follow(vote)
            elif (proposal := self._propose(near)) is not None:
                return self._lead(votes, proposal)
        self.update(leading=False)

    def _follow(self, leader: Status) -> None:
        self.update(leading=False)
        if leader.promised >= self.status.promised:
            self.update(promised=leader.promised)
            if leader.accepted_in == leader.promised:
                self.update(accepted_in=leader.accepted_in, accepted=leader.accepted)

    def _lead(self, votes: list[Status], proposal: Plan) -> None:
        me, place = self.status, self.voters.index(self._life) + 1
        highest = max(vote.promised for vote in votes)
        if highest != me.promised or highest[1] != place:
            return self.update(leading=True, promised=(highest[0] + 1, place))
        self.update(leading=True)
        promises = [vote for vote in votes if vote.promised == highest]
        if me.accepted_in != highest and self._is_quorum([vote.life for vote in promises]):
            self.update(accepted_in=highest, accepted=self._earlier_value(promises) or proposal)

    def _earlier_value(self, promises: list[Status]) -> Plan | None:
        """What an earlier ballot may have decided, unknown to anyone who is left."""
        return max(promises, key=lambda vote: vote.accepted_in).accepted

    def _is_quorum(self, lives: Collection[Life]) -> bool:
        twice = 2 * sum(voter in lives for voter in self.voters)
        return twice > len(self.voters) or (
            0 < twice == len(self.voters) and self.voters[0] in lives
        )

    def _voters_among(self, members: Iterable[Life]) -> tuple[Life, ...]:
        return tuple(filter(self._is_listed, members))

    # What to propose

    def _propose(self, near: dict[Life, Status]) -> Plan | None:
        """The next plan, as far as those whom this member reaches can make one."""
        last = self.status.plan
        assert last is not None
        present = [near[life] for life in last.members if life in near]
        # Slow is not dead: a member that is still on its way out of the last mesh is waited for.
        if not all(map(self._is_voting, present)) or not self._is_quorum(near):
            return None
        # A generation begins only once each of its members holds the state.
        floor = last.number if all(one.held == last.number for one in present) else last.floor
        others = [near[life] for life in sorted(near) if life not in last.members]
        ready = present + [one for one in others if self._is_ready(one)]
        members = self._choose(present, ready, floor)

        number = last.number + 1
        if self.status.stopping and not any(near[life].entering for life in members):
            return Plan(number, ended=True)
        if members == last.members and all(one.finished and not one.leaving for one in present):
            return Plan(number, ended=True)
        if members:
            return Plan(number, members, floor, passing=any(near[life].leaving for life in members))
        if all(one.leaving for one in ready if self._is_listed(one.life)):
            return Plan(number) if all(voter in near for voter in self.voters) else None
        return None

    def _choose(self, present: list[Status], ready: list[Status], floor: int) -> tuple[Life, ...]:
        """Members that can carry on, in rank order; or none."""
        survivors = [one.life for one in present if _is_willing(one)]
        willing = [one.life for one in ready if _is_willing(one)]
        excused = [one.life for one in present if not _is_willing(one)]
        holders = self._holders(ready, floor)
        # First with nobody forced in; then around each holder, and a leaver only at the last.
        for forced in [[], *([life] for life in sorted(holders, key=lambda h: h not in willing))]:
            chosen = self._all_in_reach(forced, survivors, willing)
            if (
                not chosen.isdisjoint(holders)
                and self._voters_among(life for life in willing if life in chosen)
                and self._is_quorum(chosen.union(excused))
            ):
                return tuple(one.life for one in ready if one.life in chosen)
        return ()

    def _holders(self, ready: list[Status], floor: int) -> list[Life]:
        return [one.life for one in ready if one.held >= floor]

    def _all_in_reach(
        self, forced: list[Life], survivors: list[Life], willing: list[Life]
    ) -> set[Life]:
        """As many survivors as reach each other, and then whoever reaches all of those."""
        kept = [life for life in survivors if self._reaches_all(life, forced)]
        while not all(self._reaches_all(life, kept) for life in kept):
            cuts = {a: sum(not self._reaches_all(a, [b]) for b in kept) for a in reversed(kept)}
            kept.remove(max(cuts, key=cuts.__getitem__))
        chosen = {*forced, *kept[: MAX_MEMBERS - len(forced)]}
        for life in willing:
            if life not in chosen and len(chosen) < MAX_MEMBERS and self._reaches_all(life, chosen):
                chosen.add(life)
        return chosen

    def _reaches_all(self, life: Life, others: Iterable[Life]) -> bool:
        """Whether `life` and each of `others` hear each other."""
        one = self._status_of(life)
        return one is not None and all(
            name == life
            or (name in one.reach and (two := self._status_of(name)) and life in two.reach)
            for name in others
        )

    # Reading statuses

    def _members(self) -> tuple[Life, ...]:
        return () if self.status.plan is None else self.status.plan.members

    def _status_of(self, life: Life) -> Status | None:
        return self.status if life == self._life else self.heard.get(life)

    def _is_listed(self, life: Life) -> bool:
        return address_of(life) in self._listed

    def _is_mine(self, other: Status) -> bool:
        return other.founding == self.status.founding != ""

    def _has_turned_away(self, other: Status) -> bool:
        """Whether it is in another founding, and is not about to make this one."""
        return other.founding not in ("", self.status.founding) and not other.founders

    def _is_ready(self, other: Status) -> bool:
        return other.phase == WAITING and self._is_mine(other)

    def _is_voting(self, other: Status) -> bool:
        return self._is_ready(other) and other.number == self.status.number

    def _is_inside(self, other: Status) -> bool:
        return other.phase == INSIDE and self._is_mine(other) and other.number == self.status.number


def _is_willing(one: Status) -> bool:
    return not (one.leaving or one.resting)


def _news(one: Status) -> object:
    """What every listener should learn of at once."""
    return one.founding, one.number, one.leavers, one.leaving, one.stopping, one.failure
