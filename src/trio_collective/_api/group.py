"""The collectives. Each method checks its arguments, and picks a pattern and an encoding."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat, SupportsIndex, TypeVar, overload

from .._wire.native import DEFAULT_LANE, LANE
from . import patterns, rows
from .arguments import as_int, as_list, as_name
from .objects import Coder
from .reduce import Reduce, gather_ints, reduce_numbers
from .seat import Seat
from .ticks import Ticks


class _Array(Protocol):
    """A numpy array, said so that type checking needs no numpy."""

    @property
    def __array_interface__(self) -> Any: ...
    def __setitem__(self, key: Any, value: Any, /) -> None: ...


if TYPE_CHECKING:
    import typing_extensions

    Buffer = typing_extensions.Buffer | _Array

T = TypeVar("T")
ArrayT = TypeVar("ArrayT", bound=_Array)
Label = int | str | None


class Group:
    """Ranks that make the same calls in the same order. Get one from `Mesh.group` or `.world`.

    `root` is a member index: a position in `ranks`. A `label` must be equal on all members.

    Every call is a checkpoint. One that is cancelled before it has sent or taken anything did
    not happen; cancelled later, it fails the mesh with `Abandoned`. When the mesh fails, a call
    raises `CollectiveErrorGroup`.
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
        """The member index of a global rank, as `root` takes it."""
        if as_int(rank, "rank") not in self.ranks:
            raise ValueError(f"rank {rank} is not in group {self.id!r} of {list(self.ranks)}")
        return self.ranks.index(rank)

    def on_lane(self, name: str) -> Group:
        """This group on another lane, whose calls are independent of all other lanes'.

        Each task that makes calls concurrently needs a lane. "" is the default one.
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
        """Return the root's payload. The other members' is ignored."""
        seat, root = self._seat, self._root(root)
        return await patterns.broadcast(seat, seat.call("broadcast", label, root), root, payload)

    async def all_gather(self, payload: Buffer, *, label: Label = None) -> list[bytes]:
        """Return every member's payload, in member order."""
        seat = self._seat
        return await patterns.all_gather(seat, seat.call("all_gather", label), payload)

    async def gather(
        self, payload: Buffer, *, root: int = 0, label: Label = None
    ) -> list[bytes] | None:
        """Return every member's payload at the root, and None elsewhere."""
        seat, root = self._seat, self._root(root)
        return await patterns.gather(seat, seat.call("gather", label, root), root, payload)

    async def scatter(
        self, payloads: Sequence[Buffer] | None = None, *, root: int = 0, label: Label = None
    ) -> bytes:
        """Return this member's item of the root's `payloads`."""
        seat, root = self._seat, self._root(root)
        return await patterns.scatter(seat, seat.call("scatter", label, root), root, payloads)

    async def all_to_all(self, payloads: Sequence[Buffer], *, label: Label = None) -> list[bytes]:
        """Send `payloads[i]` to member i, and return what each member sent here."""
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
        """Return a copy of the root's value. The other members' is ignored."""
        seat, root = self._seat, self._root(root)
        payload = self._coder.encode(value) if seat.index == root else None
        call = seat.call("broadcast_object", label, root)
        payload = await patterns.broadcast(seat, call, root, payload)
        return self._coder.decode(payload, seat.ranks[root])

    async def all_gather_object(self, value: T, *, label: Label = None) -> list[T]:
        """Return a copy of every member's value, in member order."""
        seat, payload = self._seat, self._coder.encode(value)
        call = seat.call("all_gather_object", label)
        return self._decode_each(await patterns.all_gather(seat, call, payload))

    async def gather_object(
        self, value: T, *, root: int = 0, label: Label = None
    ) -> list[T] | None:
        """Return a copy of every member's value at the root, and None elsewhere."""
        seat, root, payload = self._seat, self._root(root), self._coder.encode(value)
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
        """Return a copy of this member's item of the root's `values`."""
        seat, root = self._seat, self._root(root)
        payloads = self._encode_each(values) if seat.index == root else None
        call = seat.call("scatter_object", label, root)
        payload = await patterns.scatter(seat, call, root, payloads)
        return self._coder.decode(payload, seat.ranks[root])

    async def all_to_all_object(self, values: Sequence[T], *, label: Label = None) -> list[T]:
        """Send `values[i]` to member i, and return what each member sent here."""
        seat, payloads = self._seat, self._encode_each(values)
        call = seat.call("all_to_all_object", label)
        return self._decode_each(await patterns.all_to_all(seat, call, payloads))

    def _encode_each(self, values: object) -> list[bytes]:
        return [self._coder.encode(value) for value in as_list(values, "values", self.size)]

    def _decode_each(self, parts: list[bytes]) -> list[Any]:
        return list(map(self._coder.decode, parts, self._seat.ranks))

    # Numbers

    async def all_gather_i64(
        self, values: Iterable[SupportsIndex], *, label: Label = None
    ) -> list[list[int]]:
        """Return every member's ints, in member order. All must pass the same number of them."""
        return await gather_ints(self._seat, values, label)

    @overload
    async def all_reduce(  # type: ignore[overload-overlap]
        self, values: int, op: Reduce, *, label: Label = None
    ) -> int: ...
    @overload
    async def all_reduce(
        self, values: ArrayT, op: Reduce, *, out: ArrayT | None = None, label: Label = None
    ) -> ArrayT: ...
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
        """Combine the members' numbers, lists or numpy arrays, element by element.

        Python ints must fit 64 bits, and their sum is exact. Arrays follow numpy's arithmetic;
        `out`, which may be `values` itself, takes their result. Floats are combined in member
        order, so every member gets the same bits, and a NaN anywhere gives NaN.
        """
        if type(op) is not Reduce:
            raise TypeError(f"op must be Reduce.MAX, Reduce.MIN or Reduce.SUM, not {op!r}")
        if type(values) is not int and _is_array(values):
            from .arrays import reduce_array

            return await reduce_array(self._seat, values, op._value_, out, label)
        if out is not None:
            raise TypeError(f"out is for numpy arrays, and values is a {type(values).__name__}")
        return await reduce_numbers(self._seat, "all_reduce", values, op._value_, label)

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
        """
        if isinstance(interval, bool) or not isinstance(interval, int | float):
            raise TypeError(f"interval must be a number of seconds, not {interval!r}")
        if not interval >= 0:
            raise ValueError(f"interval must be at least 0 seconds, not {interval!r}")
        self._seat.call("ticks", label)  # a bad label or wire fails here, not in the loop
        return Ticks(self._seat, interval, label)


def _is_array(values: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(values, numpy.ndarray)
