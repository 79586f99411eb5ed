"""The slow simulator: the same stories and oracle, with real members on the fake network."""

import functools
import math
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
TICK = 8


class Bug(Exception):
    """What a body raises when the story says so."""


class Process:
    def __init__(self, flaw):
        self.flaw, self.agreement, self.team, self.members = flaw, None, None, None
        #: Requests that came before it had a team to make them of.
        self.requests = []
        self.must_fail = trio.Event()
        self.worked, self.began_at = 0, None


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
        if pause is not SETTLE:
            return began + pause
        # A leader may be waiting to try a newcomer again.
        due = [one.agreement.wake_at for one in self.running.values() if one.agreement]
        return max([self._last_change, *filter(math.isfinite, due)]) + QUIET

    def _process_of(self, agreement):
        process = self.running.get(agreement.status.address)
        return process if process and process.agreement is agreement else None

    def changed(self, agreement, before):
        status = agreement.status
        if (process := self._process_of(agreement)) is None:
            return
        self._last_change = trio.current_time()
        self.oracle.proposals += bool(status.proposal and status.proposal != before.proposal)
        if (stage := stage_reached(before, status)) is not None:
            self._stages.send_nowait((process, status.address, stage))

    def took_state(self, agreement):
        record = agreement.status.record
        if (process := self._process_of(agreement)) is not None:
            self.oracle.took_state((record.team, record.synced), agreement.life, process.team.state)

    async def _main(self, address, process):
        options = {"state": (), "timeout": math.inf, "settings": Settings(liveness=LIVENESS)}
        try:
            async with join_team(address, self.story.listed, **options) as team:
                process.team, process.agreement = team, team._member._agreement
                _spoil(team, process.flaw)
                for request in process.requests:
                    getattr(team, request)()
                async for generation in team:
                    if process.flaw == "dawdles" and not process.worked:
                        await trio.sleep(100)
                    async with generation as mesh, trio.open_nursery() as nursery:
                        nursery.start_soon(_fail_when_told, process)
                        await self._work(process, generation, mesh)
                        nursery.cancel_scope.cancel()
        except* Bug:
            pass
        except* NoQuorum:
            # There is no timeout, so it must have been entering when it was told to go.
            if not (process.team._member.presence.asked_to_leave or process.team.stop_requested):
                raise
        finally:
            if self.running.get(address) is process:
                del self.running[address]

    async def _work(self, process, generation, mesh):
        team, oracle, agreement = process.team, self.oracle, process.agreement
        await (
            trio.lowlevel.checkpoint_if_cancelled()
        )  # A process that has crashed runs on a little.
        key = (agreement.status.record.team, generation.number)
        oracle.began(key, agreement.accepted.members, team.state, generation.recovered)
        process.members, process.began_at = generation.members, trio.current_time()
        try:
            async for step in mesh.world.ticks(TICK):
                oracle.call_began(key, step)
                assert await mesh.world.all_reduce(1, Reduce.SUM) == len(generation.members)
                oracle.call_completed(key, step)
                team.save((*team.state, (key, step)))
                oracle.saved(key, step, agreement.life)
        finally:
            process.worked += trio.current_time() - process.began_at
            process.members = None

    # What the story does

    def start(self, address, flaw=None):
        process = self.running[address] = Process(flaw)
        self._cluster.start(self._main, address, process, ranks=[self._hosts[address]])

    def crash(self, address):
        del self.running[address]
        self._cluster.crash(self._hosts[address])

    def fail(self, address):
        self.running[address].must_fail.set()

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

    def inside(self, addresses):
        return [self.running[address].members for address in addresses]

    def time_at_work(self, address):
        process = self.running[address]
        return process.worked + (trio.current_time() - process.began_at if process.members else 0)


async def _fail_when_told(process):
    await process.must_fail.wait()
    raise Bug


def _spoil(team, flaw):
    async def take_no_state(*_):
        await trio.sleep(math.inf if flaw == "stalls" else 0)
        raise Bug

    if flaw == "firewalled":
        team._member.presence.contacts.host_of = lambda life: "test"
    elif flaw in ("stalls", "chokes"):
        team._saved.synchronize = take_no_state


class Observed(Agreement):
    def __init__(self, stack, *arguments, **options):
        super().__init__(*arguments, **options)
        self._stack, self._before = stack, self.status

    def step(self, now):
        super().step(now)
        before, self._before = self._before, self.status
        if self.status is not before:
            self._stack.changed(self, before)

    def take_state(self, verdict, members):
        super().take_state(verdict, members)
        self._stack.took_state(self)


async def _tell(seed):
    luck = random.Random(seed)
    size = luck.randint(2, 6)
    network = FakeNetwork(latency=(0.0001, luck.choice([0.001, 0.005, 0.05])))
    async with open_cluster(size, network=network) as cluster:
        return await Stack(luck, cluster, network, size).run()


def run_seed(seed):
    return simulated([seed])(_tell, seed)
