"""An inference engine in which no process uses trio. It needs torch.

    python engine.py [PORT]
    echo 5 1 2 3 | nc localhost PORT      # five tokens, after the prompt 1 2 3

| Rank | Is | Uses |
|---|---|---|
| 0 | the front end, which takes requests and streams tokens back | asyncio |
| 1 | the scheduler, which holds a shard of the model too | blocking |
| 2, 3 | workers, with the other shards | blocking |

On SIGTERM or Ctrl-C it takes no more requests, finishes those that it has, and exits with 0. If
any process dies, the others end, and the front end names it and exits with 1.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import multiprocessing
import signal
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from trio_collective import CollectiveErrorGroup, Pickle, Reduce, Settings, blocking, causes
from trio_collective import asyncio as collective

FRONT_END, SCHEDULER = 0, 1
MODEL_RANKS = [SCHEDULER, 2, 3]
VOCABULARY = 1000
STEP = 0.005  # seconds that the stand-in for a forward pass takes
IDLE_ROUND = 1.0  # seconds: well under Settings.stall_warning, so that idle workers log nothing
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@dataclass
class Request:
    id: int
    tokens: torch.Tensor
    wanted: int


#: One step's new token for each running request, by id.
Tokens = dict[int, int]

SETTINGS = Settings(codec=Pickle(allow=[Request]))


def say(text: object) -> None:
    print(text, file=sys.stderr, flush=True)


# The scheduler and the workers


def step(model: blocking.Group, batch: list[Request]) -> Tokens:
    """Stands in for a forward pass: each rank sums its share of every request's tokens."""
    time.sleep(STEP)
    shares = torch.stack([request.tokens[model.index :: model.size].sum() for request in batch])
    tokens = model.all_reduce(shares, Reduce.SUM) % VOCABULARY
    for request, token in zip(batch, tokens, strict=True):
        request.tokens = torch.cat([request.tokens, token[None]])
        request.wanted -= 1
    return {request.id: int(token) for request, token in zip(batch, tokens, strict=True)}


class Arrivals:
    """Requests that arrive while the model runs. The front end sends None after the last."""

    def __init__(self, mesh: blocking.Mesh) -> None:
        self._mesh = mesh
        self._box: blocking.Mailbox[Request | None] = mesh.mailbox("requests")
        self._next = mesh.submit(self._box.receive, source=FRONT_END)

    def take(self, *, idle: bool) -> list[Request] | None:
        """Return the new requests, or None if there is no work and there will be no more."""
        concurrent.futures.wait([self._next], IDLE_ROUND if idle else 0)
        requests: list[Request] = []
        while self._next.done():
            request = self._next.result().value
            if request is None:
                return None if idle and not requests else requests
            requests.append(request)
            self._next = self._mesh.submit(self._box.receive, source=FRONT_END)
        return requests


def run_model(mesh: blocking.Mesh) -> None:
    model = mesh.group("model", MODEL_RANKS)
    arrivals = Arrivals(mesh) if mesh.rank == SCHEDULER else None
    replies: blocking.Mailbox[Tokens] = mesh.mailbox("tokens")
    batch: list[Request] = []
    while True:
        new = model.broadcast_object(arrivals.take(idle=not batch) if arrivals else None)
        if new is None:
            return
        if batch := [*batch, *new]:
            tokens = step(model, batch)
            if mesh.rank == SCHEDULER:
                replies.send(tokens, to=FRONT_END)
            batch = [request for request in batch if request.wanted]


def model_process(rank: int, parent: Connection) -> None:
    torch.set_num_threads(1)
    # A terminal or a service manager signals every process. Only the front end acts on it.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    listener = blocking.Listener.bind("127.0.0.1")
    parent.send(listener.address)
    addresses = parent.recv()
    try:
        with blocking.open_mesh(rank, listener, addresses, settings=SETTINGS) as mesh:
            run_model(mesh)
    except CollectiveErrorGroup as failure:
        if FRONT_END in causes(failure)[0].culprits:
            raise  # The front end reports every death but its own.
        sys.exit(1)


# The front end


class FrontEnd:
    def __init__(self, mesh: collective.Mesh) -> None:
        self._mesh, self._ids = mesh, itertools.count()
        self._requests: collective.Mailbox[Request | None] = mesh.mailbox("requests")
        self._streams: dict[int, asyncio.Queue[int]] = {}

    async def serve(self, port: int) -> None:
        async with asyncio.TaskGroup() as tasks:

            def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
                tasks.create_task(self._answer(reader, writer))

            tasks.create_task(self._pass_tokens_on())
            with contextlib.closing(
                await asyncio.start_server(accept, "127.0.0.1", port)
            ) as server:
                say(f"listening on port {server.sockets[0].getsockname()[1]}")
                await self._mesh.wait_stop_requested()
            say(f"draining {len(self._streams)} requests")
            await self._requests.send(None, to=SCHEDULER)

    async def _pass_tokens_on(self) -> None:
        replies: collective.Mailbox[Tokens] = self._mesh.mailbox("tokens")
        async for message in replies.messages(SCHEDULER):
            for id, token in message.value.items():
                self._streams[id].put_nowait(token)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                wanted, *prompt = map(int, (await asyncio.wait_for(reader.readline(), 5)).split())
                if wanted < 1 or not all(0 <= token < VOCABULARY for token in prompt):
                    raise ValueError
            except (ValueError, OSError):
                writer.write(b"send a count, and then tokens below %d\n" % VOCABULARY)
                return
            if self._mesh.stop_requested:
                writer.write(b"shutting down\n")
                return
            request = Request(next(self._ids), torch.tensor(prompt, dtype=torch.int64), wanted)
            stream = self._streams[request.id] = asyncio.Queue()
            await self._requests.send(request, to=SCHEDULER)
            for _ in range(wanted):
                token = await stream.get()
                if not writer.is_closing():
                    writer.write(b"%d\n" % token)
            del self._streams[request.id]


async def front_end(children: list[Connection], port: int) -> None:
    listener = await collective.Listener.bind("127.0.0.1")
    addresses = [listener.address, *(child.recv() for child in children)]
    for child in children:
        child.send(addresses)
    async with collective.open_mesh(FRONT_END, listener, addresses, settings=SETTINGS) as mesh:
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, mesh.request_stop)
        await FrontEnd(mesh).serve(port)


def main(port: int) -> int:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    children, processes = [], []
    for rank in MODEL_RANKS:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=model_process, args=(rank, theirs)))
        processes[-1].start()
        theirs.close()
        children.append(ours)
        say(f"rank {rank} has pid {processes[-1].pid}")
    try:
        asyncio.run(front_end(children, port))
    except CollectiveErrorGroup as failure:
        for cause in causes(failure):
            say(cause)
        return 1
    finally:
        for child, process in zip(children, processes, strict=True):
            child.close()
            process.join()
    say("drained")
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 0))
