"""torch's collectives in terms of a `Group`'s.

Each function checks its arguments at once, on the caller's thread, so that a refused call did not
happen. It returns the step that the trio thread awaits when the call's turn has come.
"""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Final

import numpy as np
import torch
from torch.distributed import ReduceOp

from .._codecs.views import Array
from .._core import Group, LengthMismatch, Reduce, Tag
from ._tensors import Run, check_fit, check_type

Step = Callable[[Group], Awaitable[None]]
#: Some of a tensor's elements, from a start to a stop.
Share = tuple[Run, int, int]

#: Each of torch's operators as one of ours, by numpy's letter for the kind of element.
_OPERATORS: Final = {
    ReduceOp.SUM: {"b": Reduce.OR, **dict.fromkeys("iufc", Reduce.SUM)},
    ReduceOp.PRODUCT: {"b": Reduce.AND, **dict.fromkeys("iufc", Reduce.PRODUCT)},
    ReduceOp.MIN: {"b": Reduce.AND, **dict.fromkeys("iuf", Reduce.MIN)},
    ReduceOp.MAX: {"b": Reduce.OR, **dict.fromkeys("iuf", Reduce.MAX)},
    ReduceOp.AVG: dict.fromkeys("fc", Reduce.MEAN),
    ReduceOp.PREMUL_SUM: {"f": Reduce.SUM},
    ReduceOp.BAND: dict.fromkeys("biu", Reduce.AND),
    ReduceOp.BOR: dict.fromkeys("biu", Reduce.OR),
    ReduceOp.BXOR: dict.fromkeys("biu", Reduce.XOR),
}


class _Reduction:
    """A `ReduceOp` that applies to a tensor's type; any other is a `TypeError`."""

    def __init__(self, op: Any, like: Run) -> None:
        kind = getattr(op, "op", op)
        operators = _OPERATORS.get(kind, {})
        if like.element.kind not in operators:
            raise TypeError(f"ReduceOp.{getattr(kind, 'name', kind)} does not apply to {like}")
        self.operator, self._like = operators[like.element.kind], like
        premultiplies = operators is _OPERATORS[ReduceOp.PREMUL_SUM]
        self._factor = float(op.factor) if premultiplies else None

    def operand(self, array: Array) -> Any:
        typed = self._like.typed(array)
        return typed if self._factor is None else torch.as_tensor(typed) * self._factor


def in_turn(steps: Sequence[Step]) -> Step:
    async def step(group: Group) -> None:
        for part in steps:
            await part(group)

    return steps[0] if len(steps) == 1 else step


async def barrier(group: Group) -> None:
    await group.barrier()


def broadcast(tensor: Any, root: int, *, is_root: bool) -> Step:
    run = Run(tensor, to_write=not is_root)

    async def step(group: Group) -> None:
        block = run.read()
        array = run.typed(block)
        await group.broadcast_array(array, root=root, out=array)
        if not is_root:
            run.write_back(block)

    return step


def all_reduce(tensors: Sequence[Any], op: Any) -> Step:
    if len(tensors) > 1:
        neighbours = itertools.groupby(tensors, lambda tensor: tensor.dtype)
        return in_turn([_all_reduce_joined([*alike], op) for _, alike in neighbours])
    if not tensors:
        raise ValueError("all_reduce needs at least one tensor")
    if tensors[0].is_sparse and tensors[0].is_cpu:
        return _all_reduce_sparse(tensors[0], op)
    run = Run(tensors[0], to_write=True)
    reduction = _Reduction(op, run)

    async def step(group: Group) -> None:
        block = run.read()
        await group.all_reduce(reduction.operand(block), reduction.operator, out=run.typed(block))
        run.write_back(block)

    return step


def _all_reduce_joined(tensors: Sequence[Any], op: Any) -> Step:
    runs = [Run(tensor, to_write=True) for tensor in tensors]
    reduction = _Reduction(op, runs[0])

    async def step(group: Group) -> None:
        block = np.concatenate([run.read() for run in runs])
        out = runs[0].typed(block)
        await group.all_reduce(reduction.operand(block), reduction.operator, out=out)
        for run in runs:
            run.write(block[: run.count])
            block = block[run.count :]

    return step


