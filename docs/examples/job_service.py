"""A replicated job service. Any member may be killed, restarted, added or taken away.

    VOTERS="127.0.0.1:7001 127.0.0.1:7002 127.0.0.1:7003"
    for n in 1 2 3; do python job_service.py 127.0.0.1:700$n 800$n $VOTERS & done
    echo hello | nc 127.0.0.1 8001    # accepted
    echo hello | nc 127.0.0.1 8003    # done HELLO

A client sends one line, which is both the job and its name, to any member. It may send it again,
to any member, if it got no answer or wants the result. A job is accepted once every member has
saved it, so it is not lost while a quorum of the voters lives. It gets one result but may *run*
more than once, so it must be safe to repeat. The jobs are in memory, and none is ever forgotten.

SIGTERM takes this member out of the team. SIGINT ends the whole team.
"""

import contextlib
import functools
import logging
import signal
import sys
import zlib
from collections.abc import AsyncIterator
from typing import Any

import trio

from trio_collective import Mesh, join_team

ROUND = 0.05  # seconds
CLIENT_TIME = 30.0
MAX_JOB = 1000  # bytes

#: Each job, with its result once it has one.
Jobs = dict[str, str | None]


async def perform(job: str) -> str:
    """Stands in for the work. Run blocking work through `trio.to_thread.run_sync`."""
    await trio.sleep(0.001 * len(job))
    return job.upper()


class Service:
    def __init__(self) -> None:
        self.safe: Jobs = {}  # what every member has saved
        self.news: Jobs = {}  # what this member has still to tell the others
        self.changed = trio.Event()

    def confirm(self, jobs: Jobs) -> None:
        self.safe = jobs
        self.news = {
            job: result
            for job, result in self.news.items()
            if job not in jobs or (result is not None and jobs[job] is None)
        }
        self.changed.set()
        self.changed = trio.Event()

    async def replicate(self, team: Any, mesh: Mesh) -> None:
        self.confirm(team.state)
        async for _ in mesh.world.ticks(ROUND):
            if any(everyones := await mesh.world.all_gather_object(self.news)):
                jobs = dict(team.state)
                for news in everyones:
                    jobs |= {job: result for job, result in news.items() if jobs.get(job) is None}
                team.save(jobs)
                await mesh.world.barrier()  # past this, every member has made that save
                self.confirm(jobs)

    async def work(self, mesh: Mesh) -> None:
        while True:
            changed = self.changed
            for job in [job for job, result in self.safe.items() if result is None]:
                is_mine = zlib.crc32(job.encode()) % mesh.size == mesh.rank
                if is_mine and self.news.get(job) is None and self.safe[job] is None:
                    result = await perform(job)
                    self.news[job] = result
            await changed.wait()

    async def answer(self, client: trio.SocketStream) -> None:
        with trio.move_on_after(CLIENT_TIME), contextlib.suppress(trio.BrokenResourceError):
            line = b""
            while b"\n" not in line and (data := await client.receive_some(MAX_JOB)):
                if len(line := line + data) > MAX_JOB:
                    return await client.send_all(f"refused: over {MAX_JOB} bytes\n".encode())
            if job := line.partition(b"\n")[0].decode(errors="replace").strip():
                while job not in self.safe:
                    self.news.setdefault(job, None)
                    await self.changed.wait()
                result = self.safe[job]
                await client.send_all(
                    b"accepted\n" if result is None else f"done {result}\n".encode()
                )


async def obey(signals: AsyncIterator[int], team: Any) -> None:
    async for number in signals:
        if number == signal.SIGINT:
            team.request_stop()
        team.leave()  # A stop alone would wait for a quorum.


async def main(address: str, client_port: int, voters: list[str]) -> None:
    service = Service()
    # A pod's own name may still resolve to its last address, so it listens on every interface.
    host = "127.0.0.1" if address.startswith(("127.", "localhost:")) else None
    serve = functools.partial(trio.serve_tcp, service.answer, client_port, host=host)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with join_team(address, voters, state={}) as team, trio.open_nursery() as always:
            always.start_soon(obey, signals, team)
            is_serving = False
            async for generation in team:
                async with generation as mesh, trio.open_nursery() as workers:
                    if not is_serving:
                        # Only now, so that an open port means that this member is ready. And not
                        # in this task, where an error in opening it would end the whole team.
                        always.start_soon(serve)
                        is_serving = True
                    workers.start_soon(service.work, mesh)
                    await service.replicate(team, mesh)
                    workers.cancel_scope.cancel()
            always.cancel_scope.cancel()


if __name__ == "__main__":
    if len(sys.argv) < 4 or not sys.argv[2].isdecimal():
        sys.exit(f"usage: {sys.argv[0]} HOST:PORT CLIENT_PORT VOTER...")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    trio.run(main, sys.argv[1], int(sys.argv[2]), sys.argv[3:])
