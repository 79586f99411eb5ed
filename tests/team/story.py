"""What happens to a team for one seed. It is told to either simulator, as a generator of pauses.

A world has `running` (addresses), `start`, `crash`, `fail` (its body raises), `leave`,
`request_stop`, `cut`, `heal`, `inside()` and `time_at_work()`; and it calls `on_progress` as each
regroup moves on. One whose members have disks also has `wipe` and `can_go_on`.
"""

from collections import Counter

from .oracle import require

#: As a pause: until nothing more happens.
SETTLE = None
#: In these a majority of the voters always remember the team, or come back with their records.
GENTLE = ("spaced", "outage", "newcomers")
KINDS = (*GENTLE, "restarts", "beheaded", "wild", "wild", "wild")
STAGES = ("proposed", "promised", "took the state", "began")
#: What can be wrong with a newcomer. It sleeps between `async for` and `async with`; its meshes
#: never form; it never takes the state; or it ends when it is given the state.
FLAWS = ("dawdles", "firewalled", "stalls", "chokes")


def stage_reached(before, status):
    """What a change of a member's status shows that it has just done."""
    if status.began != before.began and status.began == status.record.promised:
        return "began"
    if status.record.synced != before.record.synced:
        return "took the state"
    if status.record.promised != before.record.promised:
        return "promised"
    return "proposed" if status.proposal and status.proposal != before.proposal else None


