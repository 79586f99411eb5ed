"""A fast simulator of a replica's protocol: `python -m tests.replica.model FIRST_SEED COUNT`.

It runs the real rounds, hand-over, log, state machine and queue of requests, and the team's real
safety rules (`may_promise` and `judge`). These are modelled:

- The choice of members. Any processes may try to form a generation at any time, which covers every
  partition and every wrong suspicion.
- The mesh. Frames stay in order, a cut link holds them back, and a member may notice a failure at
  any later time.
- The disk, which is a dict. A crash loses every write that has not run, and the rest are whole.
- trio. A seeded loop steps the coroutines, so that a seed takes milliseconds.

test_simulation.py also runs the whole stack, for fewer seeds.
"""

import contextlib
import logging
import marshal
import random
import sys
import time
import types
from collections import Counter, defaultdict, deque
from pathlib import Path
from unittest import mock

import attrs

from trio_collective._replica import copy, handover, log, machine, rounds
from trio_collective._replica.directory import Contents
from trio_collective._team import safety

from . import history

STEPS = 420
CODEC = types.SimpleNamespace(encode=marshal.dumps, decode=marshal.loads)


@types.coroutine
def until(condition):
    yield condition


class ModelDirectory:
    """Has the effects of `Directory`, as test_directory.py checks."""

    path = log_file = Path("model")

    def __init__(self):
        self.header, self.snapshot, self.entries = {}, b"", {}

    def open(self):
        return Contents(self.header, self.snapshot, [*map(self.entries.get, sorted(self.entries))])

    def append(self, position, entry):
        self.entries[position] = entry

    def write(self, header, snapshot, keep, entries):
        base, self.snapshot = snapshot or (0, self.snapshot)
        self.header = header
        self.entries = {n: entry for n, entry in self.entries.items() if base < n <= keep}
        self.entries.update(enumerate(entries, keep + 1))

    @property
    def is_established(self):
        return self.header.get("record", {}).get("established", False)


@attrs.define(eq=False)
class Mesh:
    number: int
    members: list
    frames: dict = attrs.Factory(lambda: defaultdict(deque))
    joined: set = attrs.Factory(set)
    stop_requested: bool = False
    is_broken: bool = False


class Seat:
    """One member's end of a mesh. It stands for both the `Group` and the `Doorbell`."""

    def __init__(self, mesh, process):
        self.mesh, self.process = mesh, process
        self.size, self.index = len(mesh.members), mesh.members.index(process)

    async def _exchange(self, kind, payloads, sources):
        frames, index, cuts = self.mesh.frames, self.index, self.process.model.cuts
        for rank, payload in enumerate(payloads):
            assert len(payload) <= self.process.model.max_payload, "a payload is too long"
            frames[index, rank].append((kind, bytes(payload)))
        queues = [frames[rank, index] for rank in sources]
        links = [(self.mesh.members[rank].host, self.process.host) for rank in sources]
        # What had come before a link was cut can still be read.
        came = [bool(queue) and link not in cuts for queue, link in zip(queues, links, strict=True)]
        awaited = [link for link, has_come in zip(links, came, strict=True) if not has_come]
        await until(lambda: all(queues) and cuts.isdisjoint(awaited))
        kinds, received = zip(*[queue.popleft() for queue in queues], strict=True)
        assert set(kinds) == {kind}, "the members are out of step"
        return list(received)

    async def all_gather(self, payload):
        return await self._exchange("all_gather", [payload] * self.size, range(self.size))

    async def barrier(self):
        await self._exchange("barrier", [b""] * self.size, range(self.size))

    async def scatter(self, payloads, root):
        return (await self._exchange("scatter", payloads or [], [root]))[0]

    async def broadcast(self, payload, root):
        return await self.scatter([payload] * self.size if root == self.index else None, root)

    @property
    def stop_requested(self):
        return self.mesh.stop_requested

    async def wait(self):
        requests, frames = self.process.copy.requests, self.mesh.frames
        queues = [frames[rank, self.index] for rank in range(self.size)]
        await until(lambda: requests.need_a_round or self.stop_requested or any(queues))
        return False

    async def clear(self, ringers):
        pass


@attrs.define(eq=False)
class Host:
    name: str
    votes: bool
    apply: object
    store: ModelDirectory = attrs.Factory(ModelDirectory)
    process: "Process | None" = None