def _all_reduce_sparse(tensor: Any, op: Any) -> Step:
    """DDP needs this for sparse embeddings. Every member gets, and adds up, all the entries."""
    if getattr(op, "op", op) != ReduceOp.SUM:
        raise TypeError("sparse tensors can be reduced only by ReduceOp.SUM")
    own = tensor.detach().coalesce()
    indices, values = Run(own.indices()), Run(own.values())
    shape, depth = own.shape, own.sparse_dim()
    label = f"sparse_dim {depth} of {values.element.name}{list(shape)}"

    async def step(group: Group) -> None:
        all_indices = await group.all_gather(indices.read(), label=label)
        all_values = await group.all_gather(values.read().view(np.uint8), label=label)
        places = [np.frombuffer(part, np.int64).reshape(depth, -1) for part in all_indices]
        where = torch.from_numpy(np.concatenate(places, axis=1))
        what = np.concatenate([np.frombuffer(part, values.element.dtype) for part in all_values])
        entries = torch.as_tensor(values.typed(what)).view(where.shape[1], *shape[depth:])
        total = torch.sparse_coo_tensor(where, entries, shape, check_invariants=True).coalesce()
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total)

    return step


def reduce(tensor: Any, op: Any, root: int, *, is_root: bool) -> Step:
    run = Run(tensor, to_write=is_root)
    return _reduce(run, run if is_root else None, op, root)


def _reduce(source: Run, target: Run | None, op: Any, root: int) -> Step:
    reduction = _Reduction(op, source)

    async def step(group: Group) -> None:
        values = reduction.operand(source.read())
        if target is None:
            await group.reduce(values, reduction.operator, root=root)
            return
        block = target.read()
        await group.reduce(values, reduction.operator, root=root, out=target.typed(block))
        target.write_back(block)

    return step


def reduce_scatter_single(output: Any, tensor: Any, op: Any, size: int) -> Step:
    source, target = Run(tensor), Run(output, to_write=True)
    check_fit([source], target, size)
    return _reduce_scatter(lambda: source.read().reshape(size, target.count), target, op)


def reduce_scatter(output: Any, tensors: Sequence[Any], op: Any, index: int) -> Step:
    sources, target = [Run(tensor) for tensor in tensors], Run(output, to_write=True)
    check_type(sources, target)
    check_fit([sources[index]], target)
    if all(source.count == target.count for source in sources):
        return _reduce_scatter(lambda: _stack(sources), target, op)
    steps = [_reduce(s, target if n == index else None, op, n) for n, s in enumerate(sources)]
    return in_turn(steps)


def _reduce_scatter(read_table: Callable[[], Array], target: Run, op: Any) -> Step:
    reduction = _Reduction(op, target)

    async def step(group: Group) -> None:
        values, block = reduction.operand(read_table()), target.read()
        await group.reduce_scatter(values, reduction.operator, out=target.typed(block))
        target.write_back(block)

    return step


def all_gather_single(output: Any, tensor: Any, size: int) -> Step:
    source, target = Run(tensor), Run(output, to_write=True)
    check_fit([target], source, size)

    async def step(group: Group) -> None:
        block = target.read()
        table = source.typed(block.reshape(size, source.count))
        await group.all_gather_array(source.typed(source.read()), out=table)
        target.write_back(block)

    return step


def all_gather(outputs: Sequence[Any], tensor: Any, index: int) -> Step:
    source, targets = Run(tensor), [Run(output, to_write=True) for output in outputs]
    check_type(targets, source)
    check_fit([targets[index]], source)
    if any(target.count != source.count for target in targets):
        return _trade([_whole(source)] * len(targets), [*map(_whole, targets)])

    async def step(group: Group) -> None:
        table = np.empty((len(targets), source.count), source.element.dtype)
        await group.all_gather_array(source.typed(source.read()), out=source.typed(table))
        _unstack(table, targets)

    return step


