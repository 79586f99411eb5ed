"""`all_reduce` on Python's numbers and lists."""

import math
import struct

import numpy as np
import pytest

from trio_collective import Reduce

ops = pytest.mark.parametrize("op", [op for op in Reduce if op.name not in ("AND", "OR", "XOR")])


def reduce_each(transport, values, op, settings=None):
    async def body(mesh):
        return await mesh.world.all_reduce(values[mesh.rank], op)

    return transport.run(len(values), body, settings)


@pytest.mark.parametrize(
    ("op", "expected"), [(Reduce.MAX, [5, 9]), (Reduce.MIN, [-3, 2]), (Reduce.SUM, [3, 15])]
)
def test_ints_are_reduced_element_by_element(transport, either_wire, op, expected):
    assert reduce_each(transport, [[1, 9], [5, 2], [-3, 4]], op, either_wire) == [expected] * 3
    assert reduce_each(transport, [1, 5, -3], op, either_wire) == [expected[0]] * 3


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2, 4),
        (True, 2),
        (1.5, 3.0),
        ([], []),
        ([2], [4]),
        ((1, 2), [2, 4]),
        ([1.5, 2], [3.0, 4.0]),
        (np.int8(100), 200),
        (np.float32(0.5), 1.0),
        (np.float64(0.5), 1.0),
        ([np.int64(1), np.uint8(255)], [2, 510]),
    ],
    ids=repr,
)
def test_a_number_comes_back_as_a_number_and_a_list_as_a_list(memory, value, expected):
    assert repr(reduce_each(memory, [value, value], Reduce.SUM)) == repr([expected] * 2)


def test_a_sum_of_ints_never_wraps(transport, either_wire):
    values = [[2**63 - 1, -(2**63)], [1, -(2**63)]]
    assert reduce_each(transport, values, Reduce.SUM, either_wire) == [[2**63, -(2**64)]] * 2
    assert reduce_each(transport, [2**63 - 1, 1], Reduce.SUM, either_wire) == [2**63] * 2


def test_floats_are_summed_in_member_order_on_every_member(transport):
    values = [1e16, 1.0, -1e16, 1.0]

    async def body(mesh):
        orders = [mesh.world, mesh.group(1, [0, 2, 1, 3]), mesh.group(2, [3, 1, 0, 2])]
        return [await group.all_reduce(values[mesh.rank], Reduce.SUM) for group in orders]

    assert transport.run(4, body) == [[1.0, 2.0, 2.0]] * 4


@ops
@pytest.mark.parametrize("where", range(3))
def test_a_nan_on_any_member_gives_nan(memory, op, where):
    values = [math.nan if rank == where else float(rank) for rank in range(3)]
    assert all(map(math.isnan, reduce_each(memory, values, op)))
    for first, second in reduce_each(memory, [[value, 0.0] for value in values], op):
        assert math.isnan(first)
        assert second == 0


@ops
def test_zeros_and_infinities_give_the_same_bits_on_every_member(memory, op):
    values = [[0.0, -0.0, math.inf, 1.7e308], [-0.0, 0.0, -math.inf, 1.7e308]]
    first, second = reduce_each(memory, values, op)
    assert struct.pack("4d", *first) == struct.pack("4d", *second)


def test_a_long_list_is_reduced(transport, either_wire):
    values = [list(range(rank, rank + 10_000)) for rank in range(3)]
    expected = list(range(3, 30_003, 3))
    assert reduce_each(transport, values, Reduce.SUM, either_wire) == [expected] * 3
