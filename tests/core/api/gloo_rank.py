"""One rank of test_gloo.py: makes each call on gloo and on a mesh, and saves both results."""

import hashlib
import itertools
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import trio

from trio_collective import Reduce, join_mesh

RANK, SIZE = int(os.environ["TRIO_COLLECTIVE_RANK"]), int(os.environ["TRIO_COLLECTIVE_SIZE"])
#: The last is long enough to be reduced in shares, and does not divide evenly.
SHAPES = [(1,), (7,), (3, 5), (100_003,)]
DTYPES = ["int8", "uint8", "int32", "int64", "float16", "float32", "float64"]
TENSOR_DTYPES = [torch.int32, torch.bfloat16, torch.float32]
BITWISE = {"AND": "BAND", "OR": "BOR", "XOR": "BXOR"}


def describe(result):
    if result is None:
        return None
    digest = hashlib.sha256(result.flatten().view(torch.uint8).numpy()).hexdigest()
    return type(result).__name__, str(result.dtype), tuple(result.shape), digest


def tensor(data):
    return torch.tensor(np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data)


def blanks(count, length, dtype=torch.uint8):
    return [torch.zeros(length, dtype=dtype) for _ in range(count)]


def as_bytes(tensors):
    return None if tensors is None else [part.numpy().tobytes() for part in tensors]


