"""numpy is an extra, and torch is for torchrun: a program that uses neither never needs them."""

import importlib.util

from .cli.support import complete, python, ranks

HIDE = """
# An entry of None makes importing that name an ImportError.
sys.modules.update(numpy=None, torch=None)
"""

# Notes attempts, so that it also sees an import whose failure is caught.
WATCH = """
class Watcher:
    def find_spec(self, name, path, target=None):
        if name in ("numpy", "torch"):
            print("tried to import", name)

sys.meta_path.insert(0, Watcher())
"""

PROGRAM = """
import dataclasses, datetime
import trio
from trio_collective import Pickle, Reduce, Settings, join_mesh
from trio_collective.testing import run_ranks

@dataclasses.dataclass
class Job:
    due: datetime.date

async def use(mesh):
    world, rank, job = mesh.world, mesh.rank, Job(datetime.date(2030, 1, 2))
    assert await world.broadcast(bytearray(b"a")) == b"a"
    assert await world.all_gather(b"%d" % rank) == [b"0", b"1"]
    assert await world.gather(b"%d" % rank) == [[b"0", b"1"], None][rank]
    assert await world.scatter([b"0", b"1"]) == b"%d" % rank
    assert await world.all_to_all([b"0", b"1"]) == [b"%d" % rank] * 2
    assert await world.all_gather_i64([rank]) == [[0], [1]]
    assert await world.all_reduce(rank + 1, Reduce.SUM) == 3
    assert await world.all_reduce([rank, 0.5], Reduce.MAX) == [1.0, 0.5]
    assert await world.reduce(rank, Reduce.MEAN) == [0.5, None][rank]
    assert await world.reduce_scatter([1, 2], Reduce.PRODUCT) == [1, 4][rank]
    assert await world.scan(1, Reduce.SUM) == rank + 1
    assert await world.broadcast_object(job) == job
    assert await world.all_gather_object({rank}) == [{0}, {1}]
    assert await world.gather_object(rank) == [[0, 1], None][rank]
    assert await world.scatter_object([0, 1]) == rank
    assert await world.all_to_all_object([job, job]) == [job, job]
    await world.on_lane("other").barrier()
    await mesh.mailbox("jobs").send(job, to=1 - rank)
    assert await mesh.mailbox("jobs").receive() == (1 - rank, job)

    # Refusals look for arrays too.
    for mistake in (lambda: world.all_reduce("1", Reduce.SUM), lambda: world.gather_object(use)):
        try:
            await mistake()
        except TypeError:
            continue
        raise AssertionError("a mistake was accepted")

    async for _ in world.ticks():
        mesh.request_stop()

async def main():
    settings = Settings(codec=Pickle(allow=[Job]))
    async with join_mesh(settings=settings) as mesh:
        await use(mesh)
    await run_ranks(2, use, settings=settings)
    print("done")

trio.run(main)
"""


def output_of(source):
    result = complete(ranks(2, source))
    assert result.returncode == 0, result.stderr
    return sorted(result.stdout.splitlines())


def test_everything_but_arrays_works_where_numpy_cannot_be_imported():
    assert output_of(HIDE + PROGRAM) == ["[0] done", "[1] done"]


def test_neither_numpy_nor_torch_is_imported_unless_used():
    assert importlib.util.find_spec("numpy")
    assert output_of(WATCH + PROGRAM) == ["[0] done", "[1] done"]


def test_arrays_do_not_import_torch():
    source = """
import numpy, trio
from trio_collective import Reduce
from trio_collective.testing import run_ranks

async def use(mesh):
    table = await mesh.world.all_gather_array(numpy.ones(2))
    await mesh.world.broadcast_object(await mesh.world.reduce_scatter(table, Reduce.SUM))

trio.run(run_ranks, 2, use)
"""
    result = complete(python(WATCH + source))
    assert (result.stdout, result.returncode) == ("tried to import numpy\n", 0)


def test_the_watcher_sees_an_import():
    assert complete(python(WATCH + "import numpy")).stdout == "tried to import numpy\n"