def gather(outputs: Sequence[Any], tensor: Any, root: int) -> Step:
    """`outputs` is empty off the root."""
    source, targets = Run(tensor), [Run(output, to_write=True) for output in outputs]
    check_fit(targets, source)

    async def step(group: Group) -> None:
        table = np.empty((len(targets), source.count), source.element.dtype)
        out = source.typed(table) if targets else None
        await group.gather_array(source.typed(source.read()), root=root, out=out)
        _unstack(table, targets)

    return step


def gather_single(outputs: Sequence[Any], tensor: Any, root: int, size: int) -> Step:
    """`outputs` has one tensor at the root, and none elsewhere."""
    source, targets = Run(tensor), [Run(output, to_write=True) for output in outputs]
    check_fit(targets, source, size)

    async def step(group: Group) -> None:
        blocks = [target.read() for target in targets]
        out = source.typed(blocks[0].reshape(size, source.count)) if blocks else None
        await group.gather_array(source.typed(source.read()), root=root, out=out)
        for target, block in zip(targets, blocks, strict=True):
            target.write_back(block)

    return step


def scatter(output: Any, tensors: Sequence[Any], root: int) -> Step:
    """`tensors` is empty off the root."""
    sources, target = [Run(tensor) for tensor in tensors], Run(output, to_write=True)
    check_fit(sources, target)

    async def step(group: Group) -> None:
        table, block = target.typed(_stack(sources)) if sources else None, target.read()
        await group.scatter_array(table, root=root, out=target.typed(block))
        target.write_back(block)

    return step


def all_to_all(outputs: Sequence[Any], tensors: Sequence[Any], index: int) -> Step:
    sources, targets = [*map(Run, tensors)], [Run(output, to_write=True) for output in outputs]
    check_type(sources + targets, sources[0])
    check_fit([targets[index]], sources[index])
    return _trade([*map(_whole, sources)], [*map(_whole, targets)])


def all_to_all_single(
    output: Any, tensor: Any, output_splits: Sequence[int], splits: Sequence[int], size: int
) -> Step:
    source, target = Run(tensor), Run(output, to_write=True)
    check_type([target], source)
    return _trade(
        _split(source, len(tensor), splits, size), _split(target, len(output), output_splits, size)
    )


def _split(run: Run, rows: int, splits: Sequence[int], size: int) -> list[Share]:
    if not splits:
        if rows % size:
            raise ValueError(f"the {rows} rows of {run} cannot be split evenly among {size} ranks")
        splits = [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(f"{list(splits)} does not split the {rows} rows of {run} in {size}")
    width = run.count // rows if rows else 0
    cuts = itertools.accumulate((split * width for split in splits), initial=0)
    return [(run, start, stop) for start, stop in itertools.pairwise(cuts)]


def _trade(sent: Sequence[Share], wanted: Sequence[Share]) -> Step:
    """As bytes, because no member can tell whether the others' shares are equal."""
    element = sent[0][0].element

    async def step(group: Group) -> None:
        payloads = [run.read(start, stop).view(np.uint8) for run, start, stop in sent]
        parts = await group.all_to_all(payloads, label=element.name)
        for member, (part, (run, start, stop)) in enumerate(zip(parts, wanted, strict=True)):
            if (count := len(part) // element.dtype.itemsize) != stop - start:
                call = Tag("all_to_all", group.id, 0)
                raise LengthMismatch(member, stop - start, count, group.index, call)
            run.write_bytes(part, start)

    return step


def _whole(run: Run) -> Share:
    return run, 0, run.count


def _stack(runs: Sequence[Run]) -> Array:
    return np.stack([run.read() for run in runs])


def _unstack(table: Array, runs: Sequence[Run]) -> None:
    for index, run in enumerate(runs):
        run.write(table[index])
