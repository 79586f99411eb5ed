"""Reductions of Python's numbers and lists."""

import itertools
import math
import struct

import ml_dtypes
import numpy as np
import pytest

from trio_collective import LengthMismatch, Reduce

from ..transports import TS, cause
from .arrays.model import REDUCTIONS, expected, make

ops = pytest.mark.parametrize("op", [op for op in Reduce if op.name not in ("AND", "OR", "XOR")])


def reduce_each(transport, values, op, settings=None):
    async def body(mesh):
        return await mesh.world.all_reduce(values[mesh.rank], op)

    return transport.run(len(values), body, settings)


@pytest.mark.parametrize(
    ("op", "total"), [(Reduce.MAX, [5, 9]), (Reduce.MIN, [-3, 2]), (Reduce.SUM, [3, 15])]
)
@pytest.mark.front_ends
def test_ints_are_reduced_element_by_element(transport, either_wire, op, total):
    assert reduce_each(transport, [[1, 9], [5, 2], [-3, 4]], op, either_wire) == [total] * 3
    assert reduce_each(transport, [1, 5, -3], op, either_wire) == [total[0]] * 3


@pytest.mark.parametrize(
    ("value", "total"),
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
        (ml_dtypes.bfloat16(0.5), 1.0),
        (np.True_, 2),
        ([np.int64(1), np.uint8(255)], [2, 510]),
    ],
    ids=repr,
)
@pytest.mark.front_ends
def test_a_number_comes_back_as_a_number_and_a_list_as_a_list(memory, value, total):
    assert repr(reduce_each(memory, [value, value], Reduce.SUM)) == repr([total] * 2)


@pytest.mark.front_ends
def test_a_sum_of_ints_never_wraps(transport, either_wire):
    values = [[2**63 - 1, -(2**63)], [1, -(2**63)]]
    assert reduce_each(transport, values, Reduce.SUM, either_wire) == [[2**63, -(2**64)]] * 2
    assert reduce_each(transport, [2**63 - 1, 1], Reduce.SUM, either_wire) == [2**63] * 2


@pytest.mark.front_ends
def test_floats_are_summed_in_member_order_on_every_member(transport):
    values = [1e16, 1.0, -1e16, 1.0]

    async def body(mesh):
        orders = [mesh.world, mesh.group(1, [0, 2, 1, 3]), mesh.group(2, [3, 1, 0, 2])]
        return [await group.all_reduce(values[mesh.rank], Reduce.SUM) for group in orders]

    assert transport.run(4, body) == [[1.0, 2.0, 2.0]] * 4


@ops
@pytest.mark.parametrize("where", range(3))
@pytest.mark.front_ends
def test_a_nan_on_any_member_gives_nan(memory, op, where):
    values = [math.nan if rank == where else float(rank) for rank in range(3)]
    assert all(map(math.isnan, reduce_each(memory, values, op)))
    for first, second in reduce_each(memory, [[value, 0.0] for value in values], op):
        assert math.isnan(first)
        assert second == 0


@ops
@pytest.mark.front_ends
def test_zeros_and_infinities_give_the_same_bits_on_every_member(memory, op):
    values = [[0.0, -0.0, math.inf, 1.7e308], [-0.0, 0.0, -math.inf, 1.7e308]]
    first, second = reduce_each(memory, values, op)
    assert struct.pack("4d", *first) == struct.pack("4d", *second)


@pytest.mark.front_ends
def test_a_long_list_is_reduced(transport, either_wire):
    values = [list(range(rank, rank + 10_000)) for rank in range(3)]
    total = list(range(3, 30_003, 3))
    assert reduce_each(transport, values, Reduce.SUM, either_wire) == [total] * 3


@pytest.mark.parametrize("size", [1, 3, 17])
@pytest.mark.front_ends
def test_every_reduction_and_operator_follows_pythons_arithmetic(memory, size):
    forms = {
        "int": lambda n: n % 7 - 3 or 5,
        "ints": lambda n: [n % 5 + 1, -(n % 3)],
        "float": lambda n: (-1.7) ** (n % 11),
        "floats": lambda n: [n / 3, 0.1],
        "empty": lambda n: [],
    }
    cases = [
        (call, op, forms[form])
        for call, op, form in itertools.product(REDUCTIONS, Reduce, forms)
        if not (form.startswith("float") and op.name in ("AND", "OR", "XOR"))
        and (size < 17 or (form == "ints" and op.name in ("MEAN", "PRODUCT")))
    ]

    async def body(mesh):
        for call, op, form in cases:
            given = [form(member) for member in range(size)]
            if call == "reduce_scatter":
                given = [[form(member + 2 * row) for row in range(size)] for member in range(size)]
            result = await make(mesh.world, call, given[mesh.rank], size - 1, op)
            assert repr(result) == repr(expected(call, given, mesh.rank, size - 1, op))

    memory.run(size, body)


