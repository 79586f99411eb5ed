"""One function on every rank of a mesh, in this process."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

import trio

from .._api.mesh import Mesh
from .._connect.listener import Listener
from .._open import open_mesh
from .._settings import Settings
from ._job import Job, blame, open_job
from ._network import FakeNetwork

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def run_ranks(
    size: int,
    fn: Callable[[Mesh, *Args], Awaitable[T]],
    *args: *Args,
    network: FakeNetwork | None = None,
    settings: Settings | None = None,
) -> list[T]:
    """Run ``fn(mesh, *args)`` on each of `size` ranks, and return the results in rank order.

    The ranks connect over `network`, by default a new `FakeNetwork`. A rank's failure reaches the
    others through the mesh, as it would between processes, and the call ends when they all have.
    Cancelling it logs what each rank was waiting in, and cancels them.

    Raises:
      BaseException: The first exception that is a rank's own, as itself, with a note that names
        the rank. If there is none, the first `CollectiveErrorGroup`.
      RuntimeError: Nothing can wake any task again. It says what each rank is waiting in.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn must be an async function, not {fn!r}")
    addresses: dict[int, Any] = {}
    all_bound = trio.Event()
    # A rank ends only after its mesh has wound down, so the first to raise may not end first.
    raised: dict[int, int] = {}

    async def main(rank: int, ip: str) -> T:
        __tracebackhide__ = True
        listener = await Listener.bind(ip)
        try:
            addresses[rank] = listener.address
            if len(addresses) == size:
                all_bound.set()
            await all_bound.wait()
        except BaseException:
            listener.close()
            raise
        in_order = [addresses[peer] for peer in range(size)]
        async with open_mesh(rank, listener, in_order, settings=settings) as mesh:
            try:
                return await fn(mesh, *args)
            except BaseException:
                raised[rank] = len(raised)
                raise

    job: Job | None = None
    try:
        async with open_job(size, network) as job:
            for rank, host in enumerate(job.hosts):
                job.start(rank, partial(main, rank, host.ip))
    except (trio.Cancelled, RuntimeError):
        # A rank's own exception is the likely reason that the others never ended.
        if job is None or not any(life.failed_by_itself for life in job.failures):
            raise
    assert job is not None
    if job.failures:
        error = blame(sorted(job.failures, key=lambda life: raised.get(life.rank, size)))
        if job.watch.report is not None:
            error.add_note(job.watch.report)
        raise error
    return [cast(T, life.value) for life in job.lives]
