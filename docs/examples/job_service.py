"""A replicated job service. Any member may be killed, restarted, added or taken away.

    VOTERS="127.0.0.1:7001 127.0.0.1:7002 127.0.0.1:7003"
    for n in 1 2 3; do python job_service.py 127.0.0.1:700$n 800$n jobs-$n $VOTERS & done
    echo hello | nc 127.0.0.1 8001    # accepted
    echo hello | nc 127.0.0.1 8003    # done HELLO

A client sends one line, which is both the job and its name, to any member. It may send it again,
to any member, if it got no answer or wants the result. An accepted job is on most voters' disks.
It gets one result, but runs again if its worker is lost, so it must be safe to repeat. Finished
jobs are never forgotten.

The leader has one duty, which is to give each job to a worker. SIGTERM or Ctrl-C makes a member
leave.
"""

import contextlib
import functools
import logging
import signal
import sys
from dataclasses import dataclass, field
from typing import Any

import trio

from trio_collective import Pickle, Replica, ResultLost, Settings, open_replica

CLIENT_TIME = 30.0  # seconds
MAX_JOB = 1000  # bytes


@dataclass
class Jobs:
    #: Each unfinished job, with the address of its worker once it has one.
    workers: dict[str, str | None] = field(default_factory=dict)
    results: dict[str, str] = field(default_factory=dict)
    #: The fencing token: the highest generation whose leader has assigned jobs.
    fence: int = 0


def apply(jobs: Jobs, command: Any) -> None:
    match command:
        case "add", job if job not in jobs.results:
            jobs.workers.setdefault(job, None)
        case "assign", generation, workers:
            # A leader that was cut off sends its orders when it returns, however old they are.
            if generation >= jobs.fence:
                jobs.fence = generation
                jobs.workers |= {job: workers[job] for job in workers if job in jobs.workers}
        case "finish", job, result if job in jobs.workers:
            del jobs.workers[job]
            jobs.results[job] = result


async def perform(job: str) -> str:
    """Stands in for the work. Run blocking work through `trio.to_thread.run_sync`."""
    if job.startswith("sleep "):
        await trio.sleep(float(job.removeprefix("sleep ")))
    return job.upper()


async def submit(replica: Replica[Jobs], *command: object) -> None:
    with contextlib.suppress(ResultLost):  # It was applied, and `apply` returns nothing anyway.
        await replica.submit(command)


async def lead(replica: Replica[Jobs]) -> None:
    """While this member leads, assign the jobs that are new or whose worker has gone."""

    def orphans() -> list[str]:
        members = replica.generation.members
        return [job for job, worker in replica.state.workers.items() if worker not in members]

    turn = 0
    while True:
        await replica.wait_until(lambda: replica.is_leader and orphans())
        number, members = replica.generation.number, replica.generation.members
        workers = {}
        for job in orphans()[:1000]:
            workers[job] = members[(turn := turn + 1) % len(members)]
        await submit(replica, "assign", number, workers)


async def work(replica: Replica[Jobs], address: str) -> None:
    """Run this member's jobs. Nothing cancels them when other members come and go."""
    running: set[str] = set()

    def fresh() -> list[str]:
        workers = replica.state.workers
        return [job for job in workers if workers[job] == address and job not in running]

    async def run(job: str) -> None:
        try:
            result = f"done {await perform(job)}"
        except Exception as error:
            result = f"failed {error!r}"
        await submit(replica, "finish", job, result)
        running.remove(job)

    async with trio.open_nursery() as nursery:
        while True:
            await replica.wait_until(fresh)
            for job in fresh():
                running.add(job)
                nursery.start_soon(run, job)


async def answer(replica: Replica[Jobs], client: trio.SocketStream) -> None:
    with trio.move_on_after(CLIENT_TIME), contextlib.suppress(trio.BrokenResourceError):
        line = b""
        while b"\n" not in line and (data := await client.receive_some(MAX_JOB)):
            if len(line := line + data) > MAX_JOB:
                return await client.send_all(f"refused: over {MAX_JOB} bytes\n".encode())
        # Without its newline, the job may have been cut short.
        if b"\n" in line and (job := line.partition(b"\n")[0].decode(errors="replace").strip()):
            await replica.catch_up()
            if job not in replica.state.workers and job not in replica.state.results:
                await submit(replica, "add", job)
            await client.send_all(f"{replica.state.results.get(job, 'accepted')}\n".encode())


async def main(address: str, client_port: int, directory: str, voters: list[str]) -> None:
    # A pod's own name may still resolve to its last address, so it listens on every interface.
    host = "127.0.0.1" if address.startswith(("127.", "localhost:")) else None
    settings = Settings(codec=Pickle(allow=[Jobs]))
    # Until this member has caught up, a signal just kills it, which loses nothing.
    async with (
        open_replica(
            address, voters, directory, state=Jobs(), apply=apply, settings=settings
        ) as replica,
        trio.open_nursery() as nursery,
    ):
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            nursery.start_soon(lead, replica)
            nursery.start_soon(work, replica, address)
            # The port opens only now, so an open port means that this member is ready.
            serve = functools.partial(answer, replica)
            nursery.start_soon(functools.partial(trio.serve_tcp, serve, client_port, host=host))
            await anext(signals)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    if len(sys.argv) < 5 or not sys.argv[2].isdecimal():
        sys.exit(f"usage: {sys.argv[0]} HOST:PORT CLIENT_PORT DIRECTORY VOTER...")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    trio.run(main, sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4:])
