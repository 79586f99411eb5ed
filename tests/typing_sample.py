"""User code for test_typing.py. It is checked, and never run.

Under `--strict` an unused `type: ignore` is an error, so each marks a use that must be rejected.
"""

import array
import pickle
from dataclasses import dataclass
from typing import Any, assert_type

import msgspec
import numpy as np
import numpy.typing as npt
import trio

from trio_collective import (
    CollectiveError,
    CollectiveErrorGroup,
    Desync,
    Group,
    Listener,
    Mailbox,
    Mesh,
    Message,
    PeerClosed,
    Pickle,
    Reduce,
    Settings,
    Tag,
    causes,
    join_mesh,
    open_mesh,
    wrap_streams,
)
from trio_collective.testing import Outcome, open_cluster, run_ranks, simulated


@dataclass
class Plan:
    steps: int


async def opening(stream: trio.SocketStream) -> None:
    async with join_mesh(settings=Settings(codec=Pickle(allow=[Plan, array]))) as mesh:
        assert_type(mesh, Mesh)
        assert_type(mesh.group("pair", range(2), codec=msgspec.msgpack).on_lane("a"), Group)
        assert_type(mesh.failure, CollectiveErrorGroup | None)
        assert_type(mesh.statistics().lanes[""].peers[1].seconds_waited, float)
    listener = await Listener.bind("127.0.0.1")
    async with open_mesh(0, listener, [listener.address]) as mesh:
        assert_type(mesh, Mesh)
    async with wrap_streams(0, {1: stream}) as mesh:
        assert_type(mesh, Mesh)


async def payloads(group: Group, numbers: npt.NDArray[np.float32]) -> None:
    assert_type(await group.broadcast(), bytes)
    assert_type(await group.broadcast(numbers), bytes)
    assert_type(await group.all_gather(bytearray()), list[bytes])
    assert_type(await group.gather(memoryview(b"")), list[bytes] | None)
    assert_type(await group.scatter([b"", array.array("i")]), bytes)
    assert_type(await group.all_to_all([b""]), list[bytes])
    assert_type(await group.all_gather_i64([1, np.int64(2)]), list[list[int]])
    async for tick in group.ticks(0.5):
        assert_type(tick, int)


async def objects(group: Group, plan: Plan, plans: list[Plan]) -> None:
    assert_type(await group.broadcast_object(plan), Plan)
    assert_type(await group.broadcast_object(plan if group.index == 0 else None), Plan)
    assert_type(await group.broadcast_object(), Any)
    assert_type(await group.all_gather_object(plan), list[Plan])
    assert_type(await group.gather_object(plan), list[Plan] | None)
    assert_type(await group.scatter_object(plans if group.index == 0 else None), Plan)
    assert_type(await group.scatter_object(), Any)
    assert_type(await group.all_to_all_object(plans), list[Plan])


async def reductions(group: Group, numbers: npt.NDArray[np.float32]) -> None:
    assert_type(await group.all_reduce(1, Reduce.SUM), int)
    assert_type(await group.all_reduce(True, Reduce.MIN), int)
    assert_type(await group.all_reduce(1.5, Reduce.SUM), float)
    assert_type(await group.all_reduce([1, 2], Reduce.SUM), list[int])
    assert_type(await group.all_reduce((1, 2), Reduce.SUM), list[int])
    assert_type(await group.all_reduce([1, 2.5], Reduce.SUM), list[float])
    assert_type(await group.all_reduce(np.int32(1), Reduce.SUM), int)
    assert_type(await group.all_reduce(np.float32(1), Reduce.SUM), float)
    assert_type(await group.all_reduce(numbers, Reduce.SUM), npt.NDArray[np.float32])
    assert_type(await group.all_reduce(numbers, Reduce.SUM, out=numbers), npt.NDArray[np.float32])
    assert_type(await group.all_reduce(1, Reduce.MEAN), float)
    assert_type(await group.all_reduce([1], Reduce.MEAN), list[float])
    assert_type(await group.reduce(numbers, Reduce.SUM), npt.NDArray[np.float32] | None)
    assert_type(await group.reduce_scatter(numbers, Reduce.SUM), npt.NDArray[np.float32])
    assert_type(await group.scan(numbers, Reduce.SUM), npt.NDArray[np.float32])
    before = await group.scan(numbers, Reduce.SUM, exclusive=True)
    assert_type(before, npt.NDArray[np.float32] | None)
    await group.reduce([1, 2], Reduce.XOR, root=1)
    await group.reduce_scatter([[1.5], [2.5]], Reduce.SUM)
    await group.scan(1, Reduce.SUM, exclusive=True)


async def arrays(group: Group, numbers: npt.NDArray[np.float32]) -> None:
    assert_type(await group.broadcast_array(numbers, out=numbers), npt.NDArray[np.float32])
    assert_type(await group.all_gather_array(numbers), npt.NDArray[np.float32])
    assert_type(await group.gather_array(numbers), npt.NDArray[np.float32] | None)
    assert_type(await group.scatter_array(None, out=numbers), npt.NDArray[np.float32])
    assert_type(await group.all_to_all_array(numbers), npt.NDArray[np.float32])
    await group.all_gather_array([1])  # type: ignore[type-var]


async def typed_mail(mesh: Mesh) -> None:
    plans: Mailbox[Plan] = mesh.mailbox("plans")
    assert_type(await plans.receive(), Message[Plan])
    async for message in plans.messages(source=0):
        assert_type(message.value, Plan)
    await plans.send("plan", to=0)  # type: ignore[arg-type]


async def mail(mailbox: Mailbox) -> None:
    source, value = await mailbox.receive(source=1)
    assert_type(source, int)
    assert_type(value, Any)
    async for message in mailbox:
        assert_type(message, Message)


async def failures() -> None:
    try:
        await trio.lowlevel.checkpoint()
    except* PeerClosed as closed:
        assert_type(causes(closed), list[CollectiveError])
    except* Desync as desyncs:
        for cause in causes(desyncs):
            if isinstance(cause, Desync):
                assert_type(cause.expected, Tag)


async def scaled(mesh: Mesh, factor: float) -> float:
    return mesh.rank * factor


async def in_tests() -> None:
    assert_type(await run_ranks(2, scaled, 0.5), list[float])
    assert_type(simulated(range(2))(Listener.bind, "rank0"), Listener)
    async with open_cluster(2) as cluster:
        assert_type(await cluster.outcomes(), list[Outcome])


async def mistakes(mesh: Mesh, group: Group, mailbox: Mailbox) -> None:
    await group.broadcast("text")  # type: ignore[arg-type]
    await group.broadcast(b"", 1)  # type: ignore[call-arg]
    await group.all_gather_i64([1.5])  # type: ignore[list-item]
    await group.all_reduce(1, "SUM")  # type: ignore[call-overload]
    await group.all_reduce("1", Reduce.SUM)  # type: ignore[arg-type]
    await group.all_reduce([1], Reduce.SUM, out=[0])  # type: ignore[call-overload]
    len(await group.gather(b""))  # type: ignore[arg-type]
    group.barrier()  # type: ignore[unused-coroutine]
    await mailbox.send("job")  # type: ignore[call-arg]
    await run_ranks(2, scaled, "half")  # type: ignore[arg-type]
    mesh.rank = 1  # type: ignore[misc]
    Settings(codec=Plan(1))  # type: ignore[arg-type]
    Settings(codec=pickle)  # type: ignore[arg-type]
