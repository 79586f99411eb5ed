"""Meshes on loopback in which each rank is either this library or a Rust process."""

import json
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager

import attrs
import trio

from trio_collective import Listener, Reduce, Settings, Wire, open_mesh

TS = Settings(wire=Wire.TS_COLLECTIVE)


class RustError(Exception):
    """The Rust peer printed `error ...`."""


@attrs.frozen
class Call:
    """One collective, with every member's argument by global rank."""

    name: str
    group: int
    ranks: tuple[int, ...]
    inputs: dict = attrs.field(repr=False)
    #: The root's index, or the operator's name.
    option: int | str | None = None

    def expected(self):
        rows = [self.inputs[rank] for rank in self.ranks]
        if self.name == "broadcast":
            return rows[self.option]
        if self.name == "all_reduce":
            fold = {"max": max, "min": min, "sum": sum}[self.option]
            return [fold(column) for column in zip(*rows, strict=True)]
        return rows

    async def in_python(self, mesh):
        group, value = mesh.group(self.group, self.ranks), self.inputs[mesh.rank]
        if self.name == "broadcast":
            return await group.broadcast(value, root=self.option)
        if self.name == "all_reduce":
            return await group.all_reduce(value, Reduce[self.option.upper()])
        return await getattr(group, self.name)(value)

    async def in_rust(self, peer):
        value = self.inputs[peer.rank]
        argument = value.hex() if isinstance(value, bytes) else ",".join(map(str, value))
        option = "" if self.option is None else self.option
        ranks = ",".join(map(str, self.ranks))
        answer = await peer.ask(f"{self.name} {self.group} {ranks} {option} {argument or '-'}")
        if self.name == "broadcast":
            return bytes.fromhex(answer)
        return list(map(bytes.fromhex, answer)) if self.name == "all_gather" else answer


class RustPeer:
    def __init__(self, rank, process):
        self.rank, self.process = rank, process
        self._unread = bytearray()

    async def write_line(self, line):
        await self.process.stdin.send_all(line.encode() + b"\n")

    async def read_line(self):
        chunk = self._unread
        while b"\n" not in chunk:
            chunk = await self.process.stdout.receive_some()
            if not chunk:
                raise EOFError(f"the Rust peer exited with {await self.process.wait()}")
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        if line.startswith(b"error "):
            raise RustError(line.decode().removeprefix("error "))
        return line.decode()

    async def connect(self, addresses):
        await self.write_line(" ".join(addresses))
        assert await self.read_line() == "connected"

    async def ask(self, command):
        await self.write_line(command)
        return json.loads(await self.read_line())

    async def leave(self):
        await self.process.stdin.aclose()
        return await self.process.wait()


@asynccontextmanager
async def start_rust(binary, rank):
    """Yields the peer and its address."""
    process = await trio.lowlevel.open_process(
        [binary, str(rank)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        peer = RustPeer(rank, process)
        yield peer, await peer.read_line()
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdin.aclose()
            await process.stdout.aclose()


async def run_mixed(binary, layout, in_python, in_rust, settings=TS):
    """Run a mesh such as "PRP", a letter a rank. Returns each rank's result, or its error."""
    outcomes = [None] * len(layout)
    addresses, ranks = [], []

    async def python_rank(rank, listener):
        try:
            async with open_mesh(rank, listener, addresses, settings=settings) as mesh:
                outcomes[rank] = await in_python(mesh)
        except ExceptionGroup as error:
            outcomes[rank] = error

    async def rust_rank(rank, peer):
        try:
            await peer.connect(addresses)
            outcomes[rank] = await in_rust(peer)
        except RustError as error:
            outcomes[rank] = error
        await peer.leave()

    async with AsyncExitStack() as stack:
        for rank, language in enumerate(layout):
            if language == "P":
                listener = await Listener.bind("127.0.0.1")
                stack.callback(listener.close)
                ranks.append((python_rank, rank, listener))
                addresses.append(listener.address)
            else:
                peer, address = await stack.enter_async_context(start_rust(binary, rank))
                ranks.append((rust_rank, rank, peer))
                addresses.append(address)
        async with trio.open_nursery() as nursery:
            for task in ranks:
                nursery.start_soon(*task)
    return outcomes
