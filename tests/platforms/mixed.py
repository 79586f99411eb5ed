"""python -m tests.platforms.mixed LINK PYTHON...: a mesh of this platform and another.

Rank 0 runs here. Rank 1 runs under PYTHON..., the command of another platform's Python, and must
be reached over a LINK. Each sends the other every kind of value, and checks what it gets. Then the
two run a replica together.
"""

import contextlib
import os
import platform
import secrets
import socket
import sys
import tempfile

import ml_dtypes
import numpy as np
import trio

from trio_collective import (
    CollectiveErrorGroup,
    DecodeError,
    Desync,
    Reduce,
    causes,
    join_mesh,
    open_replica,
)

from ..codecs import stored

NUMBERS = [
    *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)),
    *("f2", "f4", "f8", "c8", "c16", ">i4", ">f8", ml_dtypes.bfloat16),
]
STRUCTURE = np.dtype([("a", "u1"), ("b", ">f8", (2,)), ("c", "U2")], align=True)
OTHERS = ["?", "M8[s]", "m8[ms]", "S3", "U3", "V4", STRUCTURE, ml_dtypes.float8_e4m3fn]
#: A few elements, and more than one piece of them.
LENGTHS = (3, 300_000)


def array_of(rank, dtype, length):
    numbers = np.arange(rank + 1, rank + 4, dtype="i4")
    return np.tile(numbers.astype(dtype), length // 3)


def check_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (got.dtype, expected.dtype)
    assert (got == expected).all(), (got, expected)


async def exchange_bytes_and_numbers(world):
    payloads = [bytes([rank, 10, 13, 26]) * 2**20 for rank in (0, 1)]
    assert await world.all_gather(payloads[world.index]) == payloads
    assert await world.all_reduce([2**62, -(2**40)], Reduce.SUM) == [2**63, -(2**41)]
    assert await world.all_reduce(0.1 * (1 + world.index), Reduce.SUM) == 0.1 + 0.2
    assert await world.all_gather_i64([-(2**63) + world.index]) == [[-(2**63)], [1 - 2**63]]


async def exchange_objects(mesh):
    names = [name for name in stored.VALUES if name not in ("torch", "x86 longdouble")]
    values = [stored.VALUES[name]() for name in names]
    mailbox = mesh.mailbox("objects", codec=stored.codec())
    await mailbox.send(values, to=1 - mesh.rank)
    assert repr((await mailbox.receive()).value) == repr(values)


async def exchange_arrays(world):
    for dtype in NUMBERS + OTHERS:
        for length in LENGTHS:
            each = [array_of(rank, dtype, length) for rank in (0, 1)]
            own, other = each[world.index], 1 - world.index
            check_same((await world.all_gather_object(own))[other], each[other])
            check_same((await world.all_gather_array(own))[other], each[other])
            if dtype in NUMBERS:
                total = (each[0] + each[1]).astype(dtype)
                check_same(await world.all_reduce(own, Reduce.SUM), total)


async def check_failure(address, rank, body, expected):
    try:
        async with join_mesh(address, rank=rank, size=2) as mesh:
            await body(mesh.world)
            await mesh.world.barrier()
    except CollectiveErrorGroup as failure:
        assert isinstance(causes(failure)[0], expected), failure
    else:
        raise AssertionError("long doubles crossed between two formats")


async def check_meshes(rank, address, link):
    async with join_mesh(address, rank=rank, size=2) as mesh:
        assert (used := mesh.statistics().peers[1 - rank].link) == link, used
        systems = await mesh.world.all_gather_object(f"{sys.platform} {platform.machine()}")
        assert systems[0] != systems[1], systems
        await exchange_bytes_and_numbers(mesh.world)
        await exchange_objects(mesh)
        await exchange_arrays(mesh.world)
        mantissas = await mesh.world.all_gather_object(int(np.finfo(np.longdouble).nmant))

    # Each platform has a format of its own for these. That of Windows is float64, which all read.
    values = np.longdouble([1.5, 3])
    await check_failure(address, rank, lambda world: world.all_reduce(values, Reduce.SUM), Desync)
    for root in (root for root in (0, 1) if mantissas[root] != 52):

        async def broadcast(world, root=root):
            await world.broadcast_object(values, root=root)

        await check_failure(address, rank, broadcast, DecodeError)
    print(f"rank {rank} of a mesh of {' and '.join(systems)}, over {link}: all is right")


async def check_replica(rank, address, voters):
    """Both submit, and stop. Then both start again from their disks, and submit once more."""
    with tempfile.TemporaryDirectory() as directory:
        for life in range(2):
            async with (
                open_replica(
                    voters[rank], voters, directory, state=[], apply=list.append
                ) as replica,
                # This mesh ends only when both have finished, so neither leaves the other alone.
                join_mesh(address, rank=rank, size=2) as mesh,
            ):
                await replica.submit((life, rank))
                await mesh.world.barrier()
                await replica.catch_up()
                assert sorted(replica.state) == [(n, r) for n in range(life + 1) for r in (0, 1)]
                assert await mesh.world.broadcast_object(replica.state) == replica.state
    print(f"member {rank} of a replica: all is right, also after a restart")


async def run_rank(rank, link, address, *voters):
    await check_meshes(rank, address, link)
    await check_replica(rank, address, voters)


async def main(link, *python):
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        addresses = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    os.environ["TRIO_COLLECTIVE_SECRET"] = secrets.token_hex(16)
    other = [*python, "-m", __spec__.name, "--rank-1", link, *addresses]
    with trio.fail_after(300):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.run_process, other)
            await run_rank(0, link, *addresses)


if __name__ == "__main__":
    if sys.argv[1] == "--rank-1":
        trio.run(run_rank, 1, *sys.argv[2:])
    else:
        trio.run(main, *sys.argv[1:])
