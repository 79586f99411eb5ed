"""The control plane of an inference engine, around a stand-in for the model. It needs numpy.

    trio-collective run -n 4 python scheduling_loop.py

Each pair of ranks holds one replica of the model, split by tensor parallelism. In every round:

1. rank 0, the leader, broadcasts the requests that have arrived;
2. the ranks of a replica agree on whether the next request fits;
3. all ranks share their batch sizes, and run one step padded to the largest.

SIGTERM to any rank ends every rank after the same round, and each reports the requests that it
had not finished. If a rank dies, the others raise an error that names it, and requests in
progress are lost; job_service.py shows how to carry on instead.
"""

import enum
import itertools
import logging
import signal
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import trio

from trio_collective import Mesh, Pickle, Reduce, Settings, join_mesh

LEADER = 0
RANKS_PER_REPLICA = 2
IDLE_ROUND = 0.5  # seconds: an idle engine wakes this often, to see whether it should stop

logger = logging.getLogger("engine")


class Priority(enum.IntEnum):
    INTERACTIVE = 0
    BATCH = 1


@dataclass(frozen=True, eq=False)
class Request:
    id: int
    priority: Priority
    prompt: npt.NDArray[np.int32]
    new_tokens: int


@dataclass(frozen=True)
class Summary:
    rounds: int
    finished: list[int]
    unfinished: list[int]


class Shard:
    """Stands in for this rank's part of the model. Ranks differ in how much cache they have."""

    def __init__(self, cache_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self.batch: dict[Request, int] = {}  # how many tokens each still needs

    def has_room_for(self, request: Request) -> bool:
        needed = sum(len(r.prompt) + r.new_tokens for r in [*self.batch, request])
        return needed <= self.cache_tokens

    def admit(self, request: Request) -> None:
        self.batch[request] = request.new_tokens

    async def step(self, padded_size: int) -> list[Request]:
        """Make one token for each request, and return those that are complete."""
        await trio.sleep(0.002 * padded_size)
        complete = [request for request, left in self.batch.items() if left == 1]
        self.batch = {request: left - 1 for request, left in self.batch.items() if left > 1}
        return complete


async def schedule(mesh: Mesh, arrivals: trio.MemoryReceiveChannel[Request]) -> Summary:
    replicas, spare = divmod(mesh.size, RANKS_PER_REPLICA)
    if spare:
        raise ValueError(f"{mesh.size} ranks do not make replicas of {RANKS_PER_REPLICA}")
    replica = mesh.rank // RANKS_PER_REPLICA
    first = replica * RANKS_PER_REPLICA
    partners = mesh.group("tensor-parallel", range(first, first + RANKS_PER_REPLICA))
    shard = Shard(cache_tokens=64 + 32 * partners.index)
    waiting: list[Request] = []
    finished: list[int] = []
    rounds = padded_size = 0

    async for _ in mesh.world.ticks():
        # With no work anywhere, the leader waits for a request, and the others for the leader.
        patience = 0 if padded_size else IDLE_ROUND
        new = await mesh.world.broadcast_object(
            await take_ready(arrivals, patience) if mesh.rank == LEADER else None, root=LEADER
        )
        waiting += [request for request in new if request.id % replicas == replica]
        waiting.sort(key=lambda request: request.priority)

        # MIN of flags is "all of us". Partners that decided alone would run different batches.
        while waiting and await partners.all_reduce(shard.has_room_for(waiting[0]), Reduce.MIN):
            shard.admit(waiting.pop(0))

        # Replicas that share experts must all step, even one that has nothing to do.
        sizes = await mesh.world.all_gather_i64([len(shard.batch)])
        if padded_size := max(size for [size] in sizes):
            for request in await shard.step(padded_size):
                logger.info("finished request %d", request.id)
                finished.append(request.id)
        rounds += 1

    return Summary(rounds, finished, [request.id for request in [*shard.batch, *waiting]])


async def take_ready(
    arrivals: trio.MemoryReceiveChannel[Request], patience: float
) -> list[Request]:
    """The requests that have arrived, after waiting up to `patience` seconds for the first."""
    ready = []
    with trio.move_on_after(patience):
        ready.append(await arrivals.receive())
    while arrivals.statistics().current_buffer_used:
        ready.append(arrivals.receive_nowait())
    return ready


async def invent_requests(front_door: trio.MemorySendChannel[Request]) -> None:
    """Stands in for the leader's HTTP server."""
    for id in itertools.count():
        prompt = np.arange(8 + id * 7 % 24, dtype=np.int32)
        priority = Priority.BATCH if id % 3 else Priority.INTERACTIVE
        await front_door.send(Request(id, priority, prompt, new_tokens=1 + id % 5))
        await trio.sleep(0.02)


async def pass_on(stop: trio.Event, mesh: Mesh) -> None:
    await stop.wait()
    mesh.request_stop()


async def serve(stop: trio.Event) -> Summary:
    """Run one rank, until `stop` is set on any."""
    front_door, arrivals = trio.open_memory_channel[Request](100)
    settings = Settings(codec=Pickle(allow=[Request, Priority]))
    async with join_mesh(settings=settings) as mesh, trio.open_nursery() as nursery:
        nursery.start_soon(pass_on, stop, mesh)
        if mesh.rank == LEADER:
            nursery.start_soon(invent_requests, front_door)
        summary = await schedule(mesh, arrivals)
        nursery.cancel_scope.cancel()  # safe, because neither task makes collective calls
    return summary


async def main() -> None:
    stop = trio.Event()

    async def watch_signals() -> None:
        async for _ in signals:
            stop.set()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch_signals)
            summary = await serve(stop)
            nursery.cancel_scope.cancel()
    logger.info("stopped after %d rounds; unfinished: %s", summary.rounds, summary.unfinished)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    trio.run(main)