class Story:
    def __init__(self, luck, addresses, durable=False):
        self.luck, self.addresses, self.durable = luck, addresses, durable
        self.size = len(addresses)
        voters = luck.choice([min(3, self.size), self.size, luck.randint(1, self.size)])
        self.listed = tuple(addresses[:voters])
        self.kind = luck.choice(KINDS)
        self.seen = Counter()
        #: The stages of a regroup at which the next faults are to strike.
        self._aims = []
        self._proposals_at_last_fault = 0

    def tell(self, world, oracle):
        self._world, self._oracle = world, oracle
        for address in self.addresses:
            if address in self.listed or (self.kind != "newcomers" and self.luck.random() < 0.7):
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
        self.seen["recoveries"] += oracle.recoveries
        if self.durable and not world.can_go_on():
            self.seen["lost majorities"] += 1
            return
        oracle.check_whole(world.running, world.inside(world.running))
        if self.kind in GENTLE:
            is_one_team = len(oracle.teams) == 1 and not oracle.recoveries
            require(is_one_team, "a needless recovery", f"in {len(oracle.teams)} teams")
        yield from self._stop()

    def _settle(self):
        self._proposals_at_last_fault = self._oracle.proposals
        yield SETTLE
        self.check_calm()

    @property
    def is_aiming(self):
        return bool(self._aims)

    def check_calm(self):
        self._oracle.check_calm(self._proposals_at_last_fault, self.size)

    def _start_the_rest(self):
        stopped = [address for address in self.addresses if address not in self._world.running]
        for address in stopped:
            self._world.start(address)
        return stopped

    def _pause(self):
        return self.luck.choice([0, 0.01, 0.1, 1, 6]) * self.luck.random()

    # The kinds

    def _spaced(self):
        """One member at a time goes and comes back, as in a rolling update."""
        for _ in range(self.luck.randint(1, 2)):
            yield from self._settle()
            spared = self.listed if len(self.listed) < 3 else ()
            if victims := [one for one in self._world.running if one not in spared]:
                victim = self.luck.choice(victims)
                self._do(self.luck.choice(["crash", "fail", "leave"]), victim)
                yield from self._settle()
                self._do("start", victim)

    def _outage(self):
        """Nobody dies, but the whole network is out for long, one member after another."""
        yield SETTLE
        for address in self.luck.sample(self.addresses, self.size):
            self._do("cut", [address], [one for one in self.addresses if one != address], False)
            yield self._pause()
        self.seen["long outages"] += 1
        yield 400

    def _newcomers(self):
        """One newcomer is flawed. The others must go on, and take in a sound one."""
        yield SETTLE
        newcomers = self.addresses[len(self.listed) :][:2]
        if not newcomers:
            return
        flaw, worked = self.luck.choice(FLAWS), self._world.time_at_work(self.listed[0])
        self.seen[f"a newcomer that {flaw}"] += 1
        self._do("start", newcomers[0], flaw)
        for address in newcomers[1:]:
            self._do("start", address)
        for _ in range(12):
            self._proposals_at_last_fault = self._oracle.proposals
            yield 20
        worked = self._world.time_at_work(self.listed[0]) - worked
        require(worked > 100, "a stalled team", f"{worked:.0f} s of work in 240")
        for address in newcomers[1:]:
            require(self._world.time_at_work(address), "a stranded member", address)
        if newcomers[0] in self._world.running:
            self._do("crash", newcomers[0])

    def _restarts(self):
        """Several members restart at about the same time, perhaps every voter."""
        for _ in range(self.luck.randint(1, 2)):
            yield from self._settle()
            self._aims = self.luck.choices(STAGES, k=self.luck.randint(0, 1))
            some = self.luck.sample(self.addresses, self.luck.randint(1, self.size))
            self.seen["restarts at once"] += 1
            for address in self.luck.choice([some, self.listed]):
                self._restart(address)

    def _beheaded(self):
        """Each regroup is cut in two, just as some member takes one of its steps."""
        for _ in range(self.luck.randint(1, 2)):
            self._do("heal")
            self._start_the_rest()
            yield from self._settle()
            self._aims = self.luck.choices(STAGES, k=2)
            self._strike(self.luck.choice(self.addresses))
            yield SETTLE

    def _wild(self):
        if self.luck.random() < 0.7:
            yield SETTLE
        else:
            self._aims = [self.luck.choice(STAGES)]
            yield 1
        for _ in range(self.luck.randint(1, 5)):
            self._aims = self.luck.choices(STAGES, k=self.luck.randint(0, 2))
            self._strike(self.luck.choice(self.addresses))
            yield self._pause()

    def _strike(self, address):
        luck, world = self.luck, self._world
        others = [other for other in self.addresses if other != address]
        what = luck.choice(["crash", "fail", "restart", "leave", "link", "split", "heal", "many"])
        if address not in world.running:
            self._do("start", address)
        elif what in ("crash", "fail", "leave"):
            self._do(what, address)
        elif what == "restart":
            self._restart(address)
        elif what == "many":
            for voter in luck.sample(self.listed, luck.randint(1, len(self.listed))):
                self._restart(voter)
        elif what == "heal":
            self._do("heal")
        else:
            near = [address, *(o for o in others[1:] if what == "split" and luck.random() < 0.3)]
            far = [luck.choice(others)] if what == "link" else [o for o in others if o not in near]
            self._cut(near, far)

    def on_progress(self, address, stage):
        """Aim a fault at a member that has just taken a step of a regroup, or at another."""
        if stage not in self._aims or self.luck.random() < 0.4:
            return
        self._aims.remove(stage)
        self.seen[f"aimed at one that {stage}"] += 1
        others = [other for other in self.addresses if other != address]
        match 2 if self.kind == "beheaded" else self.luck.randrange(5):
            case 0:
                self._do("crash", address)
            case 1:
                self._restart(address)
            case 2:
                self._cut([address], self.luck.sample(others, self.luck.randint(1, len(others))))
            case 3:
                self._restart(self.luck.choice(others))
            case _:
                self._strike(self.luck.choice(others))

    def _cut(self, near, far):
        one_way = self.luck.random() < 0.4
        self.seen["one-way cuts"] += one_way
        self._do("cut", *self.luck.sample([near, far], 2), one_way)

    def _restart(self, address):
        if address in self._world.running:
            self._do("crash", address)
        if self.durable and self.luck.random() < 0.2:
            self._do("wipe", address)
        self._do("start", address)

    def _do(self, what, *arguments):
        self.seen[what] += 1
        self._proposals_at_last_fault = self._oracle.proposals
        getattr(self._world, what)(*arguments)

    def _stop(self):
        asker, victim = self.luck.sample(self.addresses, 2)
        self._do("request_stop", asker)
        if self.luck.random() < 0.5:
            yield self._pause() / 100
            if victim in self._world.running:
                self._do("crash", victim)
        yield from self._settle()
        require(not self._world.running, "a stop that was missed", f"by {self._world.running}")