class Comparison:
    """Each method yields the name of a call, our result and gloo's."""

    def __init__(self, ours, gloo):
        self.ours, self.gloo, self.size = ours, gloo, ours.size
        self.luck = np.random.default_rng([RANK, ours.size])

    def value(self):
        return {"from": RANK, "numbers": self.luck.random(self.luck.integers(5)).tolist()}

    async def rooted(self, root):
        """torch names a root by its global rank."""
        ours, gloo, size = self.ours, self.gloo, self.size
        index, is_root = ours.index_of(root), root == RANK

        for length in (1, 1000, 700_000):
            payloads = [self.luck.bytes(length) for _ in range(size)]
            mine = payloads[0]

            dist.broadcast(got := tensor(mine), root, gloo)
            yield "broadcast", await ours.broadcast(mine, root=index), got.numpy().tobytes()

            dist.gather(tensor(mine), got := blanks(size, length) if is_root else None, root, gloo)
            yield "gather", await ours.gather(mine, root=index), as_bytes(got)

            [got] = blanks(1, length)
            dist.scatter(got, list(map(tensor, payloads)) if is_root else None, root, gloo)
            yield "scatter", await ours.scatter(payloads, root=index), got.numpy().tobytes()

        values = [self.value() for _ in range(size)]
        dist.broadcast_object_list(got := values[:1], root, gloo)
        yield "broadcast_object", await ours.broadcast_object(values[0], root=index), got[0]

        dist.gather_object(values[0], got := [None] * size if is_root else None, root, gloo)
        yield "gather_object", await ours.gather_object(values[0], root=index), got

        dist.scatter_object_list(got := [None], values, root, gloo)
        yield "scatter_object", await ours.scatter_object(values, root=index), got[0]

    async def unrooted(self):
        ours, gloo, size = self.ours, self.gloo, self.size
        for length in (1, 1000, 700_000):
            mine = self.luck.bytes(length)
            dist.all_gather(got := blanks(size, length), tensor(mine), gloo)
            yield "all_gather", await ours.all_gather(mine), as_bytes(got)

            sent = [length + 2 * RANK + other for other in ours.ranks]
            taken = [length + 2 * other + RANK for other in ours.ranks]
            payloads, [got] = [self.luck.bytes(n) for n in sent], blanks(1, sum(taken))
            dist.all_to_all_single(got, tensor(b"".join(payloads)), taken, sent, gloo)
            yield "all_to_all", await ours.all_to_all(payloads), as_bytes(got.split(taken))

        row = self.luck.integers(-(2**63), 2**63, 4).tolist()
        dist.all_gather(got := blanks(size, 4, torch.int64), tensor(row), gloo)
        yield "all_gather_i64", await ours.all_gather_i64(row), [part.tolist() for part in got]

        dist.all_gather_object(got := [None] * size, value := self.value(), gloo)
        yield "all_gather_object", await ours.all_gather_object(value), got

    def numbers(self, shape, dtype):
        if np.dtype(dtype).kind == "f":
            # Sums of these are exact, so the order of addition cannot matter.
            return (self.luck.integers(-500, 500, shape) / 8).astype(dtype)
        return self.luck.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)

    def reduced(self, values, op):
        dist.all_reduce(got := tensor(values), getattr(dist.ReduceOp, op.name), self.gloo)
        return got.numpy()

    async def reductions(self, op):
        all_reduce = self.ours.all_reduce
        for shape in SHAPES:
            for dtype in DTYPES:
                array = self.numbers(shape, dtype)
                yield "all_reduce", await all_reduce(array, op), self.reduced(array, op)
            array = self.luck.standard_normal(shape)
            yield "rounded all_reduce", await all_reduce(array, op), self.reduced(array, op)

        # Python's ints do not wrap as gloo's do, so these stay clear of the limit.
        for array in (self.numbers(6, "int64") // 4, self.numbers(6, "float64")):
            theirs = self.reduced(array, op).tolist()
            yield "all_reduce", await all_reduce(array.tolist(), op), theirs
            yield "all_reduce", await all_reduce(array[0].item(), op), theirs[0]

    async def tensors(self):
        for shape, dtype in itertools.product([(1,), (3, 5), (300_001,)], TENSOR_DTYPES):
            # Small whole numbers, whose sums and products are exact in any order.
            table = torch.tensor(self.luck.integers(-5, 6, (self.size, *shape))).to(dtype)
            async for name, ours, gloos in self.on_tensors(table):
                # Compared here, so that the test's own process need not import torch.
                yield name, describe(ours), describe(gloos)

    async def on_tensors(self, table):
        ours, gloo, row = self.ours, self.gloo, table[0]
        root, index = ours.ranks[-1], self.size - 1
        is_root = root == RANK

        dist.broadcast(got := row.clone(), root, gloo)
        yield "broadcast_array", await ours.broadcast_array(row, root=index), got

        dist.all_gather(list(got := torch.empty_like(table)), row, gloo)
        yield "all_gather_array", await ours.all_gather_array(row), got

        dist.gather(row, list(got := torch.empty_like(table)) if is_root else None, root, gloo)
        yield "gather_array", await ours.gather_array(row, root=index), got if is_root else None

        dist.scatter(got := torch.empty_like(row), list(table) if is_root else None, root, gloo)
        yield "scatter_array", await ours.scatter_array(table, root=index), got

        dist.all_to_all_single(got := torch.empty_like(table), table, group=gloo)
        yield "all_to_all_array", await ours.all_to_all_array(table), got

        for name in ["MAX", "MIN", "SUM", "PRODUCT"] + ["AND", "OR", "XOR"] * (
            not table.is_floating_point()
        ):
            op, theirs = Reduce[name], getattr(dist.ReduceOp, BITWISE.get(name, name))
            dist.all_reduce(got := row.clone(), theirs, gloo)
            yield "all_reduce", await ours.all_reduce(row, op), got

            dist.reduce(got := row.clone(), root, theirs, gloo)
            yield "reduce", await ours.reduce(row, op, root=index), got if is_root else None

            dist.reduce_scatter(got := torch.empty_like(row), list(table.clone()), theirs, gloo)
            yield "reduce_scatter", await ours.reduce_scatter(table, op), got

    async def run(self):
        parts = [*map(self.rooted, self.ours.ranks), self.unrooted(), self.tensors()]
        parts += map(self.reductions, [Reduce.MAX, Reduce.MIN, Reduce.SUM])
        return [result for part in parts async for result in part]


async def main():
    results = []
    pair = dist.new_group([1, 2])  # whose member indices are not its global ranks
    async with join_mesh() as mesh:
        results += await Comparison(mesh.world, dist.group.WORLD).run()
        if RANK > 0:
            results += await Comparison(mesh.group("pair", [1, 2]), pair).run()
    return results


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    # A store in a file, because torch's TCP store listens on every interface.
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=RANK, world_size=SIZE)
    (folder / f"{RANK}.pickle").write_bytes(pickle.dumps(trio.run(main)))
    dist.barrier()
    dist.destroy_process_group()
