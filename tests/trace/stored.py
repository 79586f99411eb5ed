"""The run whose files each release has stored in `samples`, and every later one must merge.

To store a release's files: `python -m tests.trace.stored tests/trace/samples/VERSION`.
"""

import contextlib
import os
import sys
from unittest import mock

import trio

from trio_collective import Reduce
from trio_collective.testing import run_ranks, simulated


async def rank_1_is_slow(mesh):
    world, jobs = mesh.world, mesh.mailbox("jobs")
    for step in range(3):
        await trio.sleep(mesh.rank == 1)
        await world.all_reduce([step, 1], Reduce.SUM, label=step)
    await trio.sleep(mesh.rank == 1)
    await world.broadcast_object("plan", root=1, label="plan")
    await world.on_lane("metrics").barrier()
    if mesh.rank == 0:
        await trio.sleep(1)
        await jobs.send("job", to=2)
    elif mesh.rank == 2:
        await jobs.receive()


async def rank_0_fails(mesh):
    if mesh.rank == 0:
        await trio.sleep(0.5)
        raise KeyError
    await mesh.world.barrier()


async def main():
    await run_ranks(3, rank_1_is_slow)
    with contextlib.suppress(KeyError):
        await run_ranks(2, rank_0_fails)


if __name__ == "__main__":
    os.environ["TRIO_COLLECTIVE_TRACE"] = sys.argv[1]
    # The files would otherwise hold this machine's name and time.
    with (
        mock.patch("socket.gethostname", return_value="node0"),
        mock.patch("time.time_ns", return_value=1_700_000_000 * 10**9),
    ):
        simulated([0])(main)
