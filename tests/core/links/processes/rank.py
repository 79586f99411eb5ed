"""A rank that takes orders on stdin and reports events on stdout, a JSON line each."""

import contextlib
import json
import os
import signal
import sys
import time
import warnings

import trio
import trio.testing

from trio_collective import (
    CollectiveErrorGroup,
    Listener,
    Reduce,
    Settings,
    causes,
    join_mesh,
    open_mesh,
)


def say(event, data=None):
    os.write(1, json.dumps([event, data]).encode() + b"\n")


async def next_order():
    await trio.lowlevel.wait_readable(0)
    line = b""
    while not line.endswith(b"\n"):
        line += os.read(0, 1) or sys.exit()
    return json.loads(line)


def resources():
    """What a mesh must give back."""
    return {
        "descriptors": len(os.listdir("/dev/fd")),
        "tasks": trio.lowlevel.current_statistics().tasks_living,
    }


@contextlib.asynccontextmanager
async def announcing(event):
    """Say `event` once: when all tasks are blocked, or else when the block ends."""
    scope, said = trio.CancelScope(), trio.Event()

    async def announce():
        with scope:
            await trio.testing.wait_all_tasks_blocked()
        say(event)
        said.set()

    # Not in a nursery, which would wrap what the block raises.
    trio.lowlevel.spawn_system_task(announce)
    try:
        yield
    finally:
        scope.cancel()
        with trio.CancelScope(shield=True):
            await said.wait()


class Orders:
    """What a rank can be told to do inside its block."""

    def __init__(self, mesh):
        self.mesh = mesh

    async def gather(self, size):
        async with announcing("waiting"):
            rows = await self.mesh.world.all_gather(bytes(size))
        say("gathered", [len(row) for row in rows])

    async def broadcast(self, size):
        payload = b"\xa5" * size
        async with announcing("waiting"):
            received = await self.mesh.world.broadcast(payload if self.mesh.rank == 0 else None)
        say("broadcast", received == payload)

    async def block(self):
        """Hold up the event loop until the next line comes."""
        say("blocked")
        sys.stdin.buffer.raw.readline()

    async def spin(self):
        say("spinning")
        while True:
            pass

    async def load(self):
        world, size = self.mesh.world, self.mesh.size
        say("loaded")
        while True:
            assert await world.all_reduce(1, Reduce.SUM) == size
            for root in range(size):
                await world.broadcast(bytes(2**18), root=root)
                await world.all_gather(bytes(2**12))
            await world.all_to_all([bytes(2**16)] * size)
            await world.barrier()

    async def reduce(self, calls):
        for _ in range(calls):
            assert await self.mesh.world.all_reduce(1, Reduce.SUM) == self.mesh.size
        say("reduced")

    async def fork(self, fate):
        with warnings.catch_warnings():
            # Python 3.12 warns if some library has started a thread.
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if child == 0:
            try:
                getattr(self, f"_child_{fate}")()
            finally:
                os._exit(0)
        if fate != "sleeps":
            say("reaped", os.waitpid(child, 0)[1])  # noqa: ASYNC222

    def _child_sleeps(self):
        say("forked", os.getpid())
        signal.pause()

    def _child_exits(self):
        pass

    def _child_calls(self):
        mesh, errors = self.mesh, []
        box = mesh.mailbox("box")
        for call in (mesh.world.barrier(), box.send(1, to=1), box.receive()):
            try:
                # A child has no event loop of its own to wait in.
                errors.append(f"it waits in {call.send(None)}")
            except Exception as error:
                errors.append(f"{type(error).__name__}: {error}")
        mesh.request_stop()
        say("called", errors)

    async def stop_requested(self):
        with trio.move_on_after(0.05) as patience:
            await self.mesh.wait_stop_requested()
        say("stop_requested", not patience.cancelled_caught)

    async def measure(self):
        await measure()


async def measure():
    with open("/proc/self/statm") as statm:  # noqa: ASYNC230
        rss = int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")
    say("measured", resources() | {"rss": rss, "cpu": time.process_time(), "at": time.monotonic()})


async def take_part(opening):
    """Follow orders in a mesh. Returns the event that tells how it ended."""
    noticed = None
    try:
        async with contextlib.AsyncExitStack() as stack:
            async with announcing("connecting"):
                orders = Orders(await stack.enter_async_context(opening))
            say("entered")
            try:
                while (order := await next_order()) != ["leave"]:
                    await getattr(orders, order[0])(*order[1:])
            finally:
                noticed = time.monotonic()
    except CollectiveErrorGroup as error:
        found = [describe(cause) for cause in causes(error)]
        return "failed", {"noticed": noticed, "at": time.monotonic(), "causes": found}
    except KeyboardInterrupt:
        return "interrupted", {}
    return "ended", {}


def describe(cause):
    rank = getattr(cause, "rank", None)
    return {"type": type(cause).__name__, "rank": rank, "pid": cause.pid, "text": str(cause)}


async def main():
    before = resources()
    while True:
        match await next_order():
            case ["bind", host]:
                listener = await Listener.bind(host)
                say("bound", listener.address)
                continue
            case ["measure"]:
                await measure()
                continue
            case ["open", rank, addresses, settings]:
                opening = open_mesh(rank, listener, addresses, settings=Settings(**settings))
            case ["join", address, rank, size]:
                opening = join_mesh(address, rank=rank, size=size)
            case order:
                raise ValueError(order)
        event, data = await take_part(opening)
        assert resources() == before, f"{resources()} after a mesh, and {before} before it"
        say(event, data)


if __name__ == "__main__":
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trio.run(main)
