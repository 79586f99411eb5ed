"""What `check` verifies: every call, against results that each rank can work out alone."""

import random
import reprlib
from types import ModuleType

import trio

from .._core import Group, Mesh, Reduce

# More than a socket takes in one write, and no round number.
_LARGE = (4 << 20) + 1


class WrongResult(Exception):
    """A call returned, but not what it should have."""


async def run_trials(mesh: Mesh, numpy: ModuleType | None) -> None:
    # Reversed, so that a member's index is not its rank.
    half = mesh.group("half", range(mesh.rank % 2, mesh.size, 2)[::-1])
    for group in (mesh.world, half):
        await group.barrier()
        await _try_bytes(group)
        await _try_objects(group)
        await _try_numbers(group)
        if numpy is not None:
            await _try_arrays(group, numpy)
    await _try_large_payload(mesh.world)
    await _try_lanes(mesh.world)
    await _try_mailbox(mesh)
    await _try_ticks(mesh)


def _expect(call: str, found: object, expected: object) -> None:
    if found != expected or type(found) is not type(expected):
        raise WrongResult(f"{call} gave {reprlib.repr(found)}, not {reprlib.repr(expected)}")


def _payload(source: int, target: int = 0) -> bytes:
    """Different for each pair of members, in length too."""
    return f"{source}>{target};".encode() * (1 + source % 3)


async def _try_bytes(group: Group) -> None:
    me, members, root = group.index, range(group.size), group.size - 1
    mine, everyones = _payload(me), [_payload(member) for member in members]
    outgoing = [_payload(me, member) for member in members]

    _expect("broadcast", await group.broadcast(mine, root=root), _payload(root))
    _expect("an empty broadcast", await group.broadcast(b""), b"")
    _expect("all_gather", await group.all_gather(mine), everyones)
    _expect("gather", await group.gather(mine, root=root), everyones if me == root else None)
    share = await group.scatter(outgoing if me == root else None, root=root)
    _expect("scatter", share, _payload(root, me))
    incoming = await group.all_to_all(outgoing)
    _expect("all_to_all", incoming, [_payload(member, me) for member in members])


def _value(source: int, target: int = 0) -> dict[str, object]:
    return {"from": source, "to": target, "with": (None, 0.5, [b"bytes"])}


async def _try_objects(group: Group) -> None:
    me, members, root = group.index, range(group.size), group.size - 1
    mine, everyones = _value(me), [_value(member) for member in members]
    outgoing = [_value(me, member) for member in members]

    _expect("broadcast_object", await group.broadcast_object(mine, root=root), _value(root))
    _expect("all_gather_object", await group.all_gather_object(mine), everyones)
    gathered = await group.gather_object(mine, root=root)
    _expect("gather_object", gathered, everyones if me == root else None)
    share = await group.scatter_object(outgoing if me == root else None, root=root)
    _expect("scatter_object", share, _value(root, me))
    incoming = await group.all_to_all_object(outgoing)
    _expect("all_to_all_object", incoming, [_value(member, me) for member in members])


async def _try_numbers(group: Group) -> None:
    me, members, last = group.index, range(group.size), group.size - 1

    rows = await group.all_gather_i64([me, -me])
    _expect("all_gather_i64", rows, [[member, -member] for member in members])
    _expect("all_reduce(MAX)", await group.all_reduce([me, -me], Reduce.MAX), [last, 0])
    _expect("all_reduce(MIN)", await group.all_reduce([me, -me], Reduce.MIN), [0, -last])
    total = await group.all_reduce(2**62 + me, Reduce.SUM)
    _expect("all_reduce(SUM)", total, 2**62 * group.size + sum(members))
    _expect(
        "all_reduce(SUM) of floats", await group.all_reduce(me / 2, Reduce.SUM), sum(members) / 2
    )
    at_root = await group.reduce(me, Reduce.SUM, root=last)
    _expect("reduce", at_root, sum(members) if me == last else None)
    _expect("scan", await group.scan(me, Reduce.SUM), sum(range(me + 1)))
    share = await group.reduce_scatter([me + member for member in members], Reduce.MAX)
    _expect("reduce_scatter", share, last + me)


async def _try_arrays(group: Group, numpy: ModuleType) -> None:
    # Two lengths, since a long array is reduced in another way than a short one.
    for length in (3, 100_003):
        ramp = numpy.arange(length, dtype="float64")
        total = await group.all_reduce(ramp + group.index, Reduce.SUM)
        expected = ramp * group.size + sum(range(group.size))
        _expect(f"all_reduce(SUM) of float64[{length}]", total.tolist(), expected.tolist())

    me, members, root = group.index, range(group.size), group.size - 1
    outgoing = numpy.array([[me, member] for member in members])
    roots, everyones = [[root, member] for member in members], [[member, 0] for member in members]
    incoming = [[member, me] for member in members]
    for call, found, wanted in [
        ("broadcast_array", await group.broadcast_array(outgoing, root=root), roots),
        ("all_gather_array", await group.all_gather_array(outgoing[0]), everyones),
        ("gather_array", await group.gather_array(outgoing[0]), None if me else everyones),
        ("scatter_array", await group.scatter_array(outgoing, root=root), [root, me]),
        ("all_to_all_array", await group.all_to_all_array(outgoing), incoming),
    ]:
        _expect(call, None if found is None else found.tolist(), wanted)


async def _try_large_payload(group: Group) -> None:
    payload = random.Random(0).randbytes(_LARGE)
    received = await group.broadcast(payload if group.index == 0 else None)
    _expect("a large broadcast", received, payload)


async def _try_lanes(group: Group) -> None:
    async def gather_on(lane: str) -> None:
        found = await group.on_lane(lane).all_gather_object((lane, group.index))
        _expect(f"lane {lane!r}", found, [(lane, member) for member in range(group.size)])

    async with trio.open_nursery() as nursery:
        nursery.start_soon(gather_on, "left")
        nursery.start_soon(gather_on, "right")


async def _try_mailbox(mesh: Mesh) -> None:
    if mesh.size == 1:
        return
    box = mesh.mailbox("ring")
    before, after = (mesh.rank - 1) % mesh.size, (mesh.rank + 1) % mesh.size
    for number in range(3):
        await box.send(_value(mesh.rank, number), to=after)
    for number in range(3):
        message = await box.receive()
        _expect("a mailbox", (message.source, message.value), (before, _value(before, number)))


async def _try_ticks(mesh: Mesh) -> None:
    seen = []
    async for tick in mesh.world.ticks():
        seen.append(tick)
        if tick == 2 and mesh.rank == mesh.size - 1:
            mesh.request_stop()
    await mesh.wait_stop_requested()
    _expect("ticks", seen, list(range(max(len(seen), 3))))
    counts = await mesh.world.all_gather_object(len(seen))
    _expect("the ranks' counts of ticks", counts, [len(seen)] * mesh.size)
