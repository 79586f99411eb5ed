"""The collectives. Each method checks its arguments, and picks a pattern and an encoding."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, SupportsFloat, SupportsIndex, TypeVar, overload

from ..._checks import as_int, as_seconds
from ..wire.native import DEFAULT_LANE, LANE
from . import patterns, rows
from .arguments import Label, as_list, as_name, is_array
from .objects import Coder
from .reduce import Reduce, gather_ints, reduce_int, reduce_numbers, reduce_scatter, reduce_spans
from .seat import Seat
from .ticks import Ticks


class _Array(Protocol):
    """A numpy array, a tensor or another DLPack value, said without importing any."""

    def __dlpack_device__(self) -> Any: ...


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


T = TypeVar("T")
ArrayT = TypeVar("ArrayT", bound=_Array)
Buffer = _Buffer | _Array
Numbers = SupportsFloat | Sequence[SupportsFloat]


class Group:
    """Ranks that make the same calls in the same order. Get one from `Mesh.group` or `.world`.

    `root` is a member index: a position in `ranks`. A `label` must be equal on all members.

    Every call is a checkpoint. One that is cancelled before it has sent or taken anything did
    not happen; cancelled later, it fails the mesh with `Abandoned`. When the mesh fails, a call
    raises `CollectiveErrorGroup`; when another task is using its lane, `trio.BusyResourceError`.

    `TypeError` and `ValueError` come before anything is sent: for a bad `root` or `label`, a
    payload over `Settings.max_payload`, a call that the wire cannot carry, and as each method
    says. The other members then still wait for that call.

    A call borrows its buffers and arrays until it returns. If one is changed meanwhile, members
    may get different values.
    """

    def __init__(self, seat: Seat, coder: Coder, seat_on: Callable[[bytes], Seat]) -> None:
        self._seat, self._coder, self._seat_on = seat, coder, seat_on

    def __repr__(self) -> str:
        lane = f" on lane {self._seat.lane.name!r}" if self._seat.lane.name else ""
        return f"<Group {self.id!r} of ranks {list(self.ranks)}{lane}>"

    @property
    def id(self) -> int | str:
        return self._seat.id

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' global ranks, in member order."""
        return self._seat.ranks

    @property
    def size(self) -> int:
        return self._seat.size

    @property
    def index(self) -> int:
        """This rank's position in `ranks`."""
        return self._seat.index

    def index_of(self, rank: int) -> int:
        """The member index of a global rank, as `root` takes it.

        Raises:
            ValueError: The rank is no member.
        """
        if as_int(rank, "rank") not in self.ranks:
            raise ValueError(f"rank {rank} is not in group {self.id!r} of {list(self.ranks)}")
        return self.ranks.index(rank)

    def on_lane(self, name: str) -> Group:
        """This group on another lane, whose calls are independent of all other lanes'.

        Each task that makes calls concurrently needs a lane. "" is the default one.

        Raises:
            ValueError: The name is too long, or this rank has too many lanes and mailboxes.
        """
        key = LANE + as_name(name, "a lane's name").encode()
        seat = self._seat_on(key if name else DEFAULT_LANE)
        return Group(seat, self._coder, self._seat_on)

    def _root(self, root: int) -> int:
        if type(root) is not int:
            root = as_int(root, "root")
        if not 0 <= root < self._seat.size:
            hint = f"; rank {root} is index {self.index_of(root)}" if root in self.ranks else ""
            raise ValueError(
                f"root {root} is no member index of group {self.id!r}, which has "
                f"{self.size} members{hint}"
            )
        return root

    # Bytes

    async def broadcast(
        self, payload: Buffer | None = None, *, root: int = 0, label: Label = None
    ) -> bytes:
        """Return the root's payload, as bytes. The other members' is ignored, and not filled.

        To fill an array, use `broadcast_array`. If the root's buffer is changed during the call,
        members may get different bytes.

        Raises:
            TypeError: The root's payload is no buffer or array.
        """
        seat, root = self._seat, self._root(root)
        return await patterns.broadcast(seat, seat.call("broadcast", label, root), root, payload)

    async def all_gather(self, payload: Buffer, *, label: Label = None) -> list[bytes]:
        """Return every member's payload, in member order.

        Raises:
            TypeError: The payload is no buffer or array.
        """
        seat = self._seat
        return await patterns.all_gather(seat, seat.call("all_gather", label), payload)

    async def gather(
        self, payload: Buffer, *, root: int = 0, label: Label = None
    ) -> list[bytes] | None:
        """Return every member's payload at the root, and None elsewhere.

        Raises:
            TypeError: The payload is no buffer or array.
        """
        seat, root = self._seat, self._root(root)
        return await patterns.gather(seat, seat.call("gather", label, root), root, payload)

    async def scatter(
        self, payloads: Sequence[Buffer] | None = None, *, root: int = 0, label: Label = None
    ) -> bytes:
        """Return this member's item of the root's `payloads`.

        Raises:
            TypeError: The root's `payloads` is no list of buffers or arrays.
            ValueError: It has not one for each member.
        """
        seat, root = self._seat, self._root(root)
        return await patterns.scatter(seat, seat.call("scatter", label, root), root, payloads)

    async def all_to_all(self, payloads: Sequence[Buffer], *, label: Label = None) -> list[bytes]:
        """Send `payloads[i]` to member i, and return what each member sent here.

        Raises:
            TypeError: `payloads` is no list of buffers or arrays.
            ValueError: It has not one for each member.
        """
        seat = self._seat
        return await patterns.all_to_all(seat, seat.call("all_to_all", label), payloads)

    # Objects. A member's own value passes through the codec too, so that all get equal results.

    @overload
    async def broadcast_object(
        self, value: None = None, *, root: int = 0, label: Label = None
    ) -> Any: ...
    @overload
    async def broadcast_object(
        self, value: T | None, *, root: int = 0, label: Label = None
    ) -> T: ...
    async def broadcast_object(
        self, value: object = None, *, root: int = 0, label: Label = None
    ) -> Any:
        """Return a copy of the root's value. The other members' is ignored.

        Raises:
            TypeError: The codec refuses the root's value.
        """
        seat, root = self._seat, self._root(root)
        payload = self._encode(value) if seat.index == root else None
        call = seat.call("broadcast_object", label, root)
        payload = await patterns.broadcast(seat, call, root, payload)
        return self._coder.decode(payload, seat.ranks[root])

    async def all_gather_object(self, value: T, *, label: Label = None) -> list[T]:
        """Return a copy of every member's value, in member order.

        Raises:
            TypeError: The codec refuses the value.
        """
        seat, payload = self._seat, self._encode(value)
        call = seat.call("all_gather_object", label)
        return self._decode_each(await patterns.all_gather(seat, call, payload))

    async def gather_object(
        self, value: T, *, root: int = 0, label: Label = None
    ) -> list[T] | None:
        """Return a copy of every member's value at the root, and None elsewhere.

        Raises:
            TypeError: The codec refuses the value.
        """
        seat, root, payload = self._seat, self._root(root), self._encode(value)
        parts = await patterns.gather(seat, seat.call("gather_object", label, root), root, payload)
        return None if parts is None else self._decode_each(parts)

    @overload
    async def scatter_object(
        self, values: None = None, *, root: int = 0, label: Label = None
    ) -> Any: ...
    @overload
    async def scatter_object(
        self, values: Sequence[T] | None, *, root: int = 0, label: Label = None
    ) -> T: ...
    async def scatter_object(
        self, values: Sequence[object] | None = None, *, root: int = 0, label: Label = None
    ) -> Any:
        """Return a copy of this member's item of the root's `values`.

        Raises:
            TypeError: The root's `values` is a set or a mapping, or the codec refuses an item.
            ValueError: It has not one item for each member.
        """
        seat, root = self._seat, self._root(root)
        payloads = self._encode_each(values) if seat.index == root else None
        call = seat.call("scatter_object", label, root)
        payload = await patterns.scatter(seat, call, root, payloads)
        return self._coder.decode(payload, seat.ranks[root])

    async def all_to_all_object(self, values: Sequence[T], *, label: Label = None) -> list[T]:
        """Send `values[i]` to member i, and return what each member sent here.

        Raises:
            TypeError: `values` is a set or a mapping, or the codec refuses an item.
            ValueError: It has not one item for each member.
        """
        seat, payloads = self._seat, self._encode_each(values)
        call = seat.call("all_to_all_object", label)
        return self._decode_each(await patterns.all_to_all(seat, call, payloads))

    def _encode(self, value: object) -> bytes:
        try:
            return self._coder.encode(value)
        except Exception as error:
            if self.size > 1:
                _say_others_wait(error)
            raise

    def _encode_each(self, values: object) -> list[bytes]:
        return [self._encode(value) for value in as_list(values, "values", self.size)]

    def _decode_each(self, parts: list[bytes]) -> list[Any]:
        return list(map(self._coder.decode, parts, self._seat.ranks))

    # Arrays. Their modules import numpy, and so are imported on first use.

    async def broadcast_array(
        self, array: ArrayT | None, *, root: int = 0, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT:
        """Return the root's values, in a new array or in `out`, which may be `array`.

        An array is a numpy array, a CPU tensor or another CPU value with DLPack. Every member
        passes the same dtype and shape; off the root, `out` alone will do. A tensor comes back
        as a detached tensor, and all else, subclasses included, as a plain numpy array.

        Raises:
            TypeError: `array` or `out` is no such array.
            ValueError: `out` has another dtype or shape, is read-only, or requires a gradient.
        """
        from . import blocks

        result: ArrayT = await blocks.broadcast(self._seat, array, self._root(root), out, label)
        return result

    async def all_gather_array(
        self, array: ArrayT, *, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT:
        """Return every member's array, stacked in member order: shape `(size, *array.shape)`.

        Raises:
            TypeError, ValueError: As `broadcast_array` does.
        """
        from . import blocks

        result: ArrayT = await blocks.gather(self._seat, array, None, out, label)
        return result

    async def gather_array(
        self, array: ArrayT, *, root: int = 0, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT | None:
        """As `all_gather_array` at the root. Elsewhere, return None and ignore `out`.

        Raises:
            TypeError, ValueError: As `broadcast_array` does.
        """
        from . import blocks

        result: ArrayT | None = await blocks.gather(self._seat, array, self._root(root), out, label)
        return result

    async def scatter_array(
        self, array: ArrayT | None, *, root: int = 0, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT:
        """Return this member's row of the root's array, whose shape is `(size, *shape)`.

        The others pass an array of that dtype and shape, or None and `out`.

        Raises:
            TypeError, ValueError: As `broadcast_array` does, or there is not a row for each member.
        """
        from . import blocks

        result: ArrayT = await blocks.scatter(self._seat, array, self._root(root), out, label)
        return result

    async def all_to_all_array(
        self, array: ArrayT, *, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT:
        """Send `array[i]` to member i, and return the rows sent here, in member order.

        Raises:
            TypeError, ValueError: As `broadcast_array` does, or there is not a row for each member.
        """
        from . import blocks

        result: ArrayT = await blocks.all_to_all(self._seat, array, out, label)
        return result

    # Numbers

    async def all_gather_i64(
        self, values: Iterable[SupportsIndex], *, label: Label = None
    ) -> list[list[int]]:
        """Return every member's ints, in member order. All must pass the same number of them.

        Raises:
            TypeError: `values` is no list of ints.
            ValueError: One does not fit 64 bits.
        """
        return await gather_ints(self._seat, values, label)

    @overload
    async def all_reduce(
        self, values: ArrayT, op: Reduce, *, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT: ...
    @overload
    async def all_reduce(
        self, values: SupportsFloat, op: Literal[Reduce.MEAN], *, label: Label = None
    ) -> float: ...
    @overload
    async def all_reduce(
        self, values: Sequence[float], op: Literal[Reduce.MEAN], *, label: Label = None
    ) -> list[float]: ...
    @overload
    async def all_reduce(
        self, values: Sequence[int], op: Reduce, *, label: Label = None
    ) -> list[int]: ...
    @overload
    async def all_reduce(
        self, values: Sequence[float], op: Reduce, *, label: Label = None
    ) -> list[float]: ...
    @overload
    async def all_reduce(
        self, values: SupportsIndex, op: Reduce, *, label: Label = None
    ) -> int: ...
    @overload
    async def all_reduce(
        self, values: SupportsFloat, op: Reduce, *, label: Label = None
    ) -> float: ...
    async def all_reduce(
        self, values: Any, op: Reduce, *, out: Any = None, label: Label = None
    ) -> Any:
        """Combine the members' numbers, lists or arrays, element by element.

        Python ints must fit 64 bits, and their sum is exact. Arrays are as for `broadcast_array`,
        and follow numpy's arithmetic: ints wrap, and the `SUM` of bools is their `OR`. `out`,
        which may be `values` itself, takes their result. Floats are combined in member order, so
        every member gets the same bits, and a NaN anywhere gives NaN. float16 and bfloat16 are
        combined in float32, and rounded once.

        Raises:
            TypeError: `op` cannot combine such values, or there is `out` but no array.
            ValueError: An int does not fit 64 bits, or `out` cannot take the result.
            OverflowError: A `PRODUCT` of Python ints does not fit 64 bits. Every member raises
                this, and the mesh stays usable.
        """
        if type(values) is int and values.bit_length() < 64 and type(op) is Reduce and out is None:
            return await reduce_int(self._seat, "all_reduce", values, op._value_, label)
        if _reduces_array(values, op, out):
            from . import arrays

            return await arrays.all_reduce(self._seat, values, op._value_, out, label)
        return await reduce_numbers(self._seat, "all_reduce", values, op._value_, label)

    @overload
    async def reduce(
        self,
        values: ArrayT,
        op: Reduce,
        *,
        root: int = 0,
        out: ArrayT | None = None,
        label: Label = None,
    ) -> ArrayT | None: ...
    @overload
    async def reduce(
        self, values: Numbers, op: Reduce, *, root: int = 0, label: Label = None
    ) -> Any: ...
    async def reduce(
        self, values: Any, op: Reduce, *, root: int = 0, out: Any = None, label: Label = None
    ) -> Any:
        """As `all_reduce` at the root. Elsewhere, return None and ignore `out`.

        Raises:
            TypeError, ValueError, OverflowError: As `all_reduce` does.
        """
        root, spans = self._root(root), [0] * self.size
        spans[root] = self.size
        return await self._reduce_spans("reduce", values, op, root, spans, out, label)

    @overload
    async def reduce_scatter(
        self, values: ArrayT, op: Reduce, *, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT: ...
    @overload
    async def reduce_scatter(
        self, values: Sequence[Numbers], op: Reduce, *, label: Label = None
    ) -> Any: ...
    async def reduce_scatter(
        self, values: Any, op: Reduce, *, out: Any = None, label: Label = None
    ) -> Any:
        """Return this member's row of what `all_reduce` would.

        `values` is an array of shape `(size, *shape)`, or a number or a list for each member.

        Raises:
            TypeError, ValueError, OverflowError: As `all_reduce` does, or there is not a row for
                each member.
        """
        if _reduces_array(values, op, out):
            from . import arrays

            return await arrays.reduce_scatter(self._seat, values, op._value_, out, label)
        return await reduce_scatter(self._seat, values, op._value_, label)

    @overload
    async def scan(
        self,
        values: ArrayT,
        op: Reduce,
        *,
        exclusive: Literal[False] = False,
        out: ArrayT | None = None,
        label: Label = None,
    ) -> ArrayT: ...
    @overload
    async def scan(
        self,
        values: ArrayT,
        op: Reduce,
        *,
        exclusive: bool,
        out: ArrayT | None = None,
        label: Label = None,
    ) -> ArrayT | None: ...
    @overload
    async def scan(
        self, values: Numbers, op: Reduce, *, exclusive: bool = False, label: Label = None
    ) -> Any: ...
    async def scan(
        self,
        values: Any,
        op: Reduce,
        *,
        exclusive: bool = False,
        out: Any = None,
        label: Label = None,
    ) -> Any:
        """As `all_reduce` over members 0 to this one.

        If `exclusive`, that is up to the one before; member 0 then gets None, and ignores `out`.

        Raises:
            TypeError, ValueError, OverflowError: As `all_reduce` does.
        """
        kind, first = ("exclusive_scan", 0) if exclusive else ("scan", 1)
        spans = range(first, first + self.size)
        return await self._reduce_spans(kind, values, op, None, spans, out, label)

    async def _reduce_spans(
        self,
        kind: str,
        values: Any,
        op: Reduce,
        root: int | None,
        spans: patterns.Spans,
        out: Any,
        label: Label,
    ) -> Any:
        seat = self._seat
        if _reduces_array(values, op, out):
            from . import arrays

            return await arrays.reduce_spans(
                seat, kind, values, op._value_, root, spans, out, label
            )
        return await reduce_spans(seat, kind, values, op._value_, root, spans, label)

    # Keeping in step

    async def barrier(self, *, label: Label = None) -> None:
        """Return once every member has called this."""
        seat = self._seat
        call = seat.call("barrier", label)
        if rows.suits_tree(seat, b""):
            await rows.over_tree(seat, call, b"", bytes, 0)
        else:
            await rows.in_one_hop(seat, call, b"")

    def ticks(self, interval: float = 0, *, label: Label = None) -> AsyncIterator[int]:
        """Count rounds 0, 1, 2, ..., at most one every `interval` seconds.

        Each round is a collective. After any rank's `Mesh.request_stop`, the loop ends on the
        same round on every member, without waiting out the interval.

        Raises:
            TypeError, ValueError: `interval` is no number of seconds, or is negative.
        """
        interval = as_seconds(interval, "interval", zero=True)
        self._seat.call("ticks", label)  # a bad label or wire fails here, not in the loop
        return Ticks(self._seat, interval, label)


def _reduces_array(values: object, op: object, out: object) -> bool:
    """Check what all reductions take, and say whether this one is of an array."""
    if type(op) is not Reduce:
        raise TypeError(f"op must be a member of Reduce, such as Reduce.SUM, not {op!r}")
    if is_array(values):
        return True
    if out is not None:
        raise TypeError(
            f"out is for numpy arrays and tensors, and values is {type(values).__name__}"
        )
    return False


def _say_others_wait(error: Exception) -> None:
    warning = "nothing was sent, and the other members still wait for this call"
    if type(error) in (TypeError, ValueError):
        # In the message, because whoever catches this and logs it would not show a note.
        error.args = (f"{error}; {warning}",)
    else:
        error.add_note(warning)
