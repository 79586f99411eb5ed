"""No accepted job is lost: in virtual time for many schedules, and with real processes."""

import contextlib
import itertools
import signal
import sys

import pytest
import trio

from docs.examples import job_service
from trio_collective.testing import FakeNetwork, open_cluster

from ...cli.support import linux_only, started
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
        for n in range(12):  # Enough for each member to get one, behind all its earlier jobs.
            await result(door, f"marker {n}")
        answers = [await ask(door, job) for job in self.accepted]
        assert answers == [f"done {job.upper()}" for job in self.accepted]


async def result(door, job):
    while (answer := await ask(door, job)) in ("", "accepted"):  # noqa: ASYNC110
        await trio.sleep(0.5 if job.startswith("sleep") else 0.02)
    return answer


def door_of(rank):
    return f"rank{rank}", CLIENT_PORT


@contextlib.asynccontextmanager
async def open_service(size):
    async with open_cluster(size, network=FakeNetwork(latency=(0.0001, 0.005))) as cluster:
        voters = [cluster.address(rank) for rank in range(size)]
        for rank, address in enumerate(voters):
            arguments = address, CLIENT_PORT, cluster.directory(rank), voters
            cluster.start(job_service.main, *arguments, ranks=[rank])
        with trio.fail_after(300):
            for rank in range(size):
                await result(door_of(rank), "ready")
            yield cluster
        for rank in range(size):
            cluster.crash(rank)


@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 8), marks=pytest.mark.long)], ids=str
)
def test_no_accepted_job_is_lost_to_crashes_and_cuts_at_random_moments(seeds):
    async def scenario(luck):
        async with open_service(3) as cluster:
            load = Load([door_of(rank) for rank in range(3)])
            async with load.running(pause=0.3):
                await cluster.disturb(luck.uniform(1, 4))
                await load.wait_for(6)
            await cluster.wait_connected()
            await load.check(load.doors[0])

    for_each_seed(seeds, scenario)


async def test_a_client_cannot_upset_a_member(autojump_clock):
    async with open_service(1):
        assert await ask(door_of(0), "x" * 1001) == "refused: over 1000 bytes"
        assert await ask(door_of(0), "") == ""
        async with await trio.open_tcp_stream(*door_of(0)) as stream:
            await stream.send_all(b"cut sho")
            await stream.send_eof()
            assert await stream.receive_some() == b""
        assert await ask(door_of(0), " hello\r") == "accepted"
        assert await result(door_of(0), "hello") == "done HELLO"


async def test_a_job_that_raises_only_fails(autojump_clock):
    async with open_service(3):
        assert (await result(door_of(0), "sleep well")).startswith("failed ValueError(")
        assert [await result(door_of(n), f"job {n}") for n in range(3)] == [
            f"done JOB {n}" for n in range(3)
        ]


async def test_ctrl_c_makes_only_that_member_leave(autojump_clock):
    async with open_service(3) as cluster:
        cluster.signal(0, signal.SIGINT)
        await trio.sleep(1)
        assert await ask(door_of(0), "hello") == ""
        assert await result(door_of(1), "hello") == "done HELLO"
        for rank in (1, 2):
            cluster.signal(rank, signal.SIGTERM)
        assert [(one.error, one.crashed) for one in await cluster.outcomes()] == [(None, False)] * 3


async def test_long_jobs_run_on_while_a_member_keeps_restarting(autojump_clock, monkeypatch):
    async def keep_restarting():
        while True:
            await trio.sleep(45)
            cluster.crash(0)
            await trio.sleep(1)
            cluster.restart(0)

    starts, perform = [], job_service.perform
    monkeypatch.setattr(job_service, "perform", lambda job: starts.append(job) or perform(job))
    jobs = ["sleep 60", "sleep 61", "sleep 62"]
    async with open_service(3) as cluster, trio.open_nursery() as nursery:
        nursery.start_soon(keep_restarting)
        assert [await ask(door_of(1), job) for job in jobs] == ["accepted"] * 3
        await trio.sleep(110)
        assert [await ask(door_of(1), job) for job in jobs] == [f"done {j.upper()}" for j in jobs]
        nursery.cancel_scope.cancel()
    # Each member got one job, and only that of rank 0 had to start again.
    assert sorted(map(starts.count, jobs)) == [1, 1, 2]


def test_the_orders_of_an_earlier_leader_are_fenced_off():
    jobs = job_service.Jobs()
    for command in [("add", "job"), ("assign", 8, {"job": "new"}), ("assign", 7, {"job": "old"})]:
        job_service.apply(jobs, command)
    assert jobs.workers == {"job": "new"}


@linux_only
@pytest.mark.long
async def test_real_processes_lose_no_job_to_an_upgrade_or_when_all_are_killed(tmp_path):
    def start(n, program):
        arguments = [voters[n], str(load.doors[n][1]), tmp_path / f"member{n}", *voters]
        command = [sys.executable, "-W", "error", program, *arguments]
        log = stack.enter_context((tmp_path / f"log{n}").open("a"))
        members[n] = stack.enter_context(started(command, stderr=log))

    async def end(number, *which):
        for n in which:
            members[n].send_signal(number)
        return [await trio.to_thread.run_sync(members[n].wait, 30) for n in which]

    async def ready(*which):
        for n in which:
            await result(load.doors[n], "ready")
        await load.wait_for(30)

    # The next version's state has one more field.
    source = await trio.Path(job_service.__file__).read_text()
    assert source.count("    results: dict") == 1
    source = source.replace("    results: dict", "    is_paused: bool = False\n    results: dict")
    (upgraded := tmp_path / "upgraded.py").write_text(source)

    with contextlib.ExitStack() as stack, trio.fail_after(200):
        addresses = [stack.enter_context(reserved()) for _ in range(6)]
        load = Load([("127.0.0.1", int(one.rpartition(":")[2])) for one in addresses[3:]])
        voters, members = addresses[:3], {}
        async with load.running(pause=0.02):
            for n in range(3):
                start(n, job_service.__file__)
            await ready(0, 1, 2)
            for n in range(3):
                assert await end(signal.SIGTERM, n) == [0]
                start(n, upgraded)
                await ready(n)
            assert await end(signal.SIGKILL, 0, 1, 2) == [-signal.SIGKILL] * 3
            start(1, upgraded), start(2, upgraded)  # The third never returns.
            await ready(1, 2)
        await load.check(load.doors[1])
        assert await end(signal.SIGINT, 1, 2) == [0, 0]
    assert len(load.accepted) >= 150
