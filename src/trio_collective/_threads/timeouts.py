"""Says what a call was waiting for when its time ran out."""

import trio

from .._core import Abandoned, CollectiveErrorGroup, Mesh, MeshHandle, causes
from .jobs import Job, MailLane


def failure_of(mesh: Mesh) -> CollectiveErrorGroup | None:
    """A new group of the mesh's causes, since each caller gives its own a traceback."""
    return None if mesh.failure is None else mesh.failure.derive(causes(mesh.failure))


def own_abandonment(mesh: Mesh) -> Abandoned | None:
    """The mesh's failure, if that is a cancelled call of this rank's."""
    cause = None if mesh.failure is None else mesh.failure.exceptions[0]
    return cause if isinstance(cause, Abandoned) and cause.rank == mesh.rank else None


def timeout_error(mesh: Mesh, job: Job) -> BaseException:
    """The error for a job whose time is up. Make it before cancelling, while the job waits."""
    if failure := failure_of(mesh):
        return failure
    lane = job.lane if isinstance(job.lane, str) else None
    mailbox = job.lane.mailbox if isinstance(job.lane, MailLane) else None
    waits = MeshHandle(mesh).describe_waits(lane=lane, mailbox=mailbox)
    if job.scope is not None:
        return TimeoutError(f"timed out in {waits or job.name}")
    return TimeoutError(f"timed out before {job.name} could start{waits and f', behind {waits}'}")


async def name_absent_ranks(mesh: Mesh, job: Job) -> None:
    """If a job's timeout has failed the mesh, have its error name the ranks that stayed away.

    The ranks that the call waited for may only have been waiting for others in their turn. The
    engine asks the members, which takes a moment.
    """
    if not isinstance(job.cancelled_with, TimeoutError) or mesh.failure is None:
        return
    handle = MeshHandle(mesh)
    with trio.CancelScope(shield=True):
        await handle.explained()
    if cause := own_abandonment(mesh):
        wait = handle.describe_wait(cause.call, cause.waiting_for)
        job.cancelled_with = TimeoutError(f"timed out in {wait}")
    job.cancelled_with.__cause__ = failure_of(mesh)
