"""python -m tests.core.links.stress [FIRST [COUNT]]: stress shared memory with processes.

Every rank draws the same program from the seed, and checks every byte that it gets. Sizes cluster
around those of a ring, a slot and a small frame, so that rings wrap and fill and slots are reused.
Idle receivers are cancelled and retried. Meanwhile ranks are stopped and continued, and in the end
one is killed, whom all the others must name.
"""

import contextlib
import itertools
import os
import random
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import trio

from trio_collective import CollectiveErrorGroup, Listener, Reduce, Settings, causes, open_mesh
from trio_collective._core.links.shared import moving

_EDGES = [0, 100, 3000, 2**15, 2**16, 2**17, 2**18, 2**20]
_LONGEST = 6 * 2**20
_PATIENCE = 60


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


class Rank:
    def __init__(self, mesh, seed):
        self.mesh, self.seed, self.checked = mesh, seed, 0
        self.noise = random.Random(seed).randbytes(_LONGEST + 2**16)

    def payload(self, luck):
        size = max(0, luck.choice(_EDGES) + luck.randrange(-150, 150))
        size = luck.randrange(_LONGEST) if luck.random() < 0.03 else size
        start = luck.randrange(2**16)
        return self.noise[start : start + size]

    def check(self, found, expected):
        assert found == expected, f"seed {self.seed}: rank {self.mesh.rank} got wrong bytes"
        self.checked += 1

    async def retrying(self, call, luck):
        """For calls that can be cancelled without trace."""
        for tries in itertools.count():
            with trio.move_on_after(luck.random() * 1e-4 * 2 ** min(tries, 8)):
                return await call()

    async def lane(self, name):
        group, me, size = self.mesh.world.on_lane(name), self.mesh.rank, self.mesh.size
        luck, own_luck = random.Random(f"{self.seed} {name}"), random.Random(me)
        while True:
            each, root = [self.payload(luck) for _ in range(size)], luck.randrange(size)
            match luck.randrange(5):
                case 0:
                    self.check(await group.all_gather(each[me]), each)
                case 1:
                    self.check(await group.all_to_all(each), [each[me]] * size)
                case 2:
                    for number in range(50):
                        total = await group.all_reduce(number * me, Reduce.SUM)
                        self.check(total, number * sum(range(size)))
                case _ if me == root:
                    for payload in each * 3:
                        await group.broadcast(payload, root=root)
                case _:
                    for payload in each * 3:
                        found = await self.retrying(
                            lambda r=root: group.broadcast(root=r), own_luck
                        )
                        self.check(found, payload)

    async def send_mail(self):
        luck = random.Random(f"{self.seed} {self.mesh.rank}")
        while True:
            to = (self.mesh.rank + 1) % self.mesh.size
            await self.mesh.mailbox("box").send(self.payload(luck), to=to)

    async def receive_mail(self):
        luck = random.Random(f"{self.seed} {(self.mesh.rank - 1) % self.mesh.size}")
        box, own_luck = self.mesh.mailbox("box"), random.Random(0)
        while True:
            self.check((await self.retrying(box.receive, own_luck)).value, self.payload(luck))

    async def run(self, with_mail):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.lane, "")
            if with_mail:
                for task in (self.send_mail, self.receive_mail, lambda: self.lane("other")):
                    nursery.start_soon(task)
            while self.checked < 200:  # noqa: ASYNC110
                await trio.sleep(0.01)
            say("working")


async def be_rank(rank, seed):
    luck = random.Random(seed)
    moving.RINGS &= seed % 4 != 3
    link = "shared memory" if moving.RINGS else "unix socket"
    settings = Settings(window=luck.choice([2**16, 2**22, 2**26]))
    listener = await Listener.bind("127.0.0.1")
    say(listener.address)
    try:
        async with open_mesh(rank, listener, input().split(), settings=settings) as mesh:  # noqa: ASYNC250
            assert {peer.link for peer in mesh.statistics().peers.values()} == {link}
            await (worker := Rank(mesh, seed)).run(with_mail=seed % 2)
    except CollectiveErrorGroup as error:
        say(worker.checked, *(f"{type(cause).__name__}:{cause.rank}" for cause in causes(error)))


def hear(process):
    assert select.select([process.stdout], [], [], _PATIENCE)[0], "a rank hangs"
    return process.stdout.readline().decode().split()


def run_seed(seed, pauses):
    """Return the number of results that the survivors checked."""
    luck, pipe = random.Random(seed), subprocess.PIPE
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(luck.choice([2, 3, 4, 7] if seed > 3 else [2, 3])):
            command = [sys.executable, "-m", __spec__.name, "rank", str(rank), str(seed)]
            root = Path(__file__).parents[3]
            ranks.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, cwd=root))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        addresses = " ".join(hear(rank)[0] for rank in ranks)
        for rank in ranks:
            rank.stdin.write(addresses.encode() + b"\n")
        assert [hear(rank) for rank in ranks] == [["working"]] * len(ranks)
        for _ in range(pauses):
            paused = luck.choice(ranks)
            for number in (signal.SIGSTOP, signal.SIGCONT):
                paused.send_signal(number)
                time.sleep(luck.random() * 0.02)
        victim = luck.randrange(len(ranks))
        ranks.pop(victim).kill()
        reports = [hear(rank) for rank in ranks]
    assert [report[1:] for report in reports] == [[f"PeerClosed:{victim}"]] * len(ranks), reports
    return sum(int(report[0]) for report in reports)


def main(first=0, count=40):
    checked = sum(run_seed(seed, pauses=100) for seed in range(first, first + count))
    print(f"{count} seeds passed, with {checked:,} results checked")


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        trio.run(be_rank, *map(int, sys.argv[2:]))
    else:
        main(*map(int, sys.argv[1:]))
