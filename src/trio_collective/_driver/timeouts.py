"""Says what a call was waiting for when its time ran out."""

from collections.abc import Callable, Hashable

from .._api.mesh import Mesh
from .._errors import Abandoned, CollectiveErrorGroup, causes
from .._tag import END, MAIL_RECEIVE, MAIL_SEND, STOP, Tag, spell
from .jobs import Job


def check_timeout(name: str, seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
    if not seconds >= 0:
        raise ValueError(f"{name} must be at least 0 seconds, not {seconds!r}")


def failure_of(mesh: Mesh) -> CollectiveErrorGroup | None:
    """A new group of the mesh's causes, since each caller gives its own a traceback."""
    return None if mesh.failure is None else mesh.failure.derive(causes(mesh.failure))


def own_abandonment(mesh: Mesh) -> Abandoned | None:
    """The mesh's failure, if that is a cancelled call of this rank's."""
    cause = None if mesh.failure is None else mesh.failure.exceptions[0]
    return cause if isinstance(cause, Abandoned) and cause.rank == mesh.rank else None


def describe_waits(mesh: Mesh, lane: Hashable = None) -> str:
    """The calls in progress for a job on `lane`, or all of them."""
    return "; and in ".join(spell(tag) for tag in mesh.statistics().waiting_in if _is_on(tag, lane))


def _is_on(tag: Tag, lane: Hashable) -> bool:
    match lane:
        case str():
            return tag.lane == lane and tag.kind not in (END, STOP, MAIL_SEND, MAIL_RECEIVE)
        case (kind, name, _) if kind in (MAIL_SEND, MAIL_RECEIVE):
            return (tag.kind, tag.group) == (kind, name)
    return True


def explain_timeout(mesh: Mesh, job: Job) -> Callable[[], TimeoutError]:
    """Note the job's waits now, while they last, for an error that is made once it has ended."""
    waits = describe_waits(mesh, job.lane)
    if job.scope is not None:
        message = f"timed out in {waits or job.name}"
    else:
        message = f"timed out before {job.name} could start" + (waits and f", behind {waits}")

    def make() -> TimeoutError:
        error = TimeoutError(message)
        error.__cause__ = failure_of(mesh)
        return error

    return make
