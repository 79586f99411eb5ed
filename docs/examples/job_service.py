"""A job service that stops cleanly, and survives the crash of any rank.

    trio-collective run -n 4 python job_service.py jobs.db
    sqlite3 jobs.db "INSERT INTO jobs (input) VALUES ('hello')"

Rank 0, the leader, hands jobs to free workers and gathers their metrics. After a crash the other
ranks form the mesh again. Restarting the dead rank is for systemd or Kubernetes, with the
variables in launching.md; `trio-collective run` ends the whole job instead.

No job is lost, provided that the leader's database outlives it. A job is unfinished until its
result is committed there, and each new mesh starts on all that are unfinished. So a job gets one
result but may *run* more than once, and must be safe to repeat. One that always kills its worker
is retried for ever.

SIGTERM to any rank stops all, once the jobs that were handed out are finished. The rest stay in
the database for the next start. When a stop meets a crash:

- A rank that knows of the stop joins the next mesh, to tell the others. If none forms within
  PATIENCE seconds, it exits normally all the same.
- A rank that does not know of it, and finds no mesh in that time, exits with ConnectTimeout.
- If every rank that knew of it crashes, the stop is forgotten.
"""

import contextlib
import logging
import signal
import sqlite3
import sys
from collections import Counter

import trio

from trio_collective import (
    CollectiveErrorGroup,
    ConnectTimeout,
    Mesh,
    PeerClosed,
    TransportError,
    causes,
    join_mesh,
)

LEADER = 0
PATIENCE = 20.0  # seconds in which a dead rank must be back
POLL_INTERVAL = 0.2
METRICS_INTERVAL = 1.0

logger = logging.getLogger("service")


def open_database(path: str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None)  # each statement commits
    database.execute("CREATE TABLE IF NOT EXISTS jobs (id INTEGER PRIMARY KEY, input, result)")
    return database


async def perform(job: str) -> str:
    """Stands in for the work. Run blocking work through `trio.to_thread.run_sync`."""
    await trio.sleep(0.01 * len(job))
    return job.upper()


async def lead(mesh: Mesh, path: str, stop: trio.Event) -> None:
    mailbox = mesh.mailbox("jobs")
    workers = range(1, mesh.size)
    running: dict[int, int] = {}  # job ids, by worker; it goes with the mesh

    with contextlib.closing(open_database(path)) as database:
        while running or not stop.is_set():
            free = [] if stop.is_set() else [worker for worker in workers if worker not in running]
            oldest = database.execute(
                "SELECT id, input FROM jobs WHERE result IS NULL ORDER BY id LIMIT ?",
                [len(workers)],
            )
            waiting = [(id, job) for id, job in oldest if id not in running.values()]
            for worker, (id, job) in zip(free, waiting, strict=False):
                running[worker] = id
                await mailbox.send(str(job), to=worker)

            with trio.move_on_after(POLL_INTERVAL):  # a cancelled receive takes nothing
                worker, result = await mailbox.receive()
                id = running.pop(worker)
                database.execute("UPDATE jobs SET result = ? WHERE id = ?", [result, id])
                logger.info("rank %d finished job %d", worker, id)

    # Only the leader knows that no job is on its way, so workers wait for its word.
    for worker in workers:
        await mailbox.send(None, to=worker)


async def work(mesh: Mesh, metrics: Counter[str]) -> None:
    mailbox = mesh.mailbox("jobs")
    while (job := (await mailbox.receive(source=LEADER)).value) is not None:
        await mailbox.send(await perform(job), to=LEADER)
        metrics["jobs"] += 1


async def report(mesh: Mesh, metrics: Counter[str]) -> None:
    everyone = mesh.world.on_lane("metrics")
    async for _ in everyone.ticks(METRICS_INTERVAL):
        if (by_rank := await everyone.gather_object(dict(metrics), root=LEADER)) is not None:
            logger.info("metrics by rank: %s", by_rank)


async def pass_on(stop: trio.Event, mesh: Mesh) -> None:
    await stop.wait()
    mesh.request_stop()


async def serve(path: str, stop: trio.Event, metrics: Counter[str]) -> None:
    """Run in one mesh. After a stop every task ends by itself, so none is cancelled."""
    async with join_mesh(timeout=PATIENCE) as mesh, trio.open_nursery() as nursery:
        if mesh.size < 2:
            raise ValueError("the service needs a leader and at least one worker")
        nursery.start_soon(pass_on, stop, mesh)
        nursery.start_soon(report, mesh, metrics)
        if mesh.rank == LEADER:
            nursery.start_soon(lead, mesh, path, stop)
        else:
            nursery.start_soon(work, mesh, metrics)
        await mesh.wait_stop_requested()
        stop.set()  # a request ends with its mesh, and this outlives it


async def supervise(path: str, stop: trio.Event) -> None:
    """Run one rank, in one mesh after another, until `stop` is set on any."""
    metrics = Counter(jobs=0, meshes_lost=0)
    while True:
        try:
            return await serve(path, stop, metrics)
        except CollectiveErrorGroup as failure:
            cause = causes(failure)[0]
            if isinstance(cause, ConnectTimeout) and stop.is_set():
                logger.warning("stopping without the others: %s", cause)
                return
            if not isinstance(cause, PeerClosed | TransportError):
                raise  # a rank that stays away, or a bug that a new mesh would not mend
            logger.warning("forming the mesh again: %s", cause)
            metrics["meshes_lost"] += 1
        await trio.sleep(POLL_INTERVAL)  # a failure that repeats at once must not spin


async def main(path: str) -> None:
    stop = trio.Event()

    async def watch_signals() -> None:
        async for _ in signals:
            logger.info("asked to stop")
            stop.set()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch_signals)
            await supervise(path, stop)
            nursery.cancel_scope.cancel()
    logger.info("stopped")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} DATABASE")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    trio.run(main, sys.argv[1])