class Process:
    def __init__(self, model, host):
        self.model, self.host, self.mesh = model, host, None
        self.jobs, self.submits, self.reads = deque(), [], []
        self.frozen_until, self.has_entered, self.seen = 0, False, 0
        self.copy = copy.Copy(
            log.Log(host.store, self.run_job, host.store.open(), {}),
            machine.Machine([], host.apply, CODEC),
            model.max_payload,
            lambda: None,
        )
        self.keeper = handover.LogKeeper(self.copy)
        self.start(self.copy.load())

    def start(self, task):
        self.task, self.is_ready = task, lambda: True

    async def run_job(self, job):
        self.jobs.append(job)
        await until(lambda: not self.jobs)

    def leave_mesh(self):
        if self.mesh is not None:
            self.task.close()
            self.mesh.is_broken, self.mesh, self.task = True, None, None

    async def take_part(self, mesh):
        """Steps 2 to 4 of the team's protocol, and then what `open_replica` does in its body."""
        keeper, seat, model = self.keeper, Seat(mesh, self), self.model
        await keeper.store(attrs.evolve(keeper.record, promised=mesh.number))
        mesh.joined.add(self)
        await until(lambda: len(mesh.joined) == seat.size)
        said = await seat.all_gather(marshal.dumps(attrs.astuple(keeper.record)))
        held = [safety.Record(*marshal.loads(one)) for one in said]
        votes = [member.host.votes for member in mesh.members]
        offers = [safety.Offer(*one, 1, 0, False) for one in zip(held, votes, strict=True)]
        if (verdict := safety.judge(offers, mesh.number, model.voters, durable=True)) is None:
            return
        record = verdict.record
        await keeper.synchronize(seat, verdict.source, held, record)
        await seat.barrier()
        if not record.established:
            if self.host.votes:
                await keeper.store(attrs.evolve(record, established=True))
            await seat.barrier()
            if not self.host.votes:
                await keeper.store(attrs.evolve(record, established=True))
        assert model.begun.setdefault(mesh.number, mesh) is mesh, "a generation's number repeats"
        await self.copy.apply_through(self.copy.log.position)
        await rounds.make_rounds(self.copy, seat, seat, self.check_state)

    def check_state(self):
        """After each round, which all members finish with the same state."""
        self.has_entered, now = True, self.copy.machine
        known = self.model.states.setdefault((self.mesh, now.position), list(now.state))
        assert known == now.state, "the members have drifted apart"

    def step(self):
        try:
            self.is_ready = self.task.send(None)
        except StopIteration:
            self.leave_mesh()
            self.task = None
        except history.Refused as error:
            is_justified = self.host.apply is history.old_apply and str(error).startswith("new")
            assert is_justified, f"a member ended with {error!r}"
            self.model.counts["members ended by apply"] += 1
            self.crash()
        self.collect()

    def collect(self):
        model = self.model
        assert len(self.copy.state) >= self.seen, "the state that the user reads has gone back"
        self.seen = len(self.copy.state)
        for call, submission in [one for one in self.submits if one[1].done.is_set()]:
            self.submits.remove((call, submission))
            value, error = submission.outcome
            model.history.end(call, error or value)
            model.counts[type(error).__name__ if error else "commands"] += 1
        while self.reads and self.reads[0][1] <= self.copy.requests.reads_confirmed:
            model.history.end(self.reads.pop(0)[0], list(self.copy.state))
            model.counts["reads"] += 1

    def submit(self, command):
        submission = self.copy.requests.add(CODEC.encode(command))
        self.submits.append((self.model.history.begin(command), submission))

    def read(self):
        self.copy.requests.reads_asked += 1
        self.reads.append((self.model.history.begin(), self.copy.requests.reads_asked))

    def crash(self):
        self.model.counts["crashes inside writes"] += bool(self.jobs)
        self.leave_mesh()
        if self.task is not None:
            self.task.close()
        self.host.process = None


