"""The slow simulator: the same stories and oracle, with real members on the fake network."""

import functools
import random
from unittest import mock

import trio

from trio_collective import NoQuorum, Reduce, Settings, join_team
from trio_collective._team import member
from trio_collective._team.agreement import Agreement
from trio_collective.testing import FakeNetwork, open_cluster, simulated

from .model import LIVENESS
from .oracle import Oracle
from .story import SETTLE, Story, stage_reached

#: Longer than any wait of a member's: for a handshake, a mesh that cannot form, or a leaver.
QUIET = 12.5
TICK = 4


class Process:
    def __init__(self):
        self.agreement = self.team = self.members = None
        #: Requests that came before it had a team to make them of.
        self.requests = []


class Stack:
    def __init__(self, luck, cluster, network, size):
        self._cluster, self._network = cluster, network
        self._hosts = {cluster.address(host): host for host in range(size)}
        self.story = Story(luck, list(self._hosts))
        self.oracle = Oracle(self.story.listed)
        self.running = {}
        self._last_change = 0
        self._stages, self._aims = trio.open_memory_channel(float("inf"))

    async def run(self):
        with mock.patch.object(member, "Agreement", functools.partial(Observed, self)):
            for pause in self.story.tell(self, self.oracle):
                self._last_change = began = trio.current_time()
                while (end := self._end_of(pause, began)) > trio.current_time():
                    with trio.move_on_at(end):
                        process, address, stage = await self._aims.receive()
                        if self.running.get(address) is process:
                            self.story.on_progress(address, stage)
                    self.story.check_calm()
        return self.story.seen

    def _end_of(self, pause, began):
        return self._last_change + QUIET if pause is SETTLE else began + pause

    def changed(self, address, agreement, before):
        process, status = self.running.get(address), agreement.status
        if process is None or process.agreement is not agreement:
            return
        self._last_change = trio.current_time()
        if status.plan is not None:
            self.oracle.planned(status.founding, status.plan)
        if (stage := stage_reached(before, status)) is not None:
            self._stages.send_nowait((process, address, stage))

    async def _main(self, address, process):
        options = {"state": (), "timeout": float("inf"), "settings": Settings(liveness=LIVENESS)}
        try:
            async with join_team(address, self.story.listed, **options) as team:
                process.team, process.agreement = team, team._member._agreement
                for request in process.requests:
                    getattr(team, request)()
                async for generation in team:
                    async with generation as mesh:
                        await self._work(address, process, generation, mesh)
        except* NoQuorum:
            # There is no timeout, so this is a leaver that has stopped waiting for a mesh.
            if not process.team._member._asked_to_leave:
                raise
        finally:
            if self.running.get(address) is process:
                del self.running[address]

    async def _work(self, address, process, generation, mesh):
        team, oracle = process.team, self.oracle
        key = (process.agreement.status.founding, generation.number)
        oracle.began(key, generation.members, team.state)
        process.members = generation.members
        try:
            async for step in mesh.world.ticks(TICK):
                oracle.call_began(key, step)
                assert await mesh.world.all_reduce(1, Reduce.SUM) == len(generation.members)
                oracle.call_completed(key, step)
                team.save((*team.state, (generation.number, step)))
                oracle.saved(key, step, address)
        finally:
            process.members = None

    # What the story does

    def start(self, address):
        process = self.running[address] = Process()
        self._cluster.start(self._main, address, process, ranks=[self._hosts[address]])

    def crash(self, address):
        del self.running[address]
        self._cluster.crash(self._hosts[address])

    def leave(self, address):
        self._ask(self.running[address], "leave")

    def request_stop(self, address):
        self._ask(self.running[address], "request_stop")

    def _ask(self, process, request):
        if process.team is None:
            process.requests.append(request)
        else:
            getattr(process.team, request)()

    def cut(self, senders, receivers, one_way):
        sides = [[self._hosts[address] for address in side] for side in (senders, receivers)]
        self._network.partition(*sides, one_way=one_way)

    def heal(self):
        self._network.heal()

    def statuses(self):
        return [one.agreement.status for one in self.running.values() if one.agreement]

    def inside(self):
        return [process.members for process in self.running.values()]


class Observed(Agreement):
    def __init__(self, stack, life, listed):
        super().__init__(life, listed)
        self._changed = functools.partial(stack.changed, life.partition("#")[0], self)
        self._before = self.status

    def step(self):
        super().step()
        before, self._before = self._before, self.status
        if self.status is not before:
            self._changed(before)


async def _tell(seed):
    luck = random.Random(seed)
    size = luck.randint(2, 7)
    network = FakeNetwork(latency=(0.0001, luck.choice([0.001, 0.005, 0.05])))
    async with open_cluster(size, network=network) as cluster:
        return await Stack(luck, cluster, network, size).run()


def run_seed(seed):
    return simulated([seed])(_tell, seed)
