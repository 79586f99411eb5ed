"""Every call, operator and dtype gives what numpy does, however the arrays lie in memory."""

import contextlib
import math
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from trio_collective import Reduce, Settings

from ...transports import VIRTUAL
from .model import (
    BFLOAT16,
    BY_ROW,
    CALLS,
    MOVES,
    NUMERIC,
    REDUCTIONS,
    arguments_for,
    assert_same,
    expected,
    in_tiny_blocks,
    make,
    operators_for,
)

STRUCTURE = np.dtype([("a", "u1"), ("b", ">i2", (2,)), ("c", [("d", "M8[s]")])])
ONLY_MOVED = [*map(np.dtype, ["M8[s]", "m8[ms]", "S3", "U3", "V40"]), STRUCTURE]

block_sizes = pytest.mark.parametrize("cutting", [contextlib.nullcontext, in_tiny_blocks])


@block_sizes
@pytest.mark.parametrize("dtype", NUMERIC + ONLY_MOVED, ids=lambda dtype: dtype.name)
@pytest.mark.front_ends
def test_every_call_and_operator_follows_numpy(memory, dtype, cutting):
    cases = [(call, None) for call in MOVES]
    if dtype in NUMERIC:
        cases += [(call, op) for call in REDUCTIONS for op in operators_for(dtype)]
    shape = (2, 1 + 24 // dtype.itemsize)
    arguments = {call: arguments_for(call, 3, shape, dtype) for call, _ in cases}

    async def body(mesh):
        for call, op in cases:
            result = await make(mesh.world, call, arguments[call][mesh.rank], 1, op)
            assert_same(result, expected(call, arguments[call], mesh.rank, 1, op))

    with cutting():
        memory.run(3, body)


@st.composite
def layouts(draw):
    """A function that lays an array of any shape somewhere in a buffer."""
    offset, swapped = draw(st.sampled_from([0, 0, 1, 8, 48])), draw(st.booleans())
    style = draw(st.sampled_from(["C", "C", "Fortran", "strided", "reversed"]))

    def lay(buffer, shape, dtype):
        dtype = dtype.newbyteorder() if swapped and dtype != BFLOAT16 else dtype
        flat = np.frombuffer(buffer, dtype, 2 * math.prod(shape), offset)
        if style == "strided":
            return flat[::2].reshape(shape)
        flat = flat[: math.prod(shape)]
        if style == "Fortran":
            return flat.reshape(shape[::-1]).T
        return (flat[::-1] if style == "reversed" else flat).reshape(shape)

    return lay


@pytest.mark.parametrize("call", CALLS)
@settings(max_examples=60)
@given(st.data())
def test_arrays_may_be_empty_strided_swapped_and_overlapping(call, data):
    size = data.draw(st.integers(1, 4))
    root = data.draw(st.integers(0, size - 1))
    shape = data.draw(st.sampled_from([(), (0,), (2, 0), (1,), (13,), (3, 5), (2, 3, 4)]))
    dtype = data.draw(st.sampled_from([*map(np.dtype, ["u1", "i4", "f2", "f8", "c8"]), BFLOAT16]))
    op = data.draw(st.sampled_from(operators_for(dtype)))
    places = st.sampled_from(["new", "apart", "overlapping", "overlapping", "in place"])
    plans = [data.draw(st.tuples(layouts(), layouts(), places)) for _ in range(size)]
    cutting = data.draw(st.sampled_from([in_tiny_blocks, in_tiny_blocks, contextlib.nullcontext]))
    arguments = arguments_for(call, size, shape, dtype)

    async def body(mesh):
        me, (lay_values, lay_out, place) = mesh.rank, plans[mesh.rank]
        wanted, buffer = expected(call, arguments, me, root, op), bytearray(2048)
        values = lay_values(buffer, arguments[me].shape, dtype)
        out = None
        if place != "new":
            out_shape = shape if wanted is None else wanted.shape
            out = lay_out(bytearray(2048) if place == "apart" else buffer, out_shape, dtype)
        if place == "in place":
            if out.ndim > values.ndim:
                values = out[me, ...]
            else:
                out = values if out.ndim == values.ndim else values[me, ...]
        values[...] = arguments[me]
        before = bytes(buffer)

        result = await make(mesh.world, call, values, root, op, out=out)
        assert_same(result, wanted)
        if wanted is None or place in ("new", "apart"):
            assert buffer == before
        if wanted is not None and out is not None:
            assert result is out
        elif wanted is not None:
            assert result.flags.writeable
            assert not np.shares_memory(result, values)

    with cutting():
        VIRTUAL["memory"]().run(size, body, Settings(window=data.draw(st.sampled_from([1, 2**20]))))


@pytest.mark.parametrize("call", ["reduce_scatter", "scatter_array"])
@pytest.mark.front_ends
def test_out_may_be_one_of_several_rows_that_overlap(memory, call):
    lines = arguments_for("all_reduce", 3, (22,), "i8")
    tables = [sliding_window_view(line.copy(), 20) for line in lines]

    async def body(mesh):
        line, me = lines[mesh.rank], mesh.rank
        table, out = sliding_window_view(line, 20), line[me : me + 20]
        assert_same(await make(mesh.world, call, table, 1, out=out), expected(call, tables, me, 1))

    with in_tiny_blocks():
        memory.run(3, body)


@pytest.mark.front_ends
def test_arrays_of_several_blocks_cross_every_transport(transport):
    tables = arguments_for("scatter_array", 3, (3 * 2**17 + 5,), "i8")
    arguments = {call: tables if call in BY_ROW else list(tables[0]) for call in CALLS}

    async def body(mesh):
        group = mesh.group("backwards", [2, 1, 0]).on_lane("side")
        for call in CALLS:
            result = await make(group, call, arguments[call][group.index], 1)
            assert_same(result, expected(call, arguments[call], group.index, 1))

    transport.run(3, body)


@block_sizes
@pytest.mark.front_ends
def test_a_large_group_gives_the_same_results(memory, cutting):
    arguments = {call: arguments_for(call, 17, (5,), "f4") for call in CALLS}

    async def body(mesh):
        for call in CALLS:
            result = await make(mesh.world, call, arguments[call][mesh.rank], 16, Reduce.MEAN)
            assert_same(result, expected(call, arguments[call], mesh.rank, 16, Reduce.MEAN))

    with cutting():
        memory.run(17, body)


def totals(transport, columns, op):
    async def body(mesh):
        return await mesh.world.all_reduce(columns[mesh.rank], op)

    return transport.run(len(columns), body)


@block_sizes
@pytest.mark.parametrize(
    ("dtype", "column", "total"),
    [(np.float16, [4e4, 4e4, -4e4, -4e4], 0), (BFLOAT16, [256, 1, 1, 1, 1], 260)],
)
@pytest.mark.front_ends
def test_half_precision_floats_are_rounded_once(memory, dtype, column, total, cutting):
    with cutting():
        results = totals(memory, [np.full(20, value, dtype) for value in column], Reduce.SUM)
    assert all((result == total).all() for result in results)


@pytest.mark.front_ends
def test_every_bfloat16_is_added_as_ml_dtypes_would(memory):
    every = np.arange(2**16, dtype=np.uint16).view(BFLOAT16)
    other = np.roll(every, 300)
    with np.errstate(all="ignore"):
        wanted = (every + other).astype(np.float32)
    for result in totals(memory, [every, other], Reduce.SUM):
        np.testing.assert_array_equal(result.astype(np.float32), wanted)


@pytest.mark.front_ends
def test_a_complex_product_has_the_bits_of_four_products_and_two_sums(memory):
    left, right = arguments_for("all_reduce", 2, (100,), "c16")
    parts = zip(left.real.tolist(), left.imag.tolist(), right.real, right.imag, strict=True)
    wanted = b"".join(struct.pack("2d", a * c - b * d, a * d + b * c) for a, b, c, d in parts)
    assert [r.tobytes() for r in totals(memory, [left, right], Reduce.PRODUCT)] == [wanted] * 2


class Foreign:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("wrap", [Foreign, lambda array: array.view(np.recarray)])
@pytest.mark.front_ends
def test_dlpack_values_and_subclasses_come_back_as_plain_arrays(memory, wrap):
    arguments = {call: arguments_for(call, 2, (3, 2), "f4") for call in CALLS}

    async def body(mesh):
        for call in CALLS:
            result = await make(mesh.world, call, wrap(arguments[call][mesh.rank]))
            assert_same(result, expected(call, arguments[call], mesh.rank))

    memory.run(2, body)


@pytest.mark.front_ends
def test_a_numpy_scalar_moves_as_an_array_of_no_dimension(memory):
    async def body(mesh):
        assert_same(await mesh.world.all_gather_array(np.int8(mesh.rank)), np.int8([0, 1]))

    memory.run(2, body)


@pytest.mark.front_ends
def test_off_the_root_out_alone_says_what_to_expect(memory):
    table = np.arange(6).reshape(2, 3)

    async def body(mesh):
        given, row, whole = None if mesh.rank else table, np.zeros(3, int), np.zeros_like(table)
        assert await mesh.world.scatter_array(given, out=row) is row
        assert await mesh.world.broadcast_array(given, out=whole) is whole
        assert_same(row, table[mesh.rank])
        assert_same(whole, table)

    memory.run(2, body)


@pytest.mark.parametrize("dtype", [BFLOAT16, "M8[s]", "m8[ns]"], ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (3, 2), (300, 200)])
@pytest.mark.front_ends
def test_an_array_that_exports_no_buffer_is_a_payload_all_the_same(memory, dtype, shape):
    array = arguments_for("broadcast_array", 1, shape, dtype)[0].T

    async def body(mesh):
        return await mesh.world.broadcast(array)

    assert memory.run(2, body) == [array.tobytes()] * 2
