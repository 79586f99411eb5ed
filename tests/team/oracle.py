"""A team's promises, checked against what its members report. Both simulators feed it.

A generation is named by its team's id and its number. A save is a generation and a step of it, and
a state is the tuple of the saves that led to it.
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
        #: The members and the state of each generation that began, and whether it had recovered.
        self.begun = {}
        self.teams, self.recoveries, self.proposals = set(), 0, 0
        #: The place of each generation in the order in which their states were first taken.
        self._order = {}
        self._savers = defaultdict(set)
        #: Saves that all members made, less those that a recovered generation has given up.
        self._safe = set()
        self._holders = defaultdict(set)
        self._is_late = {}

    def took_state(self, generation, life, state):
        self._order.setdefault(generation, len(self._order))
        for save in state:
            self._holders[save].add(life)

    def began(self, generation, members, state, recovered, in_reach=()):
        """`in_reach` has any other lives that the voters have had every chance to hear."""
        is_first = generation not in self.begun
        known = self.begun.setdefault(generation, (members, state, recovered))
        require(known[0] == members, "two memberships", f"{known[0]} and {members}")
        require(known[1:] == (state, recovered), "two states", f"{known[1]} and {state}")
        if not is_first:
            return
        voters = [life for life in members if address_of(life) in self.listed]
        require(2 * len(voters) > len(self.listed), "a minority went on", members)
        self.teams.add(generation[0])
        self.recoveries += recovered
        for save in list(self._safe):
            if self._order[save[0]] < self._order[generation] and save not in state:
                # Nothing is owed to the holders of another team's save while none can be reached.
                is_owed = not self._holders[save].isdisjoint((*members, *in_reach))
                is_owed = save[0][0] == generation[0] or (is_owed and not recovered)
                require(not is_owed, "a lost save", f"{generation} began without {save}")
                if recovered:
                    self._safe.remove(save)

    def saved(self, generation, step, life):
        save = (generation, step)
        self._holders[save].add(life)
        self._savers[save].add(life)
        if self._savers[save] == set(self.begun[generation][0]):
            later = [g for g in self.begun if self._order[g] > self._order[generation]]
            for other in later:
                is_kept = other[0] != generation[0] or save in self.begun[other][1]
                require(is_kept, "a lost save", f"{other} began without {save}")
            if not later:
                self._safe.add(save)

    def call_began(self, generation, step):
        """A call begins when its first member makes it."""
        if (generation, step) not in self._is_late:
            self._is_late[generation, step] = max(self.begun, key=self._order.get) != generation

    def call_completed(self, generation, step):
        late = self._is_late[generation, step]
        require(not late, "two live teams", f"{generation} went on beside a later generation")

    def check_calm(self, proposals_before, size):
        """Since the last fault, each member may have cost a few proposals, but no more."""
        count = self.proposals - proposals_before
        require(count <= 4 * size + 4, "endless generations", f"{count} after the last fault")

    def check_whole(self, expected, inside):
        """`inside` has the members of each expected process's running generation, or None."""
        whole = all(members is not None and set(members) == set(expected) for members in inside)
        require(whole, "a stranded member", f"{sorted(expected)} are in generations of {inside}")
