import contextlib
import logging
import sqlite3
from collections import Counter

import pytest
import trio

from docs.examples import job_service
from trio_collective import ConnectTimeout, causes
from trio_collective.testing import FakeNetwork, open_cluster

from ..cli.support import linux_only
from .support import for_each_seed, processes

SIZE = 3


class Service:
    """The service's database, and a record of the jobs that its workers began."""

    def __init__(self, path):
        self.path = str(path)
        self.database = job_service.open_database(self.path)
        self.runs = Counter()
        self.stops = {}

    def submit(self, jobs):
        with self.database:
            self.database.execute("BEGIN")
            self.database.executemany("INSERT INTO jobs (input) VALUES (?)", zip(jobs))

    def results(self):
        rows = self.database.execute("SELECT input, result FROM jobs WHERE result IS NOT NULL")
        return dict(rows)

    def start(self, cluster, *ranks):
        for rank in ranks or range(SIZE):
            # A new process has heard of no stop.
            self.stops[rank] = trio.Event()
            cluster.start(job_service.supervise, self.path, self.stops[rank], ranks=[rank])

    async def wait_until_done(self, jobs):
        with trio.fail_after(60):
            while self.results().keys() != set(jobs):  # noqa: ASYNC110, as the time is virtual
                await trio.sleep(0.1)


@pytest.fixture
def service(tmp_path, monkeypatch):
    connect, perform = sqlite3.connect, job_service.perform

    def connect_without_fsync(*args, **kwargs):
        database = connect(*args, **kwargs)
        database.execute("PRAGMA synchronous = OFF")
        return database

    async def count(job):
        service.runs[job] += 1
        return await perform(job)

    monkeypatch.setattr(sqlite3, "connect", connect_without_fsync)
    monkeypatch.setattr(job_service, "perform", count)
    service = Service(tmp_path / "jobs.db")
    with contextlib.closing(service.database):
        yield service


def answers(jobs):
    return {job: job.upper() for job in jobs}


def fresh_jobs(service, luck):
    service.database.execute("DELETE FROM jobs")
    service.runs.clear()
    jobs = [f"job {number}" + "." * luck.randrange(20) for number in range(8)]
    service.submit(jobs)
    return jobs


def laggy_cluster():
    return open_cluster(SIZE, network=FakeNetwork(latency=(0.001, 0.02)))


async def errors(cluster):
    return [outcome.error for outcome in await cluster.outcomes() if outcome.error]


def test_no_job_is_lost_to_crashes_and_stops_at_random_moments(service):
    seen = Counter()

    async def scenario(luck):
        jobs = fresh_jobs(service, luck)
        crashes = [luck.randrange(SIZE) for _ in range(luck.randint(1, 3))]

        async def crash_and_restart():
            for rank in crashes:
                await trio.sleep(luck.uniform(0, 0.7))
                cluster.crash(rank)
                await trio.sleep(luck.uniform(0, 0.3))
                service.start(cluster, rank)

        async with laggy_cluster() as cluster:
            service.start(cluster)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(crash_and_restart)
                await trio.sleep(luck.uniform(0, 1.5))
                service.stops[luck.randrange(SIZE)].set()
            if not any(stop.is_set() for stop in service.stops.values()):
                seen["a stop that died with those who knew of it"] += 1
                service.stops[luck.randrange(SIZE)].set()
            with trio.fail_after(3 * job_service.PATIENCE):
                outcomes = await cluster.outcomes()

        # Only a process that started too late to hear of the stop may fail.
        for outcome in outcomes:
            if outcome.error is not None:
                assert outcome.incarnation > 0
                assert [type(cause) for cause in causes(outcome.error)] == [ConnectTimeout]
                seen["a rank that came back to nobody"] += 1

        done = service.results()
        runs_of_done = {job: service.runs[job] for job in done}
        if len(done) < len(jobs):
            seen["jobs left for the next start"] += 1
            async with laggy_cluster() as cluster:
                service.start(cluster)
                await service.wait_until_done(jobs)
                service.stops[luck.randrange(SIZE)].set()

        assert service.results() == answers(jobs)
        assert {job: service.runs[job] for job in done} == runs_of_done
        repeats = service.runs.total() - len(jobs)
        assert repeats <= len(crashes) * (SIZE - 1)
        if repeats and set(crashes) == {job_service.LEADER}:
            seen["a job run again because the leader crashed"] += 1
        if repeats and job_service.LEADER not in crashes:
            seen["a job run again because a worker crashed"] += 1

    if len(for_each_seed(range(200), scenario)) > 1:
        assert len(seen) == 5, f"the seeds reach only {seen}"


