"""The collectives. Each method opens a call, and picks a pattern and an encoding for it.

Every argument is checked inside `with call:`, so that a refused call still uses up its place. The
modules for arrays need numpy, and so are imported only when an array turns up.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, SupportsFloat, SupportsIndex, TypeVar, overload

import trio

from ..._checks import Duration, as_int, as_seconds
from ..engine.call import Call
from ..wire.native import DEFAULT_LANE, LANE
from . import patterns, rows, scalars
from .arguments import Label, as_key, as_list, as_name, is_array
from .objects import Coder
from .reduce import Reduce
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
    """Ranks that make the same calls in the same order.

    Get one from `Mesh.world` or `Mesh.group`. What follows holds for every collective.

    Lists are in member order, and `root` is a member index, that is, a position in `ranks`. A
    `label` is an int or a string that must be equal on all members, so that two calls which look
    alike cannot be taken for each other. A step's number makes a good label.

    Every call is a checkpoint. One that is cancelled before it has sent or taken anything did not
    happen. Cancelled later, it fails the mesh with `Abandoned`. When the mesh fails, a call raises
    `CollectiveErrorGroup`. When another task is using its lane, it raises
    `trio.BusyResourceError`, and did not happen.

    A call with a bad argument is *refused*: it raises, usually `TypeError` or `ValueError`, before
    anything is sent. That goes for a bad `root` or `label`, a payload over `Settings.max_payload`,
    and the cases that each method lists. A refused call still uses up its place in the order. If
    every member refused it, the mesh goes on; if only some did, the next call is a `Desync`. The
    exception is a call with an int `label` that differs from that of the last call to the same
    method. It keeps its place, and the next call that looks alike and has that label is taken for
    its second try.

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
        """The id that was given to `Mesh.group`. The world's is 0."""
        return self._seat.id

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' global ranks, in member order."""
        return self._seat.ranks

    @property
    def size(self) -> int:
        """The number of members."""
        return self._seat.size

    @property
    def index(self) -> int:
        """This rank's position in `ranks`."""
        return self._seat.index

    def index_of(self, rank: int) -> int:
        """The member index of a global rank, as `root` takes it.

        Raises:
            ValueError: The rank is not a member.
        """
        if as_int(rank, "rank") not in self.ranks:
            raise ValueError(f"rank {rank} is not in group {self.id!r} of {list(self.ranks)}")
        return self.ranks.index(rank)

    def on_lane(self, name: str) -> Group:
        """This group on another lane, whose calls are independent of all other lanes'.

        Each task that makes calls concurrently needs a lane. The default lane's name is `""`.
        Lanes belong to the mesh, so two groups that use one name share a lane. This sends nothing.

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
        """Return the root's payload, as bytes.

        A payload is any buffer, array or CPU tensor. What the other members pass is ignored, and
        is not filled: to fill an array, use `broadcast_array`. They may wait under a deadline,
        since a call that has taken nothing when it is cancelled did not happen.

        Raises:
            TypeError: The root's payload is not a buffer or an array.
        """
        with self._seat.call("broadcast", label) as call:
            call.describe(root := self._root(root))
            return await patterns.broadcast(self._seat, call, root, payload)

    async def all_gather(self, payload: Buffer, *, label: Label = None) -> list[bytes]:
        """Return every member's payload, in member order. Their lengths may differ.

        Raises:
            TypeError: The payload is not a buffer or an array.
        """
        with self._seat.call("all_gather", label) as call:
            return await patterns.all_gather(self._seat, call, payload)

    async def gather(
        self, payload: Buffer, *, root: int = 0, label: Label = None
    ) -> list[bytes] | None:
        """Return every member's payload at the root, and None elsewhere.

        Raises:
            TypeError: The payload is not a buffer or an array.
        """
        with self._seat.call("gather", label) as call:
            call.describe(root := self._root(root))
            return await patterns.gather(self._seat, call, root, payload)

    async def scatter(
        self, payloads: Sequence[Buffer] | None = None, *, root: int = 0, label: Label = None
    ) -> bytes:
        """Return this member's item of the root's `payloads`.

        Raises:
            TypeError: The root's `payloads` is not a list of buffers or arrays.
            ValueError: It does not have one item for each member.
        """
        with self._seat.call("scatter", label) as call:
            call.describe(root := self._root(root))
            return await patterns.scatter(self._seat, call, root, payloads)

    async def all_to_all(self, payloads: Sequence[Buffer], *, label: Label = None) -> list[bytes]:
        """Send `payloads[i]` to member i, and return what each member sent here.

        Raises:
            TypeError: `payloads` is not a list of buffers or arrays.
            ValueError: It does not have one item for each member.
        """
        with self._seat.call("all_to_all", label) as call:
            return await patterns.all_to_all(self._seat, call, payloads)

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
        """Return a copy of the root's value. What the other members pass is ignored.

        In every `_object` call, values come back as copies made by the codec, a member's own
        included. A type checker takes the result's type from the argument, but nothing checks it
        at run time. A value that a member cannot decode fails the mesh with `DecodeError`.

        Raises:
            TypeError: The codec refuses the root's value.
        """
        seat = self._seat
        with seat.call("broadcast_object", label) as call:
            call.describe(root := self._root(root))
            payload = self._coder.encode(value) if seat.index == root else None
            payload = await patterns.broadcast(seat, call, root, payload)
        return self._coder.decode(payload, seat.ranks[root])

    async def all_gather_object(self, value: T, *, label: Label = None) -> list[T]:
        """Return a copy of every member's value, in member order.

        Raises:
            TypeError: The codec refuses the value.
        """
        with self._seat.call("all_gather_object", label) as call:
            parts = await patterns.all_gather(self._seat, call, self._coder.encode(value))
        return self._decode_each(parts)

    async def gather_object(
        self, value: T, *, root: int = 0, label: Label = None
    ) -> list[T] | None:
        """Return a copy of every member's value at the root, and None elsewhere.

        Raises:
            TypeError: The codec refuses the value.
        """
        with self._seat.call("gather_object", label) as call:
            call.describe(root := self._root(root))
            parts = await patterns.gather(self._seat, call, root, self._coder.encode(value))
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
            ValueError: It does not have one item for each member.
        """
        seat = self._seat
        with seat.call("scatter_object", label) as call:
            call.describe(root := self._root(root))
            payloads = self._encode_each(values) if seat.index == root else None
            payload = await patterns.scatter(seat, call, root, payloads)
        return self._coder.decode(payload, seat.ranks[root])

    async def all_to_all_object(self, values: Sequence[T], *, label: Label = None) -> list[T]:
        """Send `values[i]` to member i, and return what each member sent here.

        Raises:
            TypeError: `values` is a set or a mapping, or the codec refuses an item.
            ValueError: It does not have one item for each member.
        """
        with self._seat.call("all_to_all_object", label) as call:
            parts = await patterns.all_to_all(self._seat, call, self._encode_each(values))
        return self._decode_each(parts)

    def _encode_each(self, values: object) -> list[bytes]:
        return [self._coder.encode(value) for value in as_list(values, "values", self.size)]

    def _decode_each(self, parts: list[bytes]) -> list[Any]:
        return list(map(self._coder.decode, parts, self._seat.ranks))

    # Arrays

    async def broadcast_array(
        self, array: ArrayT | None, *, root: int = 0, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT:
        """Return the root's values, in a new array or in `out`, which may be `array`.

        An array is a numpy array, a CPU tensor or another CPU value with DLPack. Every member
        passes the same dtype and shape; off the root, `out` alone will do. A tensor comes back
        as a detached tensor, and all else, subclasses included, as a plain numpy array.

        Raises:
            TypeError: `array` or `out` is not such an array.
            ValueError: `out` has another dtype or shape, is read-only, or requires a gradient.
        """
        with self._seat.call("broadcast_array", label) as call:
            result: ArrayT = await _load("blocks").broadcast(
                self._seat, call, array, self._root(root), out
            )
        return result

    async def all_gather_array(
        self, array: ArrayT, *, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT:
        """Return every member's array, stacked in member order: shape `(size, *array.shape)`.

        Raises:
            TypeError: As for `broadcast_array`.
            ValueError: As for `broadcast_array`.
        """
        with self._seat.call("all_gather_array", label) as call:
            result: ArrayT = await _load("blocks").gather(self._seat, call, array, None, out)
        return result

    async def gather_array(
        self, array: ArrayT, *, root: int = 0, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT | None:
        """Return every member's array at the root, stacked as by `all_gather_array`.

        Every other member gets None, and its `out` is ignored.

        Raises:
            TypeError: As for `broadcast_array`.
            ValueError: As for `broadcast_array`.
        """
        with self._seat.call("gather_array", label) as call:
            result: ArrayT | None = await _load("blocks").gather(
                self._seat, call, array, self._root(root), out
            )
        return result

    async def scatter_array(
        self, array: ArrayT | None, *, root: int = 0, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT:
        """Return this member's row of the root's array, whose shape is `(size, *shape)`.

        The others pass an array of that dtype and shape, or None and `out`.

        Raises:
            TypeError: As for `broadcast_array`.
            ValueError: As for `broadcast_array`, or there is not a row for each member.
        """
        with self._seat.call("scatter_array", label) as call:
            result: ArrayT = await _load("blocks").scatter(
                self._seat, call, array, self._root(root), out
            )
        return result

    async def all_to_all_array(
        self, array: ArrayT, *, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT:
        """Send `array[i]` to member i, and return the rows sent here, in member order.

        Raises:
            TypeError: As for `broadcast_array`.
            ValueError: As for `broadcast_array`, or there is not a row for each member.
        """
        with self._seat.call("all_to_all_array", label) as call:
            result: ArrayT = await _load("blocks").all_to_all(self._seat, call, array, out)
        return result

    # Numbers

    async def all_gather_i64(
        self, values: Iterable[SupportsIndex], *, label: Label = None
    ) -> list[list[int]]:
        """Return every member's ints, in member order. All must pass the same number of them.

        Raises:
            TypeError: `values` is not a list of ints.
            ValueError: One does not fit 64 bits.
        """
        with self._seat.call("all_gather_i64", label) as call:
            return await scalars.all_gather_ints(self._seat, call, values)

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

        A number gives a number, and a flat list, tuple or range gives a list. Python ints must fit
        64 bits, and their sum is exact. One float, on any member, makes all the values floats.
        numpy's scalars and bools count as Python's numbers.

        An array is as for `broadcast_array`, and gives an array of its dtype and shape, or fills
        `out`, which may be `values` itself. Arrays follow numpy's arithmetic, in which ints wrap.
        float16 and bfloat16 are combined in float32, and rounded once.

        Floats are combined in member order, so every member gets the same bits, and a NaN
        anywhere gives NaN. If the members pass different numbers of values, the mesh fails with
        `LengthMismatch`; for any other difference, such as a list against an array, with `Desync`.

        Raises:
            TypeError: `op` cannot combine such values, or there is `out` but no array.
            ValueError: An int does not fit 64 bits, or `out` cannot take the result. Or an int
                has to become a float, and no float can hold it. If it was another member's float
                that required this, the call has been made: each member whose result would be
                wrong raises, and the mesh stays usable.
            OverflowError: A `PRODUCT` of Python ints does not fit 64 bits. Every member raises
                this, and the mesh stays usable.
        """
        with self._seat.call("all_reduce", label) as call:
            if _reduces_array(values, op, out):
                return await _load("arrays").all_reduce(self._seat, call, values, op._value_, out)
            return await scalars.all_reduce(self._seat, call, values, op._value_)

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
        """Return the reduced values on the root, and None on every other member.

        Values are combined as by `all_reduce`. Only the root's `out` is used.

        It raises the same errors as `all_reduce`.
        """
        with self._seat.call("reduce", label) as call:
            root, spans = self._root(root), [0] * self.size
            spans[root] = self.size
            return await self._reduce_spans(call, values, op, root, spans, out)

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
        """Combine the members' values as `all_reduce` does, and return this member's row.

        `values` is an array of shape `(size, *shape)`, or a number or a list for each member.

        It raises the same errors as `all_reduce`, and `ValueError` unless there is a row for each
        member.
        """
        with self._seat.call("reduce_scatter", label) as call:
            if _reduces_array(values, op, out):
                return await _load("arrays").reduce_scatter(
                    self._seat, call, values, op._value_, out
                )
            return await scalars.reduce_scatter(self._seat, call, values, op._value_)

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
        """Combine the values of members 0 to this one, as `all_reduce` combines them all.

        With `exclusive`, this member's own values are left out. Member 0 then gets None, and its
        `out` is ignored.

        It raises the same errors as `all_reduce`.
        """
        kind, first = ("exclusive_scan", 0) if exclusive else ("scan", 1)
        with self._seat.call(kind, label) as call:
            spans = range(first, first + self.size)
            return await self._reduce_spans(call, values, op, None, spans, out)

    async def _reduce_spans(
        self, call: Call, values: Any, op: Reduce, root: int | None, spans: rows.Spans, out: Any
    ) -> Any:
        if _reduces_array(values, op, out):
            return await _load("arrays").reduce_spans(
                self._seat, call, values, op._value_, root, spans, out
            )
        return await scalars.reduce_spans(self._seat, call, values, op._value_, root, spans)

    # Keeping in step

    async def barrier(self, *, label: Label = None) -> None:
        """Return once every member has called this."""
        seat = self._seat
        with seat.call("barrier", label) as call:
            if seat.longest_tree_row >= 0:
                await rows.over_tree(seat, call, b"", bytes, 0)
            else:
                await rows.in_one_hop(seat, call, b"")

    def ticks(self, interval: Duration = 0, *, label: Label = None) -> AsyncIterator[int]:
        """Count rounds 0, 1, 2, ..., at most one every `interval` seconds.

        Each round is a collective. After any rank's `Mesh.request_stop`, the loop ends on the
        same round on every member, without waiting out the interval. Stop the loop in that way,
        since cancelling it in the middle of a round fails the mesh with `Abandoned`.

        Raises:
            TypeError: `interval` is not a number of seconds.
            ValueError: `interval` is negative, or the wire is `Wire.TS_COLLECTIVE`.
        """
        seconds = as_seconds(interval, "interval", zero=True)
        # A bad label, or a wire that cannot carry ticks, is reported here and not in the loop.
        label = None if label is None else as_key(label, "label")
        self._seat.call("ticks", label)
        return Ticks(self._seat, seconds, label)


def skip_call(group: Group, kind: str, label: Any) -> None:
    """Count a call that a front end has refused, as if the method named `kind` had refused it.

    Call this in the mesh's event loop, when that call's turn on its lane has come.
    """
    refusals = (TypeError, ValueError, trio.BusyResourceError)
    with contextlib.suppress(*refusals), group._seat.call(kind, label):
        raise ValueError("the call was skipped")


@functools.cache
def _load(name: str) -> Any:
    """One of the modules that need numpy. An import statement would slow every small call."""
    return importlib.import_module(f".{name}", __package__)


def _reduces_array(values: object, op: object, out: object) -> bool:
    """Check the arguments that all reductions take, and say whether `values` is an array."""
    if type(op) is not Reduce:
        raise TypeError(f"op must be a member of Reduce, such as Reduce.SUM, not {op!r}")
    if is_array(values):
        return True
    if out is not None:
        raise TypeError(
            f"out is for numpy arrays and tensors, and values is {type(values).__name__}"
        )
    return False
