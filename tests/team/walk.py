"""A random walk over the safety rules alone, with the worst of leaders.

Any members may be proposed at any time, with any number, and each moves on at its own pace. So the
promises must follow from `safety`, and not from the good sense of `agreement` and `choosing`.
"""

import itertools
import random
from collections import Counter

import attrs

from trio_collective._team import safety
from trio_collective._team.agreement import Agreement
from trio_collective._team.messages import Proposal
from trio_collective._team.safety import Offer

from .model import Keeper
from .oracle import Oracle

STEPS = 120


class Process:
    def __init__(self, life, keeper, agreement):
        self.life, self.keeper, self.agreement = life, keeper, agreement
        #: The steps that it has yet to take in its mesh.
        self.mesh = self.steps = None


class Mesh:
    def __init__(self, number, members):
        self.members = members
        self.proposal = Proposal(number, {process.life: 1 for process in members})
        self.invited = set(members)
        #: By collective call: what each member that has entered it put in.
        self.calls = {}


class Walk:
    def __init__(self, seed):
        self.luck = luck = random.Random(seed)
        self.durable, self._serial = luck.random() < 0.5, itertools.count(1)
        voters = luck.choice([1, 2, 3, 3, 3, 5])
        addresses = [f"host{n}:1" for n in range(voters + luck.randint(0, 2))]
        self.listed = addresses[:voters]
        self.oracle = Oracle(self.listed)
        self.running = {address: self._start(address, Keeper()) for address in addresses}

    def _start(self, address, keeper):
        life = f"{address}#{next(self._serial)}"
        return Process(
            life, keeper, Agreement(life, self.listed, keeper.record, durable=self.durable)
        )

    def run(self):
        luck, meshes = self.luck, []
        for _ in range(STEPS):
            dice, everyone = luck.random(), list(self.running.values())
            if dice < 0.05:
                address = luck.choice(list(self.running))
                is_kept = self.durable and luck.random() < 0.8
                keeper = self.running[address].keeper if is_kept else Keeper()
                self.running[address] = self._start(address, keeper)
            elif dice < 0.2 or not meshes:
                size = luck.choice([len(everyone), luck.randint(1, len(everyone))])
                members = luck.sample(everyone, size)
                asked = luck.choice([members, members, members[:1]])
                number = 1 + max(process.agreement.status.record.promised for process in asked)
                meshes = [*meshes[-1:], Mesh(number, members)]
            else:
                mesh = luck.choice([meshes[-1], *meshes])
                for process in mesh.members * 2:
                    if process in everyone and luck.random() < 0.8:
                        self._advance(process, mesh)
        return Counter(generations=len(self.oracle.begun), recoveries=self.oracle.recoveries)

    def _advance(self, process, mesh):
        if process.mesh is mesh:
            next(process.steps, None)
        elif process in mesh.invited:
            mesh.invited.remove(process)
            if safety.may_promise(process.agreement.status.record, mesh.proposal.number):
                process.mesh, process.steps = mesh, self._take_part(process, mesh)
                process.agreement.accept(process.life, mesh.proposal)
                self.store_promise(process.keeper, mesh.proposal.number)

    def store_promise(self, keeper, number):
        keeper.record = attrs.evolve(keeper.record, promised=number)

    def store_state(self, keeper, record, state):
        keeper.put(record, state)
        yield

    def _take_part(self, process, mesh):
        agreement, keeper, calls = process.agreement, process.keeper, itertools.count()

        def gather(value=None):
            entered = mesh.calls.setdefault(next(calls), {})
            entered[process] = value
            while len(entered) < len(mesh.members):
                yield
            return [entered[member] for member in mesh.members]

        yield from gather()  # The mesh forms.
        is_voter, known = agreement.status.address in self.listed, agreement.status.began
        offer = Offer(keeper.record, is_voter, next(self._serial), known, agreement.recovered)
        offers, states = zip(*(yield from gather((offer, keeper.state))), strict=True)
        verdict = safety.judge(offers, mesh.proposal.number, len(self.listed), self.durable)
        if verdict is None:
            return
        generation, state = (verdict.record.team, mesh.proposal.number), states[verdict.source]
        yield
        self.oracle.took_state(generation, process.life, state)
        agreement.take_state(verdict, ())
        yield from self.store_state(keeper, verdict.record, state)
        yield from gather()
        if not verdict.record.established:
            keeper.record = attrs.evolve(keeper.record, established=is_voter)
            yield from gather()
            keeper.record = attrs.evolve(keeper.record, established=True)
        agreement.begin()
        self.oracle.began(generation, mesh.proposal.members, state, verdict.recovered)
        for step in itertools.count():
            # A save needs no call, so a member that is cut off can make several by itself.
            record = attrs.evolve(keeper.record, position=keeper.record.position + 1)
            keeper.put(record, (*keeper.state, (generation, step)))
            self.oracle.saved(generation, step, process.life)
            yield
            if step % 3 == 2:
                self.oracle.call_began(generation, step)
                yield from gather()
                self.oracle.call_completed(generation, step)


def run_seed(seed):
    return Walk(seed).run()
