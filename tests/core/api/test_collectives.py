"""What the calls that move bytes return, and which groups they run in."""

import array
import ctypes
import mmap

import numpy as np
import pytest
import trio

from trio_collective import Reduce

from ..transports import KiB, MiB, messages_sent, pattern

sizes = pytest.mark.parametrize("size", [1, 2, 5])


@sizes
@pytest.mark.front_ends
def test_broadcast_returns_the_roots_payload_only(transport, either_wire, size):
    async def body(mesh):
        return [await mesh.world.broadcast(b"%d" % mesh.rank, root=root) for root in range(size)]

    assert transport.run(size, body, either_wire) == [[b"%d" % r for r in range(size)]] * size


@sizes
@pytest.mark.front_ends
def test_all_gather_takes_any_length_on_each_member(transport, either_wire, size):
    async def body(mesh):
        return await mesh.world.all_gather(b"x" * mesh.rank)

    assert transport.run(size, body, either_wire) == [[b"x" * r for r in range(size)]] * size


@sizes
@pytest.mark.front_ends
def test_gather_returns_a_list_at_the_root_and_none_elsewhere(transport, size):
    async def body(mesh):
        return await mesh.world.gather(b"x" * mesh.rank, root=size - 1)

    assert transport.run(size, body) == [None] * (size - 1) + [[b"x" * r for r in range(size)]]


@sizes
@pytest.mark.front_ends
def test_scatter_gives_each_member_its_item(transport, size):
    items = [b"x" * rank for rank in range(size)]

    async def body(mesh):
        return await mesh.world.scatter(items if mesh.rank == size - 1 else None, root=size - 1)

    assert transport.run(size, body) == items


@sizes
@pytest.mark.front_ends
def test_all_to_all_transposes(transport, size):
    async def body(mesh):
        return await mesh.world.all_to_all([bytes([mesh.rank, to]) for to in range(size)])

    expected = [[bytes([source, to]) for source in range(size)] for to in range(size)]
    assert transport.run(size, body) == expected


@sizes
@pytest.mark.front_ends
def test_all_gather_i64_returns_a_row_a_member(transport, either_wire, size):
    async def body(mesh):
        rows = await mesh.world.all_gather_i64([mesh.rank, -(2**63), 2**63 - 1])
        return rows, await mesh.world.all_gather_i64([])

    rows = [[rank, -(2**63), 2**63 - 1] for rank in range(size)]
    assert transport.run(size, body, either_wire) == [(rows, [[]] * size)] * size


def test_a_barrier_holds_everyone_until_the_last_arrives(virtual, either_wire):
    async def body(mesh):
        await trio.sleep_until(100 + 10 * mesh.rank)
        return await mesh.world.barrier(), trio.current_time()

    assert virtual.run(3, body, either_wire) == [(None, 120)] * 3


@pytest.mark.parametrize("length", [0, 64 * KiB, 64 * KiB + 1, 512 * KiB + 1, 2 * MiB + 3])
@pytest.mark.front_ends
def test_every_call_carries_empty_and_large_payloads(transport, length):
    parts = [pattern(length, seed) for seed in range(3)]

    async def body(mesh):
        world, own = mesh.world, parts[mesh.rank]
        assert await world.broadcast(own, root=1) == parts[1]
        assert await world.all_gather(own) == parts
        assert await world.gather(own, root=2) == (parts if mesh.rank == 2 else None)
        assert await world.scatter(parts) == own
        assert await world.all_to_all(parts) == [own] * 3

    transport.run(3, body)


def _mapped(data):
    mapping = mmap.mmap(-1, len(data))
    mapping.write(data)
    return mapping


