"""Says what a call was waiting for when its time ran out."""

from collections.abc import Hashable
from typing import Final

import trio

from .._core import (
    END,
    MAIL_RECEIVE,
    MAIL_SEND,
    STOP,
    Abandoned,
    CollectiveErrorGroup,
    Mesh,
    Tag,
    causes,
    spell,
)
from .._text import name_ranks
from .jobs import Job

#: Seconds for which a timeout waits to hear who really stayed away, and between two looks.
_PATIENCE: Final = 0.3
_LOOK: Final = 0.002


def failure_of(mesh: Mesh) -> CollectiveErrorGroup | None:
    """A new group of the mesh's causes, since each caller gives its own a traceback."""
    return None if mesh.failure is None else mesh.failure.derive(causes(mesh.failure))


def own_abandonment(mesh: Mesh) -> Abandoned | None:
    """The mesh's failure, if that is a cancelled call of this rank's."""
    cause = None if mesh.failure is None else mesh.failure.exceptions[0]
    return cause if isinstance(cause, Abandoned) and cause.rank == mesh.rank else None


def describe_waits(mesh: Mesh, lane: Hashable = None) -> str:
    """The calls in progress for a job on `lane`, or all of them."""
    waits = (wait for wait in mesh.statistics().waits if _is_on(wait.call, lane))
    return "; and in ".join(_describe(wait.call, wait.ranks) for wait in waits)


def _describe(call: Tag, ranks: tuple[int, ...]) -> str:
    return f"{spell(call)}, waiting for {name_ranks(ranks)}" if ranks else spell(call)


def _is_on(tag: Tag, lane: Hashable) -> bool:
    match lane:
        case str():
            return tag.lane == lane and tag.kind not in (END, STOP, MAIL_SEND, MAIL_RECEIVE)
        case (kind, name, _) if kind in (MAIL_SEND, MAIL_RECEIVE):
            return (tag.kind, tag.group) == (kind, name)
    return True


class Expiry:
    """Notes a job's waits while they last, and is called for its error once it has ended."""

    def __init__(self, mesh: Mesh, job: Job) -> None:
        self._mesh, self._had_failed = mesh, mesh.failure is not None
        waits = describe_waits(mesh, job.lane)
        if job.scope is not None:
            self._when = f"in {waits or job.name}"
        else:
            self._when = f"before {job.name} could start" + (waits and f", behind {waits}")

    async def learn_who_stayed_away(self) -> None:
        """The ranks that a call waited for may only relay, so the engine asks all members."""
        cause = None if self._had_failed else own_abandonment(self._mesh)
        if cause is None or len(cause.call.members) <= 2:
            return
        with trio.move_on_after(_PATIENCE):
            while not cause.activity:  # noqa: ASYNC110, since no event tells of the answers
                await trio.sleep(_LOOK)
        self._when = f"in {_describe(cause.call, cause.waiting_for)}"

    def __call__(self) -> BaseException:
        failure = failure_of(self._mesh)
        if self._had_failed and failure is not None:
            return failure
        error = TimeoutError(f"timed out {self._when}")
        error.__cause__ = failure
        return error