def test_a_stop_finishes_every_job_that_was_begun(service):
    async def scenario(luck):
        fresh_jobs(service, luck)
        async with laggy_cluster() as cluster:
            service.start(cluster)
            await trio.sleep(luck.uniform(0, 1))
            service.stops[luck.randrange(SIZE)].set()
            with trio.fail_after(2):
                assert await errors(cluster) == []
        assert service.results() == answers(service.runs)
        assert set(service.runs.values()) <= {1}

    for_each_seed(range(40), scenario)


@pytest.mark.parametrize("victim", [0, 2])
async def test_a_stop_while_the_mesh_forms_again_reaches_every_rank(
    service, victim, autojump_clock
):
    async with laggy_cluster() as cluster:
        service.start(cluster)
        await cluster.wait_connected()
        cluster.crash(victim)
        await trio.sleep(5)
        service.stops[1].set()
        await trio.sleep(5)
        service.start(cluster, victim)
        with trio.fail_after(2):
            assert await errors(cluster) == []


async def test_a_stop_outlives_the_rank_that_asked_for_it(service, autojump_clock):
    slow = "." * 500
    service.submit([slow])
    async with laggy_cluster() as cluster:
        service.start(cluster)
        await trio.sleep(1)
        service.stops[1].set()
        await trio.sleep(1)
        cluster.crash(1)
        service.start(cluster, 1)
        with trio.fail_after(2):
            assert await errors(cluster) == []
    assert (service.runs, service.results()) == ({slow: 1}, {})


async def test_when_a_rank_stays_dead_only_one_that_was_stopped_exits_normally(
    service, autojump_clock
):
    async with laggy_cluster() as cluster:
        service.start(cluster)
        await cluster.wait_connected()
        cluster.crash(2)
        await trio.sleep(5)
        service.stops[1].set()
        with trio.fail_after(job_service.PATIENCE):
            leader, stopped, _ = await cluster.outcomes()
    assert stopped.error is None
    assert [cause.missing for cause in causes(leader.error)] == [(2,)]


async def test_metrics_flow_while_a_long_job_runs_and_later_jobs_pass_it(
    service, autojump_clock, caplog
):
    caplog.set_level(logging.INFO, "service")
    service.submit(["." * 1000])
    async with laggy_cluster() as cluster:
        service.start(cluster)
        await trio.sleep(1)
        service.submit(["a", "b", "c"])
        await trio.sleep(3)
        assert service.results() == answers("abc")
        service.stops[0].set()
    reports = [record.args[0] for record in caplog.records if record.msg.startswith("metrics")]
    assert [metrics["jobs"] for metrics in reports[-1]] == [0, 0, 3]


@linux_only
def test_real_processes_lose_no_job_to_sigkill_and_stop_on_sigterm(service):
    def batch(name):
        jobs = [f"{name} {number}" for number in range(8)]
        service.submit(jobs)
        return jobs

    jobs = []
    with processes(job_service, SIZE, service.path) as ranks:
        for victim in (2, job_service.LEADER):
            ranks.wait_for(1, "is connected")
            jobs += batch(f"before rank {victim} dies")
            # The first jobs of this batch are done, and the next are on their way.
            ranks.wait_for(0, f"finished job {len(jobs) - 6}\n")
            ranks.kill(victim)
            ranks.wait_for(1, f"forming the mesh again: rank {victim} ")
            ranks.start(victim)

        while service.results().keys() != set(jobs):
            ranks.wait_for(0, "\n")
        ranks.ranks[1].terminate()
        logs = ranks.last_logs()

    assert service.results() == answers(jobs)
    assert all(log.endswith("stopped\n") and "without the others" not in log for log in logs)


@linux_only
def test_a_real_sigterm_while_the_leader_is_dead_stops_it_when_it_returns(service):
    with processes(job_service, SIZE, service.path) as ranks:
        for rank in range(SIZE):
            ranks.wait_for(rank, "is connected")
        ranks.kill(0)
        ranks.wait_for(2, "forming the mesh again")
        ranks.ranks[2].terminate()
        ranks.wait_for(2, "asked to stop")
        ranks.start(0)
        logs = ranks.last_logs()

    assert all(log.endswith("stopped\n") and "without the others" not in log for log in logs)