BUFFERS = {
    "bytearray": bytearray,
    "bytes subclass": type("Bytes", (bytes,), {}),
    "memoryview": memoryview,
    "strided memoryview": lambda data: memoryview(data)[::2],
    "reversed memoryview": lambda data: memoryview(data)[::-1],
    "array": lambda data: array.array("d", data),
    "ctypes": lambda data: (ctypes.c_uint32 * (len(data) // 4)).from_buffer_copy(data),
    "mmap": _mapped,
    "matrix": lambda data: np.frombuffer(data, "i4").reshape(2, -1),
    "fortran order": lambda data: np.frombuffer(data, "i4").reshape(2, -1).T,
    "big-endian": lambda data: np.frombuffer(data, ">u2"),
    "float16": lambda data: np.frombuffer(data, "f2"),
    "complex": lambda data: np.frombuffer(data, "c16"),
    "records": lambda data: np.frombuffer(data, [("One", "i4"), ("two", "f4")]),
    "0-d": lambda data: np.frombuffer(data[:8], "i8").reshape(()),
    "no rows": lambda data: np.empty((0, len(data))),
}


@pytest.mark.parametrize("length", [48, 160 * KiB])
@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.front_ends
def test_any_buffer_is_a_payload_and_comes_back_as_bytes(transport, kind, length):
    buffer = BUFFERS[kind](pattern(length))
    expected = memoryview(buffer).tobytes()

    async def body(mesh):
        world = mesh.world
        return [
            await world.broadcast(buffer),
            await world.scatter([buffer, buffer]),
            *await world.all_gather(buffer),
            *await world.all_to_all((buffer, buffer)),
            *(await world.gather(buffer) or []),
        ]

    for results in transport.run(2, body):
        assert {type(result) for result in results} == {bytes}
        assert set(results) == {expected}


@pytest.mark.front_ends
def test_only_the_roots_argument_is_looked_at(memory):
    async def body(mesh):
        first = await mesh.world.broadcast("no buffer" if mesh.rank else b"a")
        return first, await mesh.world.scatter("no list" if mesh.rank else [b"b", b"c"])

    assert memory.run(2, body) == [(b"a", b"b"), (b"a", b"c")]


@pytest.mark.front_ends
def test_a_group_describes_itself(memory):
    async def body(mesh):
        group = mesh.group("ring", [2, 0, 1])
        assert (mesh.size, mesh.world.id, mesh.world.ranks) == (3, 0, (0, 1, 2))
        assert (group.id, group.ranks, group.size) == ("ring", (2, 0, 1), 3)
        assert [group.index_of(rank) for rank in range(3)] == [1, 2, 0]
        assert messages_sent(mesh) == 0
        return mesh.rank, group.index

    assert memory.run(3, body) == [(0, 1), (1, 2), (2, 0)]


@pytest.mark.front_ends
def test_roots_and_results_go_by_member_order(transport):
    async def body(mesh):
        group, own = mesh.group(1, [2, 0, 1]), bytes([mesh.rank])
        assert await group.broadcast(own, root=0) == b"\2"
        assert await group.all_gather(own) == [b"\2", b"\0", b"\1"]
        assert await group.all_gather_i64([mesh.rank]) == [[2], [0], [1]]
        assert await group.scatter([b"\2", b"\0", b"\1"], root=2) == own
        assert await group.all_to_all([b"\2", b"\0", b"\1"]) == [own] * 3
        return await group.gather(own, root=1)

    assert transport.run(3, body) == [[b"\2", b"\0", b"\1"], None, None]


@pytest.mark.front_ends
def test_overlapping_groups_count_their_own_calls(transport, either_wire):
    async def body(mesh):
        sums = []
        for id, ranks in [(1, [0, 1, 2]), (2, [3, 2]), (1, [0, 1, 2]), (0, [0, 1, 2, 3])]:
            if mesh.rank in ranks:
                sums.append(await mesh.group(id, ranks).all_reduce(mesh.rank, Reduce.SUM))
        return sums

    assert transport.run(4, body, either_wire) == [[3, 3, 6], [3, 3, 6], [3, 5, 3, 6], [5, 6]]


@pytest.mark.front_ends
def test_groups_with_no_rank_in_common_may_share_an_id(transport, either_wire):
    async def body(mesh):
        pair = mesh.group(7, [0, 1] if mesh.rank < 2 else [2, 3])
        return await pair.all_reduce(mesh.rank, Reduce.SUM)

    assert transport.run(4, body, either_wire) == [1, 1, 5, 5]


@pytest.mark.front_ends
def test_the_same_id_again_continues_the_sequence(transport):
    async def body(mesh):
        kept = mesh.group("g", [0, 1])
        for _ in range(3):
            await (kept if mesh.rank else mesh.group("g", [0, 1])).barrier()
        return [call.sequence for call in mesh.statistics().recent_calls]

    assert transport.run(2, body) == [[1, 2, 3]] * 2


@pytest.mark.front_ends
def test_a_group_of_one_needs_nobody(transport):
    async def body(mesh):
        if mesh.rank == 1:
            alone = mesh.group("alone", [1])
            await alone.barrier()
            assert await alone.all_gather_object("me") == ["me"]
            assert await alone.all_reduce([1.5], Reduce.SUM) == [1.5]
        return messages_sent(mesh)

    assert transport.run(2, body) == [0, 0]
