"""Who sends what to whom, for the calls that move bytes. Each takes one hop."""

from collections.abc import Sequence
from typing import Any, Final

import trio

from ..engine.call import Call
from ..wire.base import Payload
from ..wire.memory import new_buffer
from .arguments import as_list, as_payload
from .seat import Seat

_COPY_STEP: Final = 2**20


def _borrow(seat: Seat, call: Call, buffer: object) -> Payload:
    """The bytes of a caller's buffer, which are the caller's again when the call exits."""
    payload = as_payload(buffer, seat.max_payload)
    if isinstance(payload, memoryview):
        call.release_on_exit(payload)
    return payload


async def _keep(payload: Payload) -> bytes:
    """This member's own part of the result, copied in steps so that other tasks still run."""
    if isinstance(payload, bytes):
        return payload
    copy = new_buffer(len(payload))
    with copy.getbuffer() as space:
        for start in range(0, len(payload), _COPY_STEP):
            space[start : start + _COPY_STEP] = payload[start : start + _COPY_STEP]
            await trio.lowlevel.cancel_shielded_checkpoint()
    return copy.getvalue()


async def _take_from(seat: Seat, call: Call, root: int) -> bytes:
    source = seat.channels[root]
    return (await call.exchange((), (source,)))[source.rank]


async def _in_member_order(seat: Seat, parts: dict[int, bytes], own: Payload) -> list[bytes]:
    parts[seat.rank] = await _keep(own)
    return [parts[rank] for rank in seat.ranks]


async def broadcast(seat: Seat, call: Call, root: int, payload: object) -> bytes:
    # The root sends to every member itself, however many there are. A member that relayed for
    # others could not be cancelled without trace while it waits.
    if seat.index != root:
        call.quiet = True  # Waiting for a root is how a worker idles, so it is no stall.
        return await _take_from(seat, call, root)
    own = _borrow(seat, call, payload)
    await call.exchange(((own, seat.others),), ())
    return await _keep(own)


async def all_gather(seat: Seat, call: Call, payload: object) -> list[bytes]:
    own = _borrow(seat, call, payload)
    parts = await call.exchange(((own, seat.others),), seat.others)
    return await _in_member_order(seat, parts, own)


async def gather(seat: Seat, call: Call, root: int, payload: object) -> list[bytes] | None:
    own = _borrow(seat, call, payload)
    if seat.index == root:
        return await _in_member_order(seat, await call.exchange((), seat.others), own)
    await call.exchange(((own, (seat.channels[root],)),), ())
    return None


def _borrow_each(seat: Seat, call: Call, payloads: object) -> list[Payload]:
    return [_borrow(seat, call, item) for item in as_list(payloads, "payloads", seat.size)]


def one_each(seat: Seat, payloads: Sequence[Payload]) -> list[tuple[Payload, Any]]:
    return [(payloads[index], (channel,)) for index, channel in seat.channels.items()]


async def scatter(seat: Seat, call: Call, root: int, payloads: object) -> bytes:
    if seat.index != root:
        return await _take_from(seat, call, root)
    shares = _borrow_each(seat, call, payloads)
    await call.exchange(one_each(seat, shares), ())
    return await _keep(shares[root])


async def all_to_all(seat: Seat, call: Call, payloads: object) -> list[bytes]:
    shares = _borrow_each(seat, call, payloads)
    parts = await call.exchange(one_each(seat, shares), seat.others)
    return await _in_member_order(seat, parts, shares[seat.index])
