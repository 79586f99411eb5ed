"""A team's promises, checked against what its members report. Both simulators feed it.

A generation is named by its founding and its number. A state is the tuple of the saves that led to
it, each a generation's number and a step of it.
"""

from collections import defaultdict

from trio_collective._team.messages import address_of


class Broken(AssertionError):
    """A promise was not kept."""


def require(holds, promise, detail):
    if not holds:
        raise Broken(f"{promise}: {detail}")


class Oracle:
    def __init__(self, listed):
        self.listed = listed
        self.plans = {}
        #: In order of beginning, with the members and the state that each began with.
        self.begun = {}
        self.foundings = []
        self._savers = defaultdict(set)
        self._saved_by_all = defaultdict(set)
        self._is_late = {}

    def planned(self, founding, plan):
        known = self.plans.setdefault((founding, plan.number), plan)
        require(known == plan, "two memberships", f"{known} and {plan}")

    def began(self, generation, members, state):
        known = self.begun.setdefault(generation, (members, state))
        require(known[0] == members, "two memberships", f"{known[0]} and {members}")
        require(known[1] == state, "two states", f"{known[1]} and {state}")
        if generation[0] not in self.foundings:
            self.foundings.append(generation[0])
        for save in self._saved_by_all[generation[0]]:
            self._check_kept(save, generation)

    def saved(self, generation, step, address):
        founding, number = generation
        self._savers[generation, step].add(address)
        if self._savers[generation, step] == set(self.begun[generation][0]):
            self._saved_by_all[founding].add((number, step))
            for later in self.begun:
                if later[0] == founding:
                    self._check_kept((number, step), later)

    def _check_kept(self, save, generation):
        kept = save[0] >= generation[1] or save in self.begun[generation][1]
        require(kept, "a lost save", f"generation {generation[1]} began without {save}")

    def call_began(self, generation, step):
        """A call begins when its first member makes it."""
        if (generation, step) not in self._is_late:
            self._is_late[generation, step] = max(self.begun, key=self._age) != generation

    def call_completed(self, generation, step):
        late = self._is_late[generation, step]
        require(
            not late, "two live teams", f"generation {generation[1]} went on beside a later one"
        )

    def _age(self, generation):
        return self.foundings.index(generation[0]), generation[1]

    def check_calm(self, plans_before, size):
        """Since the last fault: each member may have cost a few generations, but no more."""
        count = len(self.plans) - plans_before
        require(count <= 3 * size + 3, "endless generations", f"{count} after the last fault")

    def check_whole(self, running, inside):
        """`inside` has the members of each process's running generation, or None."""
        whole = all(members is not None and set(members) == set(running) for members in inside)
        require(whole, "a stranded member", f"{sorted(running)} run, in generations of {inside}")

    def can_go_on(self, statuses):
        """Whether a quorum of the latest plan lives, and one that has the state."""
        known = [s for s in statuses if s.plan is not None and address_of(s.life) in self.listed]
        if not known:
            return False
        latest = max(known, key=lambda status: status.number)
        voters = [life for life in latest.plan.members if address_of(life) in self.listed]
        alive = [life for life in voters if life in {status.life for status in statuses}]
        has_quorum = 2 * len(alive) + (voters[:1] == alive[:1] != []) > len(voters)
        return has_quorum and any(
            status.founding == latest.founding and status.held >= latest.plan.floor
            for status in statuses
        )
