"""Replicas in a cluster of the tests' kit, which a test uses from outside."""

import contextlib
import functools
import sqlite3

import trio

from trio_collective import open_replica
from trio_collective._replica.disk import disk_runner
from trio_collective.testing import FakeNetwork, open_cluster

from . import history


class Members:
    """`members[rank]` is that rank's replica. Each stays in its block until it is told to leave."""

    def __init__(self, cluster, network, voters, options):
        self.cluster, self.network, self._options = cluster, network, options
        self.voters = [cluster.address(rank) for rank in range(voters)]
        #: What the latest start of each rank ended with, once it has.
        self.endings = {}
        self._replicas, self._scopes, self._changed = {}, {}, trio.Event()

    def __getitem__(self, rank):
        return self._replicas[rank]

    def start(self, *ranks, **options):
        for rank in ranks:
            self._replicas.pop(rank, None)
            self.endings.pop(rank, None)
            where = {"address": self.cluster.address(rank), "voters": self.voters}
            where["directory"] = self.cluster.directory(rank)
            arguments = where | {"state": [], "apply": history.apply} | self._options | options
            self.cluster.start(self._run, rank, arguments, ranks=[rank])

    async def _run(self, rank, arguments):
        ending = None
        if around_disk := arguments.pop("around_disk", None):
            disk_runner.set(functools.partial(around_disk, disk_runner.get()))
        try:
            async with open_replica(**arguments) as self._replicas[rank]:
                with trio.CancelScope() as self._scopes[rank]:
                    self._notify()
                    await trio.sleep_forever()
        except Exception as error:
            ending = error
        # What a rank raises after a crash means nothing.
        await trio.lowlevel.checkpoint()
        self.endings[rank] = ending
        self._notify()

    def _notify(self):
        self._changed.set()
        self._changed = trio.Event()

    async def entered(self, *ranks):
        for rank in ranks:
            while rank not in self._replicas:
                if rank in self.endings:
                    raise AssertionError(f"rank {rank} has ended") from self.endings[rank]
                await self._changed.wait()

    async def ended(self, rank):
        while rank not in self.endings:
            await self._changed.wait()
        return self.endings[rank]

    async def join(self, *ranks, **options):
        self.start(*ranks, **options)
        await self.entered(*ranks)

    async def leave(self, *ranks):
        for rank in ranks:
            self._scopes[rank].cancel()
        assert [await self.ended(rank) for rank in ranks] == [None] * len(ranks)

    async def crash(self, *ranks):
        for rank in ranks:
            self.cluster.crash(rank)
        await trio.sleep(0.001)

    async def together(self, *ranks):
        """Wait until these ranks, and no others, are a generation."""
        await self.entered(*ranks)
        wanted = {self.cluster.address(rank) for rank in ranks}
        for replica in map(self.__getitem__, ranks):
            await replica.wait_until(lambda one=replica: set(one.generation.members) == wanted)

    async def state(self, rank):
        await self[rank].catch_up()
        return self[rank].state

    def wipe(self, rank):
        for file in self.cluster.directory(rank).iterdir():
            file.unlink()


@contextlib.asynccontextmanager
async def open_members(size=3, *, voters=3, start=True, network=None, **options):
    network = network or FakeNetwork(latency=0.0005)
    async with open_cluster(size, network=network) as cluster:
        members = Members(cluster, network, voters, options)
        with trio.fail_after(10_000):
            if start:
                members.start(*range(size))
                await members.together(*range(size))
            yield members
        for rank in range(size):
            with contextlib.suppress(RuntimeError):  # It was never started.
                cluster.crash(rank)


async def waits(call, *arguments, seconds=100):
    """Whether the call has not ended after so long. It is then cancelled."""
    with trio.move_on_after(seconds) as scope:
        await call(*arguments)
    return scope.cancelled_caught


def files_in(directory):
    # SQLite's index of the write-ahead log is scratch, which any reader rebuilds.
    return {
        file.name: file.read_bytes() for file in directory.iterdir() if file.suffix != ".db-shm"
    }


def back_up(directory, backup):
    """As docs/replicas.md says to."""
    backup.mkdir(exist_ok=True)
    with contextlib.closing(sqlite3.connect(directory / "log.db")) as log:
        log.execute("VACUUM INTO ?", (str(backup / "log.db"),))
