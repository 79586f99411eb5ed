"""For mypy only. Under --strict, an ignore that silences nothing is an error."""

from concurrent.futures import Future
from typing import Any, assert_type

import numpy as np
import numpy.typing as npt

from trio_collective import Message, Reduce, asyncio, blocking

Floats = npt.NDArray[np.float32]


def in_plain_code(array: Floats) -> int:
    blocking.join_mesh(rank="0")  # type: ignore[arg-type]
    with blocking.join_mesh(rank=0) as mesh, mesh.timeout(1):
        world = assert_type(mesh.group("g", [0]).on_lane("a"), blocking.Group)
        assert_type(world.all_reduce(1, Reduce.SUM), int)
        assert_type(world.all_reduce([0.5], Reduce.SUM), list[float])
        assert_type(world.all_reduce(array, Reduce.SUM, out=array), Floats)
        assert_type(world.all_gather_object("a"), list[str])
        assert_type(world.gather(b""), list[bytes] | None)
        assert_type(next(world.ticks()), int)
        assert_type(mesh.submit(world.all_gather, b""), Future[list[bytes]])
        assert_type(mesh.mailbox("any").receive().value, Any)
        box: blocking.Mailbox[str] = mesh.mailbox("text")
        assert_type(next(box), Message[str])
        box.send(1, to=0)  # type: ignore[arg-type]
        world.barrier(root=0)  # type: ignore[call-arg]
        mesh.submit(world.all_gather, "text")  # type: ignore[arg-type]
        # Neither block swallows an exception, so no return is missing.
        return 0


async def under_asyncio(array: Floats) -> int:
    asyncio.join_mesh(rank="0")  # type: ignore[arg-type]
    async with asyncio.join_mesh(rank=0) as mesh:
        world = assert_type(mesh.world.on_lane("a"), asyncio.Group)
        assert_type(await world.all_reduce(1, Reduce.SUM), int)
        assert_type(await world.all_reduce(array, Reduce.SUM), Floats)
        assert_type(await world.all_gather_object("a"), list[str])
        box: asyncio.Mailbox[str] = mesh.mailbox("text")
        async for message in box.messages(0):
            assert_type(message, Message[str])
        await box.send(1, to=0)  # type: ignore[arg-type]
        world.barrier()  # type: ignore[unused-coroutine]
        return 0
