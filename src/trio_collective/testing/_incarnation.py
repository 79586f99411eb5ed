"""One start of one rank: what it has open, and how it ended."""

from collections.abc import Iterator
from contextlib import suppress

import attrs
import trio

from .._core import CollectiveError, hooks
from .._team import Member
from .._text import printable
from ._detector import add_note
from ._fabric import Process
from ._signals import RankSignals
from ._tasks import waiting_lines


@attrs.define(eq=False)
class Incarnation:
    """A rank, from one start to its end."""

    rank: int
    #: 0 for the rank's first start, 1 for its second, and so on.
    number: int
    process: Process
    # Shielded, so that the rank set can say where each rank was before it stops them.
    scope: trio.CancelScope = attrs.Factory(lambda: trio.CancelScope(shield=True))
    task: trio.lowlevel.Task | None = None
    meshes: list[hooks.Observed] = attrs.Factory(list)
    #: Its memberships of teams and replicas.
    members: set[Member] = attrs.Factory(set)
    signals: RankSignals = attrs.Factory(lambda self: RankSignals(self.crash), takes_self=True)
    _connected_before: bool = False
    #: Whether all was well with its meshes when the rank set cancelled it.
    stopped_while_healthy: bool = False
    ended: bool = False
    crashed: bool = False
    value: object = None
    error: BaseException | None = None

    @property
    def name(self) -> str:
        return f"rank {self.rank}" + (f" (incarnation {self.number})" * bool(self.number))

    @property
    def running(self) -> bool:
        return not (self.ended or self.crashed)

    @property
    def died(self) -> bool:
        return self.crashed or self.error is not None

    @property
    def failed_by_itself(self) -> bool:
        """Whether it raised anything but the errors with which a mesh ends."""
        return self.error is not None and not all(
            isinstance(leaf, CollectiveError) for leaf in leaves(self.error)
        )

    @property
    def place(self) -> tuple[str, int]:
        """The host name and process id by which other ranks know it."""
        return self.process.host.name, self.process.pid

    @property
    def ever_connected(self) -> bool:
        return self._connected_before or any(mesh.entered.is_set() for mesh in self.meshes)

    def is_connected(self, dead: set[tuple[str, int]]) -> bool:
        """Whether a body runs in a sound mesh. One with a rank at a `dead` place will fail."""
        return all(member.settled or member.closed for member in self.members) and any(
            mesh.entered.is_set() and not mesh.closed and dead.isdisjoint(mesh.places.values())
            for mesh in self.meshes
        )

    def add_mesh(self, mesh: hooks.Observed) -> None:
        self._connected_before = self.ever_connected
        self.meshes = [other for other in self.meshes if not other.closed]
        self.meshes.append(mesh)

    def end(self) -> None:
        self.process.end()
        self._connected_before = self.ever_connected
        self.ended, self.task, self.meshes, self.members = True, None, [], set()

    def crash(self) -> None:
        if not self.running:
            return
        self.crashed = True
        # No task runs between these two, and in this order a waiting task sees only Cancelled.
        self.scope.cancel()
        self.process.end()

    def describe(self) -> list[str]:
        if self.error is not None:
            return [f"raised {_summary(self.error)}"]
        if self.ended or self.task is None:
            return ["crashed" if self.crashed else "finished" if self.ended else "starting"]
        waiting = sorted(m.describe() for m in self.members if m.waiting_since is not None)
        state = "; ".join(waiting or [mesh.describe() for mesh in self.meshes]) or "not in a mesh"
        return ["crashed" if self.crashed else state, *waiting_lines(self.task)]


def failure_to_raise(failures: list[Incarnation]) -> BaseException:
    """Pick the exception to show: the first that is a rank's own, or else the first."""
    own = [incarnation for incarnation in failures if incarnation.failed_by_itself]
    first, *others = own or failures[:1]
    assert first.error is not None
    add_note(first.error, f"raised on {first.name}")
    for incarnation in others:
        assert incarnation.error is not None
        add_note(first.error, f"{incarnation.name} also raised {_summary(incarnation.error)}")
    return first.error


def _summary(error: BaseException) -> str:
    """One line: each distinct leaf's type, with the start of its message."""
    return printable("; ".join(dict.fromkeys(map(_first_line, leaves(error)))))


def _first_line(error: BaseException) -> str:
    with suppress(Exception):  # Any method of a user's exception may raise.
        return f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")
    return type(error).__name__


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error
