"""No accepted job is lost: in virtual time for many schedules, and with real processes."""

import contextlib
import itertools
import signal
import subprocess
import sys

import pytest
import trio

from docs.examples import job_service
from trio_collective.testing import FakeNetwork, open_cluster

from ...cli.support import linux_only, read_until, started
from ...core.connect.support import reserved
from .support import for_each_seed

CLIENT_PORT = 8000


async def ask(where, line):
    """A member's answer, or "" if it gave none."""
    answer = b""
    with contextlib.suppress(OSError, trio.BrokenResourceError):
        async with await trio.open_tcp_stream(*where) as stream:
            await stream.send_all(line.encode() + b"\n")
            async for data in stream:
                answer += data
    return answer.decode().strip()


class Load:
    """Clients that give each job to one member, once, and remember which were accepted."""

    def __init__(self, doors):
        self.doors, self.accepted = doors, []
        self._numbers, self._more = itertools.count(), trio.Event()

    async def submit(self, door, pause):
        while True:
            job = f"job {next(self._numbers)}"
            if await ask(door, job):
                self.accepted.append(job)
                self._more.set()
            await trio.sleep(pause)

    @contextlib.asynccontextmanager
    async def running(self, pause):
        async with trio.open_nursery() as nursery:
            for door in self.doors:
                nursery.start_soon(self.submit, door, pause)
            yield
            nursery.cancel_scope.cancel()

    async def wait_for(self, count):
        goal = len(self.accepted) + count
        while len(self.accepted) < goal:
            self._more = trio.Event()
            await self._more.wait()

    async def check(self, door):
        """Asking submits a job again, so each must be done at the first time of asking."""
        marker = "x" * 20
        for n in range(12):  # Enough for each member to get one, behind all its earlier jobs.
            while not (await ask(door, f"{marker} {n}")).startswith("done"):  # noqa: ASYNC110
                await trio.sleep(job_service.ROUND)
        answers = [await ask(door, job) for job in self.accepted]
        assert answers == [f"done {job.upper()}" for job in self.accepted]


@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 10), marks=pytest.mark.long)], ids=str
)
def test_no_accepted_job_is_lost_to_crashes_and_leaves_at_random_moments(seeds):
    async def scenario(luck):
        async with open_cluster(3, network=FakeNetwork(latency=(0.0001, 0.005))) as cluster:
            voters = [cluster.address(rank) for rank in range(3)]
            for rank, address in enumerate(voters):
                cluster.start(job_service.main, address, CLIENT_PORT, voters, ranks=[rank])
            load = Load([(f"rank{rank}", CLIENT_PORT) for rank in range(3)])
            with trio.fail_after(60):
                async with load.running(pause=0.02):
                    for victim in luck.sample(range(3), 3):
                        await load.wait_for(3)
                        await trio.sleep(luck.uniform(0, job_service.ROUND))
                        if luck.random() < 0.3:
                            cluster.signal(victim, signal.SIGTERM)
                            await trio.sleep(0.2)
                        cluster.restart(victim)
                        while not await ask(load.doors[victim], "back"):  # noqa: ASYNC110
                            await trio.sleep(0.01)
                await load.check(load.doors[0])
                cluster.signal(1, signal.SIGINT)
                assert not any(outcome.error for outcome in await cluster.outcomes())

    for_each_seed(seeds, scenario)


async def test_a_client_cannot_upset_a_member(autojump_clock):
    async with open_cluster(1) as cluster:
        cluster.start(job_service.main, cluster.address(0), CLIENT_PORT, [cluster.address(0)])
        await trio.sleep(1)
        door = ("rank0", CLIENT_PORT)
        assert await ask(door, "x" * 1001) == "refused: over 1000 bytes"
        assert await ask(door, "") == ""
        assert await ask(door, " hello\r") == "accepted"
        await trio.sleep(1)
        assert await ask(door, "hello") == "done HELLO"
        cluster.signal(0, signal.SIGTERM)


async def test_a_member_that_cannot_open_its_port_fails_alone(autojump_clock):
    async def blocked(*arguments):
        [taken] = await trio.open_tcp_listeners(CLIENT_PORT, host="0.0.0.0")
        async with taken:
            await job_service.main(*arguments)

    async with open_cluster(2) as cluster:
        voters, door = [cluster.address(0)], ("rank0", CLIENT_PORT)
        cluster.start(job_service.main, voters[0], CLIENT_PORT, voters, ranks=[0])
        await trio.sleep(1)
        assert await ask(door, "hello") == "accepted"
        cluster.start(blocked, cluster.address(1), CLIENT_PORT, voters, ranks=[1])
        await trio.sleep(1)
        assert await ask(door, "hello") == "done HELLO"
        cluster.signal(0, signal.SIGTERM)
        first, second = await cluster.outcomes()
    assert first.error is None
    assert second.error.subgroup(OSError)


async def test_ctrl_c_ends_a_member_that_waits_for_the_other_voters(autojump_clock):
    async with open_cluster(2) as cluster:
        voters = [cluster.address(0), cluster.address(1)]
        cluster.start(job_service.main, voters[0], CLIENT_PORT, voters, ranks=[0])
        await trio.sleep(1)
        cluster.signal(0, signal.SIGINT)
        assert [outcome.error for outcome in await cluster.outcomes()] == [None]


@linux_only
@pytest.mark.long
async def test_real_processes_are_killed_restarted_and_scaled_under_load():
    def start(n):
        command = [sys.executable, "-W", "error", job_service.__file__]
        arguments = [addresses[n], str(load.doors[n][1]), *addresses[:3]]
        members[n] = stack.enter_context(started(command + arguments, stdout=subprocess.DEVNULL))

    async def size_becomes(size, *numbers):
        for n in numbers:
            log = members[n].stderr.fileno()
            ending = f" of {size} in generation".encode()
            await trio.to_thread.run_sync(read_until, log, ending, abandon_on_cancel=True)
        await load.wait_for(10)

    async def end(n, number):
        members[n].send_signal(number)
        return await trio.to_thread.run_sync(members[n].wait, 30)

    with contextlib.ExitStack() as stack, trio.fail_after(110):
        ports = [int(stack.enter_context(reserved()).rpartition(":")[2]) for _ in range(10)]
        addresses = [f"127.0.0.1:{port}" for port in ports[:5]]
        load, members = Load([("127.0.0.1", port) for port in ports[5:]]), {}
        async with load.running(pause=0.01):
            for n in range(4):
                start(n)
            await size_becomes(4, *range(4))
            for number, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)]:
                for n in range(4):
                    assert await end(n, number) == status
                    await size_becomes(3, *(other for other in range(4) if other != n))
                    start(n)
                    await size_becomes(4, *range(4))
            start(4)
            await size_becomes(5, *range(5))
            assert [await end(n, signal.SIGTERM) for n in (4, 3)] == [0, 0]
            await size_becomes(3, *range(3))
        await load.check(load.doors[0])
        assert await end(1, signal.SIGINT) == 0
        assert [await trio.to_thread.run_sync(members[n].wait, 30) for n in (0, 2)] == [0, 0]
    assert len(load.accepted) >= 190
