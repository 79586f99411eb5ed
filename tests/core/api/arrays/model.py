"""Every call on arrays, and what numpy says that each member gets. Reductions take lists too."""

import contextlib
import functools
from unittest import mock

import ml_dtypes
import numpy as np

from trio_collective import Reduce
from trio_collective._core.api import arrays, blocks

MOVES = [f"{move}_array" for move in ("broadcast", "all_gather", "gather", "scatter", "all_to_all")]
REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter", "scan", "exclusive_scan"]
CALLS = MOVES + REDUCTIONS
ROOTED = ["broadcast_array", "gather_array", "scatter_array", "reduce"]
#: Their argument has a row for each member.
BY_ROW = ["scatter_array", "all_to_all_array", "reduce_scatter"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NUMERIC = [*map(np.dtype, "?bBhHiIqQefdgFDG"), BFLOAT16]
UFUNCS = {
    Reduce.MAX: np.maximum,
    Reduce.MIN: np.minimum,
    Reduce.SUM: np.add,
    Reduce.PRODUCT: np.multiply,
    Reduce.MEAN: np.add,
    Reduce.AND: np.bitwise_and,
    Reduce.OR: np.bitwise_or,
    Reduce.XOR: np.bitwise_xor,
}


def operators_for(dtype):
    refused = [Reduce.MEAN] if dtype.kind in "biu" else [Reduce.AND, Reduce.OR, Reduce.XOR]
    refused += [Reduce.SUM] * (dtype.kind == "b")
    return [op for op in Reduce if op not in refused]


def noise(shape, dtype, seed):
    """Ints that overflow, and floats whose sum depends on the order."""
    rng, dtype, count = np.random.default_rng(seed), np.dtype(dtype), int(np.prod(shape))
    if dtype.kind in "bfc" or dtype == BFLOAT16:
        values = rng.normal(size=count) * 10.0 ** rng.integers(-2, 2, count)
        if dtype.kind == "c":
            values = values + 1j * values[::-1]
        values = values > 0 if dtype.kind == "b" else values
    elif dtype.kind == "U":
        values = rng.integers(0, 999, count)
    else:
        values = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    return values.astype(dtype).reshape(shape)


def arguments_for(call, size, shape, dtype, seed=0):
    shape = (size, *shape) if call in BY_ROW else shape
    return [noise(shape, dtype, (seed, member)) for member in range(size)]


def fold(operands, op):
    if not isinstance(operands[0], np.ndarray):
        return _fold_numbers(operands, op)
    dtype = operands[0].dtype
    if dtype in (np.float16, BFLOAT16):
        operands = [operand.astype(np.float32) for operand in operands]
    with np.errstate(all="ignore"):
        total = np.asarray(functools.reduce(UFUNCS[op], operands))
        if op is Reduce.MEAN:
            total = total / np.asarray(len(operands), total.dtype)
        return np.asarray(total).astype(dtype)


def _fold_numbers(operands, op):
    if isinstance(operands[0], list):
        return [_fold_numbers(column, op) for column in zip(*operands, strict=True)]
    # On arrays of objects, numpy's operators are Python's.
    with np.errstate(all="ignore"):
        total = UFUNCS[op].reduce(np.array(operands, object))
    return total / len(operands) if op is Reduce.MEAN else total


def expected(call, given, me, root=0, op=Reduce.SUM):
    match call:
        case "gather_array" | "reduce" if me != root:
            return None
        case "broadcast_array":
            return given[root]
        case "all_gather_array" | "gather_array":
            return np.stack(given)
        case "scatter_array":
            return given[root][me, ...]
        case "all_to_all_array":
            return np.stack([table[me, ...] for table in given])
        case "all_reduce" | "reduce":
            return fold(given, op)
        case "reduce_scatter":
            total = fold(given, op)
            return total[me] if isinstance(total, list) else total[me, ...]
        case "scan":
            return fold(given[: me + 1], op)
        case "exclusive_scan":
            return fold(given[:me], op) if me else None


async def make(group, call, values, root=0, op=Reduce.SUM, **options):
    if call in ROOTED:
        options["root"] = root
    if call == "exclusive_scan":
        return await group.scan(values, op, exclusive=True, **options)
    return await getattr(group, call)(values, *[op] * (call in REDUCTIONS), **options)


def assert_same(actual, wanted):
    if wanted is None:
        assert actual is None
        return
    assert type(actual) is np.ndarray
    assert actual.shape == wanted.shape
    assert actual.dtype.newbyteorder("<") == wanted.dtype.newbyteorder("<")
    if wanted.dtype.kind == "c":
        # numpy's own complex products and quotients round differently from host to host.
        np.testing.assert_allclose(actual, wanted, rtol=8 * np.finfo(wanted.dtype).eps)
    elif wanted.dtype.char == "g":  # whose padding is not part of its value
        assert np.array_equal(actual, wanted)
    else:
        assert actual.astype(wanted.dtype).tobytes() == wanted.tobytes()


@contextlib.contextmanager
def in_tiny_blocks():
    """So that a few elements take the paths of a few megabytes."""
    with (
        mock.patch.object(blocks, "BLOCK", 24),
        mock.patch.multiple(arrays, SHARES_ABOVE=16, PAIR_SHARES_ABOVE=16),
    ):
        yield
