"""torch's collectives in terms of a `Group`'s.

Each public function takes a call's output tensors, its input tensors and then its other arguments.
It checks them at once, on the caller's thread, and returns the call's step. A refused call thus
never reaches the mesh, and uses up no place in the order, as torch's users expect. The functions'
names are what torch's profiler shows, so they follow gloo's.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
import torch
from torch.distributed import ReduceOp

from .._codecs.views import Array
from .._core import Group, LengthMismatch, Reduce, Tag
from ._tensors import Flat, Step, Tensors, check_fit, check_type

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

    def __init__(self, op: Any, like: Flat) -> None:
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


def _in_turn(steps: Sequence[Step]) -> Step:
    async def step(group: Group) -> None:
        for part in steps:
            await part(group)

    return steps[0] if len(steps) == 1 else step


def barrier(outputs: Tensors, inputs: Tensors) -> Step:
    return Group.barrier


def broadcast(outputs: Tensors, inputs: Tensors, root: int) -> Step:
    flat = Flat(inputs[0])

    async def step(group: Group) -> None:
        array = flat.typed(flat.array)
        await group.broadcast_array(array, root=root, out=array)

    return step


def all_reduce(outputs: Tensors, inputs: Tensors, op: Any) -> Step:
    if inputs[0].is_sparse:
        return _all_reduce_sparse(inputs[0], op)
    flat = Flat(inputs[0])
    reduction = _Reduction(op, flat)

    async def step(group: Group) -> None:
        values, out = reduction.operand(flat.array), flat.typed(flat.array)
        await group.all_reduce(values, reduction.operator, out=out)

    return step


def all_reduce_coalesced(outputs: Tensors, inputs: Tensors, op: Any) -> Step:
    if not inputs:
        raise ValueError("all_reduce needs at least one tensor")
    neighbours = itertools.groupby(map(Flat, inputs), lambda flat: flat.dtype)
    return _in_turn([_all_reduce_joined([*alike], op) for _, alike in neighbours])


def _all_reduce_joined(flats: Sequence[Flat], op: Any) -> Step:
    reduction = _Reduction(op, flats[0])

    async def step(group: Group) -> None:
        joined = np.concatenate([flat.array for flat in flats])
        out = flats[0].typed(joined)
        await group.all_reduce(reduction.operand(joined), reduction.operator, out=out)
        _deal_out(joined, flats)

    return step


def _all_reduce_sparse(tensor: Any, op: Any) -> Step:
    """DDP needs this for sparse embeddings. Every member gets, and adds up, all the entries."""
    if getattr(op, "op", op) != ReduceOp.SUM:
        raise TypeError("sparse tensors can be reduced only by ReduceOp.SUM")
    own = tensor.detach().coalesce()
    indices, values = Flat(own.indices().contiguous()), Flat(own.values().contiguous())
    shape, depth = own.shape, own.sparse_dim()
    label = f"sparse_dim {depth} of {values.element.name}{list(shape)}"

    async def step(group: Group) -> None:
        all_indices = await group.all_gather(indices.array, label=label)
        all_values = await group.all_gather(values.array.view(np.uint8), label=label)
        places = [np.frombuffer(part, np.int64).reshape(depth, -1) for part in all_indices]
        where = torch.from_numpy(np.concatenate(places, axis=1))
        what = np.concatenate([np.frombuffer(part, values.array.dtype) for part in all_values])
        entries = torch.as_tensor(values.typed(what)).view(where.shape[1], *shape[depth:])
        total = torch.sparse_coo_tensor(where, entries, shape, check_invariants=True).coalesce()
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total)

    return step


def reduce(outputs: Tensors, inputs: Tensors, op: Any, root: int) -> Step:
    source, target = Flat(inputs[0]), Flat(outputs[0])
    reduction = _Reduction(op, source)

    async def step(group: Group) -> None:
        out = target.typed(target.array) if group.index == root else None
        await group.reduce(reduction.operand(source.array), reduction.operator, root=root, out=out)

    return step


def reduce_scatter(outputs: Tensors, inputs: Tensors, op: Any, index: int) -> Step:
    sources, target = [*map(Flat, inputs)], Flat(outputs[0])
    check_type(sources, target)
    check_fit([sources[index]], target)
    if all(source.count == target.count for source in sources):
        return _reduce_scatter(lambda: _stack(sources), target, op)
    return _in_turn([reduce(outputs, [share], op, root) for root, share in enumerate(inputs)])


def reduce_scatter_single(outputs: Tensors, inputs: Tensors, op: Any, size: int) -> Step:
    def one(source: Flat, target: Flat) -> Step:
        check_fit([source], target, size)
        return _reduce_scatter(lambda: source.array.reshape(size, target.count), target, op)

    return _in_turn([one(Flat(i), Flat(o)) for i, o in zip(inputs, outputs, strict=True)])


def _reduce_scatter(read_table: Callable[[], Array], target: Flat, op: Any) -> Step:
    reduction = _Reduction(op, target)

    async def step(group: Group) -> None:
        values, out = reduction.operand(read_table()), target.typed(target.array)
        await group.reduce_scatter(values, reduction.operator, out=out)

    return step


def all_gather(outputs: Tensors, inputs: Tensors, index: int) -> Step:
    """`outputs` has room for all the inputs of the first member, then of the second, and so on."""

    def one(source: Flat, targets: list[Flat]) -> Step:
        check_type(targets, source)
        check_fit([targets[index]], source)
        if any(target.count != source.count for target in targets):
            return _trade([source.array] * len(targets), [t.array for t in targets], source)

        async def step(group: Group) -> None:
            table = np.empty((len(targets), source.count), source.array.dtype)
            await group.all_gather_array(source.typed(source.array), out=source.typed(table))
            _deal_out(table, targets)

        return step

    flats = [*map(Flat, outputs)]
    return _in_turn([one(Flat(tensor), flats[n :: len(inputs)]) for n, tensor in enumerate(inputs)])


def all_gather_single(outputs: Tensors, inputs: Tensors, size: int) -> Step:
    def one(source: Flat, target: Flat) -> Step:
        check_fit([target], source, size)

        async def step(group: Group) -> None:
            table = source.typed(target.array.reshape(size, source.count))
            await group.all_gather_array(source.typed(source.array), out=table)

        return step

    return _in_turn([one(Flat(i), Flat(o)) for i, o in zip(inputs, outputs, strict=True)])


def gather(outputs: Tensors, inputs: Tensors, root: int, size: int) -> Step:
    """At the root, `outputs` has a tensor for each member or one for all. Elsewhere it is empty."""
    source, targets = Flat(inputs[0]), [*map(Flat, outputs)]
    check_fit(targets, source, size if len(targets) == 1 else 1)

    async def step(group: Group) -> None:
        table = np.empty((size if targets else 0, source.count), source.array.dtype)
        out = source.typed(table) if targets else None
        await group.gather_array(source.typed(source.array), root=root, out=out)
        _deal_out(table, targets)

    return step


def scatter(outputs: Tensors, inputs: Tensors, root: int) -> Step:
    """`inputs` is empty on every member but the root."""
    sources, target = [*map(Flat, inputs)], Flat(outputs[0])
    check_fit(sources, target)

    async def step(group: Group) -> None:
        table = target.typed(_stack(sources)) if sources else None
        await group.scatter_array(table, root=root, out=target.typed(target.array))

    return step


def all_to_all(outputs: Tensors, inputs: Tensors, index: int) -> Step:
    sources, targets = [*map(Flat, inputs)], [*map(Flat, outputs)]
    check_type(sources + targets, sources[0])
    check_fit([targets[index]], sources[index])
    return _trade([s.array for s in sources], [t.array for t in targets], sources[0])


def all_to_all_single(
    outputs: Tensors,
    inputs: Tensors,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
    size: int,
) -> Step:
    source, target = Flat(inputs[0]), Flat(outputs[0])
    check_type([target], source)
    sent = _split(source, len(inputs[0]), input_splits, size)
    return _trade(sent, _split(target, len(outputs[0]), output_splits, size), source)


def _split(flat: Flat, rows: int, splits: Sequence[int], size: int) -> list[Array]:
    if not splits:
        if rows % size:
            raise ValueError(f"the {rows} rows of {flat} cannot be split evenly among {size} ranks")
        splits = [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(f"{list(splits)} does not split the {rows} rows of {flat} in {size}")
    width = flat.count // rows if rows else 0
    cuts = itertools.accumulate((split * width for split in splits), initial=0)
    return [flat.array[start:stop] for start, stop in itertools.pairwise(cuts)]


def _trade(sent: Sequence[Array], wanted: Sequence[Array], like: Flat) -> Step:
    """Shares go as bytes, because no member can tell whether those of the others are equal."""

    async def step(group: Group) -> None:
        payloads = [share.view(np.uint8) for share in sent]
        parts = await group.all_to_all(payloads, label=like.element.name)
        for member, (part, share) in enumerate(zip(parts, wanted, strict=True)):
            found = np.frombuffer(part, share.dtype)
            if len(found) != len(share):
                call = Tag("all_to_all", group.id, 0)
                raise LengthMismatch(member, len(share), len(found), group.index, call)
            share[:] = found

    return step


def _stack(flats: Sequence[Flat]) -> Array:
    return np.stack([flat.array for flat in flats])


def _deal_out(array: Array, flats: Sequence[Flat]) -> None:
    """Fill each of `flats` in turn with the next elements of `array`."""
    rest = array.reshape(-1)
    for flat in flats:
        flat.array[:], rest = rest[: flat.count], rest[flat.count :]
