"""Reductions of numpy arrays. This module is imported only when an array turns up.

Every algorithm combines the members' values in member order, so all give the same bits.
"""

import itertools
import sys
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from .._engine.call import Call
from . import rows
from .arguments import check_size
from .seat import Seat

Array = np.ndarray[Any, np.dtype[Any]]

_UFUNCS: Final[dict[str, np.ufunc]] = {"MAX": np.maximum, "MIN": np.minimum, "SUM": np.add}
#: Arrays with more bytes than this are reduced in shares.
SHARES_ABOVE: Final = 2**16
#: With two members shares save no traffic, only memory and time between checkpoints.
PAIR_SHARES_ABOVE: Final = 2**20
#: Bytes of one share in one round: small enough to be combined while it is still in cache.
_SHARE: Final = 2**20
#: A peer's last two shares are kept for reuse, which in a larger group would add up.
_RECYCLE_UP_TO_MEMBERS: Final = 16


async def reduce_array(
    seat: Seat, values: Array, op: str, out: Any, label: int | str | None
) -> Array:
    _check(values, out)
    check_size(values.nbytes, seat.max_payload)
    dtype = values.dtype.newbyteorder("<")
    call = seat.call("all_reduce", label, None, op, _name(dtype), values.shape)
    flat = np.ascontiguousarray(values, dtype).reshape(-1)
    result: Array = np.empty(values.shape, values.dtype) if out is None else out
    direct = result.flags.c_contiguous and result.dtype == dtype
    target = np.asarray(result).reshape(-1) if direct else np.empty_like(flat)

    if values.nbytes > (SHARES_ABOVE if seat.size > 2 else PAIR_SHARES_ABOVE):
        if np.may_share_memory(flat, target) and flat.ctypes.data != target.ctypes.data:
            flat = flat.copy()
        await _in_shares(seat, call, flat, target, _UFUNCS[op])
    else:
        await _whole(seat, call, flat.tobytes(), target, _UFUNCS[op])
    if not direct:
        result[...] = target.reshape(values.shape)
    return result


def _check(values: Array, out: Any) -> None:
    if values.dtype.kind not in "biufc":
        raise TypeError(f"cannot reduce an array of {values.dtype}, which is not numeric")
    masked = sys.modules.get("numpy.ma")
    if masked is not None and any(isinstance(a, masked.MaskedArray) for a in (values, out)):
        raise TypeError("cannot reduce a MaskedArray, whose mask would be lost; use .filled()")
    if out is None:
        return
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a numpy array, not {type(out).__name__}")
    if out.shape != values.shape or out.dtype.newbyteorder("<") != values.dtype.newbyteorder("<"):
        raise ValueError(
            f"out is {out.dtype.name}{list(out.shape)}, "
            f"but values is {values.dtype.name}{list(values.shape)}"
        )
    if not out.flags.writeable:
        raise ValueError("out is read-only")


def _name(dtype: np.dtype[Any]) -> str:
    # Apart from Python's numbers, because their arithmetic differs: numpy's ints wrap.
    name = f"numpy.{dtype.name}"
    if dtype.char in "gG":
        # x86 and Arm give this one name to different formats.
        name += f"/{np.finfo(dtype).nmant}"
    return name


def _fold(ufunc: np.ufunc, operands: Sequence[Array], target: Array) -> None:
    # Overflow is the caller's arithmetic, and a warning turned error would end the call.
    with np.errstate(all="ignore"):
        if len(operands) == 1:
            target[...] = operands[0]
            return
        ufunc(operands[0], operands[1], out=target)
        for operand in operands[2:]:
            ufunc(target, operand, out=target)


async def _whole(seat: Seat, call: Call, row: bytes, target: Array, ufunc: np.ufunc) -> None:
    def fold_rows(joined: bytes) -> Array:
        table = np.frombuffer(joined, target.dtype).reshape(seat.size, len(target))
        _fold(ufunc, list(table), target)
        return target

    if rows.suits_tree(seat, row):
        result = await rows.over_tree(seat, call, row, lambda r: fold_rows(r).tobytes(), len(row))
        target[...] = np.frombuffer(result, target.dtype)
    else:
        fold_rows(await rows.in_one_hop(seat, call, row))


async def _in_shares(seat: Seat, call: Call, flat: Array, target: Array, ufunc: np.ufunc) -> None:
    """Block by block: each member combines one share, and sends that to all the others."""
    block = _SHARE // flat.itemsize * seat.size
    in_place = np.may_share_memory(flat, target)
    with call:
        for start in range(0, len(flat), block):
            length = min(block, len(flat) - start)
            cuts = [start + length * member // seat.size for member in range(seat.size + 1)]
            shares = list(itertools.starmap(slice, itertools.pairwise(cuts)))
            mine = shares[seat.index]

            sends = [(_bytes_of(flat[shares[i]]), (c,)) for i, c in seat.channels.items()]
            parts = await call.exchange(sends, seat.others)
            seat.check_lengths(call, parts, seat.others, flat[mine].nbytes)
            # From the third operand on, `target` has been overwritten before ours is read.
            own = flat[mine].copy() if in_place and seat.index > 1 else flat[mine]
            operands = [
                own if rank == seat.rank else np.frombuffer(parts[rank], flat.dtype)
                for rank in seat.ranks
            ]
            _fold(ufunc, operands, target[mine])
            del operands
            _recycle(seat, parts)

            parts = await call.exchange(((_bytes_of(target[mine]), seat.others),), seat.others)
            for index, channel in seat.channels.items():
                seat.check_lengths(call, parts, (channel,), target[shares[index]].nbytes)
                target[shares[index]] = np.frombuffer(parts[channel.rank], flat.dtype)
            _recycle(seat, parts)


def _recycle(seat: Seat, parts: dict[int, bytes]) -> None:
    """Fresh memory for each share would cost more than combining it."""
    if seat.size > _RECYCLE_UP_TO_MEMBERS:
        return
    while parts:
        rank, payload = parts.popitem()
        seat.engine.peers[rank].decoder.recycle(payload)


def _bytes_of(share: Array) -> memoryview:
    return share.view(np.uint8).data
