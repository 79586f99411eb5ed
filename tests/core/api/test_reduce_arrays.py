"""`all_reduce` on numpy arrays, both whole and in shares."""

import functools

import numpy as np
import pytest

from trio_collective import LengthMismatch, Reduce, Settings

from ..transports import KiB, MiB, cause

UFUNCS = {Reduce.MAX: np.maximum, Reduce.MIN: np.minimum, Reduce.SUM: np.add}
DTYPES = sorted({np.dtype(code).name for code in "?bBhHiIqQefdgFDG"})
#: Elements of float64 that three members reduce whole, and in shares.
lengths = pytest.mark.parametrize("length", [12, 12_000])


def noise(seed, length, dtype="f8"):
    """Ints that overflow, and floats whose sum depends on the order."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return np.frombuffer(rng.bytes(length * dtype.itemsize), dtype).copy()
    values = rng.normal(size=length) * 10.0 ** rng.integers(-3, 3, length)
    if dtype.kind == "c":
        values = values + 1j * values[::-1]
    return (values > 0 if dtype.kind == "b" else values).astype(dtype)


def fold(arrays, op=Reduce.SUM):
    if arrays[0].dtype == "float16":
        return fold([array.astype("float32") for array in arrays], op).astype("float16")
    return np.asarray(functools.reduce(UFUNCS[op], arrays))


def assert_same(actual, expected):
    assert type(actual) is np.ndarray
    assert actual.shape == expected.shape
    assert np.array_equal(actual, expected, equal_nan=True)


@pytest.mark.parametrize("nbytes", [96, 96 * KiB])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.front_ends
def test_every_numeric_dtype_follows_numpys_arithmetic(memory, dtype, nbytes):
    arrays = [noise(rank, nbytes // np.dtype(dtype).itemsize, dtype) for rank in range(3)]

    async def body(mesh):
        for op in UFUNCS:
            if op is Reduce.SUM and np.dtype(dtype).kind == "b":
                continue
            result = await mesh.world.all_reduce(arrays[mesh.rank], op)
            assert_same(result, fold(arrays, op))
            assert result.dtype == dtype

    memory.run(3, body)


def _read_only(array):
    array.flags.writeable = False
    return array


def _unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)


LAYOUTS = {
    "3-d": lambda a: a.reshape(2, 3, -1),
    "transposed": lambda a: a.reshape(3, -1).T,
    "strided": lambda a: np.repeat(a, 2)[::2],
    "reversed": lambda a: a[::-1],
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "read-only": _read_only,
    "unaligned": _unaligned,
    "0-d": lambda a: a[:1].reshape(()),
    "empty": lambda a: a[:0],
    "no rows": lambda a: a[:0].reshape(0, 3),
}


@lengths
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.front_ends
def test_any_layout_gives_a_new_writable_array_and_is_left_unchanged(memory, layout, length):
    arrays = [LAYOUTS[layout](noise(rank, length)) for rank in range(3)]
    copies = [array.copy() for array in arrays]

    async def body(mesh):
        return await mesh.world.all_reduce(arrays[mesh.rank], Reduce.SUM)

    for result, array, copy in zip(memory.run(3, body), arrays, copies, strict=True):
        assert_same(result, fold(copies))
        assert_same(array, copy)
        assert result.dtype == array.dtype
        assert result.flags.writeable
        assert not np.shares_memory(result, array)


@lengths
@pytest.mark.front_ends
def test_members_may_differ_in_byte_order_and_strides(transport, length):
    arrays = [noise(rank, length).reshape(3, -1) for rank in range(3)]
    given = [arrays[0], arrays[1].astype(">f8"), np.asfortranarray(arrays[2])]

    async def body(mesh):
        assert_same(await mesh.world.all_reduce(given[mesh.rank], Reduce.SUM), fold(arrays))

    transport.run(3, body)


#: From a space of twice the length: where the values go, and `out`.
OUTS = {
    "apart": lambda space, n: (space[:n], space[n:]),
    "in place": lambda space, n: (space[:n],) * 2,
    "in place, strided": lambda space, n: (space[::2],) * 2,
    "in place, swapped": lambda space, n: (space[:n].view(space.dtype.newbyteorder()),) * 2,
    "strided": lambda space, n: (space[::2], space[1::2]),
    "swapped": lambda space, n: (space[:n], space[n:].view(space.dtype.newbyteorder())),
    "overlapping ahead": lambda space, n: (space[:n], space[5 : n + 5]),
    "overlapping behind": lambda space, n: (space[5 : n + 5], space[:n]),
    "mirrored": lambda space, n: (space[:n], space[:n][::-1]),
}


@pytest.mark.parametrize(
    ("size", "length"), [(1, 12), (1, 140_000), (2, 140_000), (4, 12), (4, 12_001), (3, 200_003)]
)
@pytest.mark.parametrize("where", OUTS)
@pytest.mark.front_ends
def test_out_takes_the_result_wherever_it_lies(memory, where, size, length):
    arrays = [np.arange(length) * (rank + 1.0) for rank in range(size)]

    async def body(mesh):
        values, out = OUTS[where](np.zeros(2 * length), length)
        values[...] = arrays[mesh.rank]
        assert await mesh.world.all_reduce(values, Reduce.SUM, out=out) is out
        assert_same(out, fold(arrays))

    memory.run(size, body)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
@pytest.mark.front_ends
def test_out_may_have_no_dimension_or_no_element(memory, shape):
    async def body(mesh):
        out = np.ones(shape)
        assert await mesh.world.all_reduce(out, Reduce.SUM, out=out) is out
        assert_same(out, np.full(shape, 2.0))

    memory.run(2, body)


@lengths
@pytest.mark.parametrize("op", UFUNCS)
@pytest.mark.front_ends
def test_a_nan_on_any_member_gives_nan(memory, op, length):
    async def body(mesh):
        values = noise(mesh.rank, length)
        values[mesh.rank * 4] = np.nan
        return np.flatnonzero(np.isnan(await mesh.world.all_reduce(values, op))).tolist()

    assert memory.run(3, body) == [[0, 4, 8]] * 3


@pytest.mark.front_ends
def test_an_overflow_gives_infinity_and_no_warning(memory):
    async def body(mesh):
        return (await mesh.world.all_reduce(np.float32([3e38]), Reduce.SUM)).tolist()

    assert memory.run(2, body) == [[np.inf]] * 2


@pytest.mark.parametrize("length", [100, 20_001, 600_001])
@pytest.mark.front_ends
def test_floats_have_the_same_bits_on_every_member_at_any_size(transport, length):
    order = [3, 0, 2, 1]
    arrays = [noise(rank, length, "f4") for rank in range(4)]
    expected = fold([arrays[rank] for rank in order]).tobytes()
    assert expected != fold(arrays).tobytes()

    async def body(mesh):
        result = await mesh.group("g", order).all_reduce(arrays[mesh.rank], Reduce.SUM)
        return result.tobytes() == expected

    assert transport.run(4, body) == [True] * 4


@pytest.mark.front_ends
def test_shares_get_through_a_tiny_window(transport):
    async def body(mesh):
        result = await mesh.world.all_reduce(np.ones(300_000), Reduce.SUM)
        return bool((result == 3).all())

    assert transport.run(3, body, Settings(window=1)) == [True] * 3


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_ranks_traffic_stays_within_twice_the_arrays_size(valved, size):
    values = np.ones(2 * MiB, "u1")

    async def body(mesh):
        assert (await mesh.world.all_reduce(values, Reduce.SUM) == size).all()

    valved.run(size, body)
    for ends in valved.ends:
        assert values.nbytes <= sum(end.sent for end in ends.values()) <= 2 * values.nbytes


@pytest.mark.parametrize(
    ("size", "usual", "odd"),
    [
        (3, 0, 1),
        (3, 64 * KiB, 64 * KiB + 1),
        (3, 64 * KiB + 1, 64 * KiB),
        (3, 3 * MiB, 2),
        (3, 3 * MiB // 2, 3 * MiB),
        (2, MiB, MiB + 1),
    ],
)
def test_lengths_on_two_sides_of_a_threshold_are_a_length_mismatch(transport, size, usual, odd):
    async def body(mesh):
        await mesh.world.all_reduce(np.zeros(odd if mesh.rank == 1 else usual, "u1"), Reduce.MAX)

    for rank, outcome in enumerate(transport.outcomes(size, body)):
        error = cause(outcome, LengthMismatch)
        if rank == 1:
            assert (error.expected, error.found) == (odd, usual)
        else:
            assert (error.rank, error.expected, error.found) == (1, usual, odd)
