"""The programs whose traffic is kept in sessions/. Each checks its own results."""

import attrs
import numpy as np

from trio_collective import Reduce, Settings, Wire


async def rust_calls(mesh):
    world, ranks = mesh.world, range(mesh.size)
    backwards = mesh.group(7, ranks[::-1])
    await world.barrier()
    assert await world.broadcast(b"plan") == b"plan"
    assert await backwards.broadcast(b"%d" % mesh.rank) == b"%d" % ranks[-1]
    assert await world.all_gather(b"x" * mesh.rank) == [b"x" * rank for rank in ranks]
    assert await backwards.all_gather_i64([-mesh.rank]) == [[-rank] for rank in ranks[::-1]]
    assert await world.all_reduce([mesh.rank, -1], Reduce.SUM) == [sum(ranks), -mesh.size]
    assert await world.broadcast_object({"steps": 3}) == {"steps": 3}
    assert await world.all_gather_object(mesh.rank) == [*ranks]
    large = bytes(2**21) + b"end"
    assert await world.broadcast(large) == large


async def every_call(mesh):
    await rust_calls(mesh)
    me, ranks = mesh.rank, [*range(mesh.size)]
    group, names = mesh.group("é", ranks).on_lane("side"), [b"%d" % rank for rank in ranks]
    assert await group.gather(names[me], root=1, label="a") == (names if me == 1 else None)
    assert await group.scatter(names, label=2) == names[me]
    assert await group.all_to_all(names) == [names[me]] * mesh.size
    assert await group.gather_object(me) == (None if me else ranks)
    assert await group.scatter_object(ranks, root=1) == me
    assert await group.all_to_all_object(ranks) == [me] * mesh.size
    assert await group.all_reduce(me + 0.5, Reduce.MIN) == 0.5
    assert (await group.all_reduce(np.full((2, 1), me, ">i2"), Reduce.MAX) == ranks[-1]).all()
    # In shares, of two blocks, the second of which does not divide evenly.
    summed = await group.all_reduce(np.full(mesh.size * 2**17 + 5, me, np.float64), Reduce.SUM)
    assert (summed == sum(ranks)).all()

    table = np.arange(2 * mesh.size, dtype="<i4").reshape(mesh.size, 2)
    assert (await group.broadcast_array(table + me, root=1) == table + 1).all()
    assert (await group.all_gather_array(table[me]) == table).all()
    gathered = await group.gather_array(table[me])
    assert gathered is None if me else (gathered == table).all()
    assert (await group.scatter_array(table) == table[me]).all()
    assert (await group.all_to_all_array(table) == table[me]).all()
    assert await group.reduce(2, Reduce.PRODUCT) == (None if me else 2**mesh.size)
    assert (await group.reduce_scatter(table, Reduce.OR) == table[me]).all()
    assert await group.scan(1, Reduce.SUM) == me + 1
    # In five blocks, so that the receivers answer.
    assert (await group.broadcast_array(np.ones(2**22 + 1, np.uint8)) == 1).all()

    box = mesh.mailbox("jobs")
    await box.send(me, to=(me + 1) % mesh.size)
    assert await box.receive() == ((me - 1) % mesh.size,) * 2
    async for tick in group.ticks():
        assert tick == 0
        # Until all have voted, a request could make one of them vote to stop.
        await group.barrier()
        if me == 0:
            mesh.request_stop()
        await mesh.wait_stop_requested()


async def over_a_tree(mesh):
    world, ranks = mesh.world, range(mesh.size)
    await world.barrier()
    assert await world.all_reduce(2**63 - 1, Reduce.SUM) == mesh.size * (2**63 - 1)
    assert await world.all_reduce([mesh.rank / 2], Reduce.MAX) == [ranks[-1] / 2]
    assert await world.all_gather_i64([mesh.rank]) == [[rank] for rank in ranks]
    assert (await world.all_reduce(np.int32([mesh.rank]), Reduce.SUM) == sum(ranks)).all()


@attrs.frozen
class Program:
    main: object
    size: int
    settings: Settings
    #: The ranks that are run live against the recording of the others.
    replayed: tuple[int, ...]


PROGRAMS = {
    "native-3-pair": Program(every_call, 2, Settings(window=1000), (0, 1)),
    "native-3-three": Program(every_call, 3, Settings(), (0, 1, 2)),
    "native-3-tree": Program(over_a_tree, 17, Settings(), (0, 1, 16)),
    "ts-three": Program(rust_calls, 3, Settings(wire=Wire.TS_COLLECTIVE), (0, 1, 2)),
}