class Model:
    def __init__(self, seed, counts):
        self.luck = luck = random.Random(seed)
        self.counts, self.history = counts, history.History()
        self.voters, self.max_payload = luck.choice([3, 3, 3, 3, 5]), luck.choice([120, 10**6])
        # Each seed leans towards its own faults, which reaches deeper than an even mix.
        self.kinds = luck.choice([["a"], ["a"], ["a", "a", "bad"], ["a", "new"], ["bad", "new"]])
        self.faults = luck.choices(FAULTS, k=luck.randint(1, 4))
        self.fault_rate = luck.choice([0.015, 0.03, 0.05])
        versions = [history.apply, history.old_apply, history.old_apply]
        self.hosts = [
            Host(f"host{n}", n < self.voters, luck.choice(versions))
            for n in range(self.voters + (luck.random() < 0.2))
        ]
        self.cuts, self.meshes, self.begun, self.states, self.now = set(), [], {}, {}, 0

    @property
    def processes(self):
        return [host.process for host in self.hosts if host.process is not None]

    def run(self):
        luck = self.luck
        self.settle()  # Founding takes many steps, so only some seeds meet faults during it.
        for self.now in range(STEPS):
            chance = luck.random()
            if chance < self.fault_rate and self.processes:
                luck.choice(self.faults)(self, luck.choice(self.processes))
            elif chance > 0.9:
                self.call()
            elif not self.step():
                self.mend() if luck.random() < 0.7 else self.call()
        self.finish()

    def step(self):
        """Let one task or disk go on, if any can."""
        choices = []
        for process in self.processes:
            if process.frozen_until <= self.now:
                if process.task is not None and process.is_ready():
                    choices.append(process.step)
                if process.jobs:
                    choices.append(lambda jobs=process.jobs: jobs.popleft()())
        if choices:
            self.luck.choice(choices)()
        return bool(choices)

    def settle(self):
        self.restart_all()
        self.propose(self.processes)
        for _ in range(self.luck.choice([20, 35, 200, 200, 200])):
            if not self.step():
                break

    def call(self):
        if entered := [one for one in self.processes if one.has_entered]:
            process, luck = self.luck.choice(entered), self.luck
            if luck.random() < 0.35:
                process.read()
            elif process.submits and luck.random() < 0.1:
                process.copy.requests.remove(process.submits.pop(0)[1])  # It is cancelled.
            else:
                process.submit(f"{luck.choice(self.kinds)}{len(self.history.calls)}")

    def mend(self):
        """Nothing can move. Restart hosts, heal links, or have some members try a generation."""
        luck = self.luck
        running = Counter(one.mesh for one in self.processes if one.mesh and not one.mesh.is_broken)
        if luck.random() < 0.3:
            self.cuts.clear()
        if len(self.processes) < len(self.hosts) and luck.random() < 0.6:
            self.restart_all()
        elif self.cuts or not running or luck.random() < 0.4:
            self.regroup(None)

    def restart_all(self):
        for host in self.hosts:
            if host.process is None:
                if self.luck.random() < 0.4:
                    host.apply = history.apply
                host.process = Process(self, host)
                while host.process is not None and host.process.task is not None:
                    host.process.step()

    def propose(self, members):
        """Members that have promised as much already refuse, and the mesh then never forms."""
        number = 1 + max((one.keeper.record.promised for one in members), default=0)
        mesh = Mesh(number - (self.luck.random() < 0.05), members)
        for process in members:
            if safety.may_promise(process.keeper.record, mesh.number):
                process.leave_mesh()
                process.mesh = mesh
                process.start(process.take_part(mesh))
            else:
                mesh.is_broken = True

    # Faults, each given a victim

    def regroup(self, _):
        members = [one for one in self.processes if one.frozen_until <= self.now]
        count = self.luck.choice([len(members), self.voters // 2 + 1, self.voters // 2 + 1])
        self.propose(self.luck.sample(members, min(count, len(members))))

    def crash(self, victim):
        victim.crash()

    def cut_power(self, _):
        self.counts["power cuts"] += 1
        for process in self.processes:
            process.crash()

    def wipe(self, victim):
        victim.crash()
        others = [host for host in self.hosts if host.votes and host is not victim.host]
        if 2 * sum(host.store.is_established for host in others) > self.voters:
            self.counts["wiped disks"] += 1
            victim.host.store = ModelDirectory()

    def cut_link(self, victim):
        self.counts["cut links"] += 1
        self.cuts.add(
            (self.luck.choice([h for h in self.hosts if h is not victim.host]), victim.host)
        )

    def freeze(self, victim):
        victim.frozen_until = self.now + self.luck.randrange(120)

    def store_settled(self, victim):
        with contextlib.closing(victim.copy.log.write()) as write:
            write.send(None)

    def stop(self, victim):
        if victim.mesh is not None:
            victim.mesh.stop_requested = True

    def leave(self, victim):
        if victim.has_entered:
            victim.leave_mesh()
            victim.start(victim.copy.save())
            victim.step()
            while victim.jobs:
                victim.jobs.popleft()()
            victim.crash()

    def finish(self):
        """With every fault mended and the code upgraded, every call must end."""
        self.cuts.clear()
        self.now = float("inf")
        for _ in range(2 * len(self.hosts)):
            for host in self.hosts:
                if host.process is None:
                    host.apply = history.apply
            self.restart_all()
            self.propose(self.processes)
            for process in self.processes:
                process.read()
            for _ in range(10_000):
                if not self.step():
                    break
            everyone = self.processes
            if len(everyone) == len(self.hosts) and not any(p.reads or p.submits for p in everyone):
                break
        else:
            raise AssertionError("the team does not serve, though all its members are there")
        self.history.check(everyone[0].copy.state)
        self.counts["generations"] += len(self.begun)
        for process in everyone:
            process.leave_mesh()


FAULTS = [
    *(Model.regroup, Model.regroup, Model.crash, Model.crash, Model.cut_power, Model.wipe),
    *(Model.cut_link, Model.freeze, Model.stop, Model.store_settled, Model.leave),
]


def run_seeds(seeds):
    """Returns how often each thing happened. A failure has a note that names its seed."""
    counts = Counter()
    with (
        mock.patch("trio.lowlevel.checkpoint", lambda: until(lambda: True)),
        mock.patch.object(copy, "logger", logging.Logger("silent", logging.CRITICAL)),
        mock.patch.object(log, "_LEAST_BYTES", 100),
    ):
        for seed in seeds:
            model = Model(seed, counts)
            try:
                model.run()
            except Exception as error:
                error.add_note(f"to replay it: python -m {__spec__.name} {seed} 1")
                for process in model.processes:
                    with contextlib.suppress(AttributeError):
                        process.task.close()
                raise
    return counts


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for what, times in sorted(run_seeds(range(first, first + count)).items()):
        print(f"{times:>10,} {what}")
    print(f"{count:,} seeds passed, in {time.process_time():.0f} s of CPU")