@pytest.mark.front_ends
def test_the_mean_of_ints_is_a_float_rounded_once(memory):
    assert repr(reduce_each(memory, [2, 4], Reduce.MEAN)) == "[3.0, 3.0]"
    assert reduce_each(memory, [2**63 - 1, 2 - 2**63], Reduce.MEAN) == [0.5, 0.5]


@pytest.mark.parametrize("size", [3, 17])
@pytest.mark.front_ends
def test_a_product_beyond_64_bits_raises_on_every_member_and_the_mesh_goes_on(memory, size):
    async def body(mesh):
        for call in REDUCTIONS:
            # Only the first member's row of a reduce_scatter overflows.
            values = [2**62] + [1] * (size - 1) if call == "reduce_scatter" else 2**62
            with pytest.raises(OverflowError, match="64 bits"):
                await make(mesh.world, call, values, op=Reduce.PRODUCT)
        return await mesh.world.all_reduce(1, Reduce.SUM)

    assert memory.run(size, body) == [size] * size


@pytest.mark.front_ends
def test_only_the_product_itself_must_fit(memory):
    assert reduce_each(memory, [-(2**32), 2**31], Reduce.PRODUCT) == [-(2**63)] * 2
    assert reduce_each(memory, [2**62, 2**62, 0], Reduce.PRODUCT) == [0] * 3


@pytest.mark.parametrize("size", [2, 3, 17])
@pytest.mark.parametrize("form", [lambda n: n, lambda n: [n, 2]], ids=["number", "list"])
@pytest.mark.front_ends
def test_ints_on_some_members_meet_floats_on_others_as_in_python(memory, size, form):
    cases = [
        (call, op, floating)
        for call, op, floating in itertools.product(REDUCTIONS, Reduce, {0, 1, size - 1})
        if op.name not in ("AND", "OR", "XOR") and (size < 17 or call == "all_reduce")
    ]

    async def body(mesh):
        for call, op, floating in cases:
            given = [form(0.5 if member == floating else member % 3) for member in range(size)]
            if call == "reduce_scatter":
                given = [[value] * size for value in given]
            result = await make(mesh.world, call, given[mesh.rank], size - 1, op, label=size)
            assert result == expected(call, given, mesh.rank, size - 1, op)

    memory.run(size, body)


@pytest.mark.front_ends
def test_a_result_is_a_float_only_if_a_float_went_into_it(memory):
    async def body(mesh):
        value = [3, 0.5, 1][mesh.rank]
        return [
            await make(mesh.world, call, value, op=Reduce.MAX) for call in ("scan", "all_reduce")
        ]

    assert repr(memory.run(3, body)) == "[[3, 3.0], [3.0, 3.0], [3.0, 3.0]]"


@ops
@pytest.mark.parametrize("size", [2, 17])
@pytest.mark.front_ends
def test_an_int_is_not_rounded_for_another_members_float(memory, size, op):
    async def body(mesh):
        with pytest.raises(ValueError, match=f"{2**60 + 1} .* no float can hold"):
            await mesh.world.all_reduce([1, 2**60 + 1 if mesh.rank == 1 else 0.5], op)
        return await mesh.world.all_reduce(2**60 if mesh.rank == 1 else 0.5, Reduce.MAX)

    assert memory.run(size, body) == [2.0**60] * size


@pytest.mark.front_ends
def test_only_a_member_whose_result_would_be_rounded_raises(memory):
    async def body(mesh):
        try:
            result = await mesh.world.scan([2**60 + 1, 1, 0.5][mesh.rank], Reduce.SUM)
        except ValueError:
            result = "refused"
        await mesh.world.barrier()
        return result

    assert memory.run(3, body) == [2**60 + 1, 2**60 + 2, "refused"]


@pytest.mark.front_ends
def test_ints_and_floats_of_different_lengths_are_a_length_mismatch(memory):
    async def body(mesh):
        await mesh.world.all_reduce([[1], [0.5, 0.5]][mesh.rank], Reduce.SUM)

    errors = [cause(outcome, LengthMismatch) for outcome in memory.outcomes(2, body)]
    assert [(error.expected, error.found) for error in errors] == [(1, 2), (2, 1)]


def test_on_the_crates_wire_nine_bytes_are_not_taken_for_a_float(memory):
    async def body(mesh):
        if mesh.rank:
            return await mesh.world.all_gather(bytes(9))
        return await mesh.world.all_reduce(1, Reduce.SUM)

    cause(memory.outcomes(2, body, TS)[0], LengthMismatch)
