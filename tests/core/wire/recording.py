"""Records and loads whole sessions: every write of every rank, in order.

`python -m tests.core.wire.recording` records the programs that have no session yet. A released
version's sessions are never recorded again: they stand for that release until a new wire version
replaces them.
"""

import itertools
import json
import lzma
from pathlib import Path

import trio
from trio.testing import memory_stream_pair

from trio_collective import wrap_streams
from trio_collective._core.engine.hooks import identity

from .programs import PROGRAMS

FOLDER = Path(__file__).with_name("sessions")


def path_of(name):
    return FOLDER / f"{name}.json.xz"


def load(name):
    """Each write, as its sender, its receiver and its bytes."""
    writes = json.loads(lzma.decompress(path_of(name).read_bytes()))
    return [(sender, receiver, bytes.fromhex(data)) for sender, receiver, data in writes]


async def record(program):
    writes, streams = [], {rank: {} for rank in range(program.size)}

    def tap(sender, receiver, stream):
        send_all = stream.send_stream.send_all

        async def tapped(data):
            writes.append((sender, receiver, data.hex()))
            await send_all(data)

        stream.send_stream.send_all = tapped
        streams[sender][receiver] = stream

    async def run(rank):
        identity.set((f"node{rank}", 100 + rank))
        async with wrap_streams(rank, streams[rank], settings=program.settings) as mesh:
            await program.main(mesh)

    for low, high in itertools.combinations(streams, 2):
        near, far = memory_stream_pair()
        tap(low, high, near)
        tap(high, low, far)
    async with trio.open_nursery() as nursery:
        for rank in streams:
            nursery.start_soon(run, rank)
    return writes


if __name__ == "__main__":
    for name, program in PROGRAMS.items():
        if not path_of(name).exists():
            writes = trio.run(record, program, clock=trio.testing.MockClock(autojump_threshold=0))
            path_of(name).write_bytes(lzma.compress(json.dumps(writes).encode()))
