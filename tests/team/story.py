"""What happens to a team for one seed. It is told to either simulator, as a generator of pauses.

A world has `running` (addresses), `start`, `crash`, `leave`, `request_stop`, `cut`, `heal`,
`statuses()` and `inside()`; and it calls `on_progress` as each regroup moves on.
"""

from collections import Counter

from trio_collective._team.messages import address_of

from .oracle import require

#: As a pause: until nothing more happens.
SETTLE = None
#: In these the team must never lose its quorum.
GENTLE = ("planned", "spaced")
KINDS = (*GENTLE, "beheaded", "wild", "wild", "wild")
STAGES = ("promised", "accepted", "learnt a plan", "took the state")


def stage_reached(before, status):
    """What a change of a member's status shows that it has just done."""
    if status.plan is not before.plan:
        return "learnt a plan"
    if status.accepted_in != before.accepted_in:
        return "accepted"
    if status.promised != before.promised:
        return "promised"
    if status.held != before.held:
        return "took the state"
    return "offered to found" if status.founders and not before.founders else None


class Story:
    def __init__(self, luck, addresses):
        self.luck, self.addresses = luck, addresses
        self.size = len(addresses)
        self.listed = tuple(addresses[: luck.choice([self.size, luck.randint(1, self.size)])])
        self.kind = luck.choice(KINDS)
        self.seen = Counter()
        #: The stages of a regroup at which the next faults are to strike.
        self._aims = []
        self._plans_at_last_fault = 0

    def tell(self, world, oracle):
        self._world, self._oracle = world, oracle
        for address in self.addresses:
            if address in self.listed or self.luck.random() < 0.6:
                world.start(address)
        yield from getattr(self, f"_{self.kind}")()
        yield from self._settle()
        self._aims = []

        world.heal()
        self._start_the_rest()
        yield from self._settle()
        # One that was still leaving has gone only now.
        if self._start_the_rest():
            yield from self._settle()
        if self.kind not in GENTLE and not oracle.can_go_on(world.statuses()):
            yield from self._found_again()
        oracle.check_whole(world.running, world.inside())
        if self.kind in GENTLE:
            require(len(oracle.foundings) == 1, "a stranded member", "the team was founded again")
        yield from self._stop()

    def _settle(self):
        self._plans_at_last_fault = len(self._oracle.plans)
        yield SETTLE
        self.check_calm()

    def check_calm(self):
        self._oracle.check_calm(self._plans_at_last_fault, self.size)

    def _start_the_rest(self):
        stopped = [address for address in self.addresses if address not in self._world.running]
        for address in stopped:
            self._world.start(address)
        return stopped

    def _pause(self):
        return self.luck.choice([0, 0.01, 0.1, 1, 6]) * self.luck.random()

    # The kinds

    def _planned(self):
        """Members leave and join at any moment, but one voter stays. Nothing may be lost."""
        stayer = self.luck.choice(self.listed)
        yield SETTLE
        for _ in range(self.luck.randint(1, 6)):
            address = self.luck.choice([a for a in self.addresses if a != stayer])
            self._do("leave" if address in self._world.running else "start", address)
            yield self._pause()

    def _spaced(self):
        """One crash at a time, of any member but one that half the voters could not survive."""
        for _ in range(self.luck.randint(1, 3)):
            yield SETTLE
            spared = self._world.statuses()[0].plan.members[:1] if len(self.listed) < 3 else []
            victims = [one for one in self._world.running if one not in map(address_of, spared)]
            if not victims:
                return
            victim = self.luck.choice(victims)
            self._do("crash", victim)
            yield self._pause()
            self._do("start", victim)

    def _beheaded(self):
        """Each regroup loses its leader, with a member that is at the point of deciding."""
        for _ in range(self.luck.randint(1, 3)):
            self._do("heal")
            self._start_the_rest()
            yield from self._settle()
            self._aims = [self.luck.choice(["accepted", "learnt a plan", "learnt a plan"])]
            if self._world.running:
                self._do("leave", self.luck.choice(list(self._world.running)))
            yield SETTLE

    def _wild(self):
        if self.luck.random() < 0.8:
            yield SETTLE
        else:
            self._aims = ["offered to found"]
            yield self._pause()
        for _ in range(self.luck.randint(1, 6)):
            self._aims = self.luck.choices(STAGES, k=self.luck.randint(0, 2))
            self._strike(self.luck.choice(self.addresses))
            yield self._pause()

    def _strike(self, address):
        luck, world = self.luck, self._world
        others = [other for other in self.addresses if other != address]
        what = luck.choice(["crash", "restart", "leave", "link", "split", "heal", "many"])
        if address not in world.running:
            self._do("start", address)
        elif what in ("crash", "leave"):
            self._do(what, address)
        elif what == "restart":
            self._restart(address)
        elif what == "many" and luck.random() < 0.5:
            for voter in self.listed:
                self._restart(voter)
        elif what == "many":
            self._restart(address)
            for other in filter(world.running.__contains__, others):
                self._do("leave", other)
        elif what == "heal":
            self._do("heal")
        else:
            near = [address, *(o for o in others[1:] if what == "split" and luck.random() < 0.3)]
            far = [luck.choice(others)] if what == "link" else [o for o in others if o not in near]
            self._cut(near, far)

    def on_progress(self, address, stage):
        """Aim a fault at a member that has just promised, accepted, decided or taken the state."""
        beheads = self.kind == "beheaded"
        if stage not in self._aims or self.luck.random() < (0.1 if beheads else 0.4):
            return
        self._aims.remove(stage)
        self.seen[f"aimed at one that {stage}"] += 1
        others = [other for other in self.addresses if other != address]
        match None if beheads else self.luck.randrange(5):
            case 0:
                self._do("crash", address)
            case 1:
                self._restart(address)
            case 2:
                self._cut([address], self.luck.sample(others, self.luck.randint(1, len(others))))
            case 3:
                self._strike(self.luck.choice(others))
            case _:
                # With those that know most, so that the rest must work out what was decided.
                knowing = sorted(self._world.statuses(), key=lambda one: not one.leading)
                head = [address_of(one.life) for one in knowing if one.accepted is not None]
                head = [*dict.fromkeys([address, *head])][: max(1, (len(self.listed) - 1) // 2)]
                self._cut(head, [other for other in others if other not in head])

    def _cut(self, near, far):
        one_way = self.luck.random() < 0.4
        self.seen["one-way cuts"] += one_way
        self._do("cut", *self.luck.sample([near, far], 2), one_way)

    def _restart(self, address):
        if address in self._world.running:
            self._do("crash", address)
        self._do("start", address)

    def _do(self, what, *arguments):
        self.seen[what] += 1
        self._plans_at_last_fault = len(self._oracle.plans)
        getattr(self._world, what)(*arguments)

    # Endings

    def _found_again(self):
        """As after `NoQuorum`: each is restarted in its own time, and meets those that are not."""
        self.seen["lost quorums"] += 1
        for address in self.luck.sample(self.listed, len(self.listed)):
            if self._oracle.can_go_on(self._world.statuses()):
                break
            self._restart(address)
            yield from self._settle()

    def _stop(self):
        asker, victim = self.luck.sample(self.addresses, 2)
        self._do("request_stop", asker)
        if len(self.listed) > 2 and self.luck.random() < 0.5:
            yield self._pause() / 100
            if victim in self._world.running:
                self._do("crash", victim)
        yield from self._settle()
        require(not self._world.running, "a stop that was missed", f"by {self._world.running}")
