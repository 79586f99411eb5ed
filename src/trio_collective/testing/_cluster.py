"""A launcher in this process, for code that calls `join_mesh()`."""

import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from signal import Signals
from typing import Any, TypeVarTuple, final

import attrs
import trio

from .._checks import as_int, as_seconds
from .._replica.disk import disk_runner
from .._text import printable
from ._detector import add_note
from ._disks import Disks
from ._disturbing import Disturber
from ._hooks import running_as
from ._incarnation import Incarnation, failure_to_raise
from ._network import FakeNetwork
from ._ranks import RankSet, open_ranks
from ._variables import become_rank

Args = TypeVarTuple("Args")

# Below the ephemeral ports, so that no other socket is given it.
_SERVICE_PORT = 29400


@final
@attrs.frozen
class Outcome:
    """How one start of one rank ended."""

    rank: int
    #: 0 for the rank's first start, 1 for its second, and so on.
    incarnation: int
    #: What it returned, or None.
    value: Any
    #: What it raised, or None. What a rank raises after a crash is dropped.
    error: BaseException | None
    crashed: bool


@final
class Cluster:
    """Starts, crashes and restarts ranks. Get one from `open_cluster`."""

    def __init__(self, ranks: RankSet, disks: Disks) -> None:
        self._ranks, self._disks = ranks, disks
        self._size = len(ranks.hosts)
        self._rendezvous = f"{ranks.hosts[0].ip}:{ranks.hosts[0].unused_port()}"
        self._mains: dict[int, Callable[[], Awaitable[object]]] = {}
        self._disturber = Disturber(ranks, self.restart)
        self._failures_seen = 0
        self._closed = False

    def start(
        self,
        main: Callable[[*Args], Awaitable[object]],
        *args: *Args,
        ranks: Iterable[int] | None = None,
    ) -> None:
        """Start ``main(*args)`` on the given ranks, by default on all.

        Raises:
          RuntimeError: One of them is running.
          ValueError: One is not in the cluster, or is given twice.
        """
        if not callable(main):
            raise TypeError(f"main must be an async function, not {main!r}")
        if ranks is not None and not isinstance(ranks, Iterable):
            raise TypeError(f"ranks must be a list of ranks, not {ranks!r}")
        chosen = [self._check(rank) for rank in (range(self._size) if ranks is None else ranks)]
        for rank in chosen:
            if rank in self._ranks.latest and self._ranks.latest[rank].running:
                raise RuntimeError(f"rank {rank} is already running")
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"ranks has a rank twice: {chosen}")
        for rank in chosen:
            self._mains[rank] = partial(self._launch, rank, partial(main, *args))
            self._ranks.start(rank, self._mains[rank])

    def crash(self, rank: int) -> None:
        """Kill a rank as SIGKILL would; nothing happens if it has already ended.

        Its host closes its sockets, and its tasks are cancelled. Their ``except`` and ``finally``
        blocks do run, but cannot reach the network.

        Raises:
          RuntimeError: The rank was never started.
        """
        self._latest(rank).crash()
        self._ranks.notify()

    def signal(self, rank: int, signum: int) -> None:
        """Send a signal to this rank's `trio.open_signal_receiver`, and to nothing else.

        With no receiver open for it, the signal does what it would to a process: most, SIGTERM
        among them, crash the rank. Nothing happens if the rank has already ended.

        Raises:
          ValueError: `signum` is no signal, or would suspend the rank.
          RuntimeError: The rank was never started.
        """
        number, incarnation = Signals(signum), self._latest(rank)
        if incarnation.running:
            incarnation.signals.deliver(number)
            self._ranks.notify()

    def address(self, rank: int) -> str:
        """A ``host:port`` on this rank's host, for `join_team`. It is the same for every start."""
        self._check(rank)
        return f"{self._ranks.hosts[rank].name}:{_SERVICE_PORT}"

    def directory(self, rank: int) -> Path:
        """A folder that outlasts this rank's restarts, and is deleted when the block ends.

        A replica's writes in a cluster take seeded virtual time, and a crash during one either
        keeps it whole or loses it.
        """
        return self._disks.folder(self._check(rank))

    def restart(self, rank: int) -> None:
        """Start a rank again as it was last started, after crashing it if it is running.

        Raises:
          RuntimeError: The rank was never started.
        """
        rank = self._check(rank)
        self.crash(rank)
        self._ranks.start(rank, self._mains[rank])

    async def disturb(self, seconds: float) -> None:
        """Crash and restart ranks, and cut and heal their links, at random for so many seconds.

        The network's seed decides what happens. At the end its cuts are healed, and every rank that
        crashed or failed is started again. If it is cancelled, it heals but starts no rank. Each
        step is logged, and an exception that leaves the cluster's block has them all in a note.

        Raises:
          RuntimeError: No rank was started.
        """
        seconds = as_seconds(seconds, "seconds")
        self._check_started()
        await self._disturber.run(seconds)

    async def wait_connected(self) -> None:
        """Wait until every running rank is inside the block of a mesh that has not failed.

        A mesh that has lost a rank does not count, even before anyone has noticed. So for a team
        or a replica, this waits until every running member is in a generation with no change due.

        Raises:
          RuntimeError: No rank was started, or one failed before it ever connected.
        """
        await trio.lowlevel.checkpoint()
        self._check_started()
        try:
            while (unconnected := self._find_unconnected()) is not None:
                connecting = [
                    mesh.entered for mesh in unconnected.meshes if not mesh.entered.is_set()
                ]
                await _wait_any([self._ranks.changed, *connecting])
        except (trio.Cancelled, BaseExceptionGroup):  # A nursery may wrap its Cancelled.
            self._ranks.log_cut_short()
            raise

    async def outcomes(self) -> list[Outcome]:
        """Wait until no rank runs, and return an `Outcome` for each start, in order of starting.

        The failures among them are then the caller's to assert on.
        """
        try:
            await self._ranks.wait_ended()
        except trio.Cancelled:
            self._ranks.log_cut_short()
            raise
        self._failures_seen = len(self._ranks.failures)
        return [
            Outcome(
                incarnation.rank,
                incarnation.number,
                incarnation.value,
                incarnation.error,
                incarnation.crashed,
            )
            for incarnation in self._ranks.incarnations
        ]

    def _latest(self, rank: int) -> Incarnation:
        self._check(rank)
        if rank not in self._ranks.latest:
            raise RuntimeError(f"rank {rank} was never started")
        return self._ranks.latest[rank]

    def _unseen_failures(self) -> list[Incarnation]:
        return self._ranks.failures[self._failures_seen :]

    def _find_unconnected(self) -> Incarnation | None:
        latest = self._ranks.latest.values()
        for failed in self._unseen_failures():
            # The others would wait for it until their connect timeout.
            if failed in latest and not failed.ever_connected:
                raise RuntimeError(f"{failed.name} failed before it connected") from failed.error
        dead = {one.place for one in self._ranks.incarnations if one.died}
        return next((one for one in latest if one.running and not one.is_connected(dead)), None)

    def _check_started(self) -> None:
        if not self._ranks.incarnations:
            raise RuntimeError("no rank was started")

    def _tell_disturbances(self, error: BaseException) -> None:
        if story := self._disturber.story:
            add_note(error, "\n  ".join(["disturb() took these steps:", *story]))

    def _check(self, rank: int) -> int:
        if self._closed:
            raise trio.ClosedResourceError("this cluster's block has ended")
        rank = as_int(rank, "a rank")
        if not 0 <= rank < self._size:
            raise ValueError(f"rank {rank} is not in a cluster of {self._size}")
        return rank

    async def _launch(self, rank: int, main: Callable[[], Awaitable[object]]) -> object:
        __tracebackhide__ = True
        become_rank(rank, self._size, self._rendezvous)
        disk_runner.set(self._disks.run)
        return await main()


@asynccontextmanager
async def open_cluster(size: int, *, network: FakeNetwork | None = None) -> AsyncIterator[Cluster]:
    """Open a cluster of `size` hosts on `network`, by default a new `FakeNetwork`.

    The block runs on that network too, on a host named ``test``. Like a nursery, it waits for
    the ranks when it ends, and cancels them if it raises. A failure that `outcomes` never
    returned is raised at the end, as by `run_ranks`.

    Raises:
      RuntimeError: Nothing can wake any task again. It says what each rank is waiting in.
    """
    __tracebackhide__ = True
    cluster: Cluster | None = None
    folders = ExitStack()
    try:
        async with open_ranks(size, network) as ranks:
            cluster = Cluster(ranks, Disks(ranks.fabric.seed, folders))
            with running_as(ranks.fabric.spawn(ranks.fabric.test_host())):
                yield cluster
    except BaseException as error:
        if cluster is None:
            raise
        unseen = cluster._unseen_failures()
        # A cancel scope would swallow its Cancelled, and with it any word of the failure.
        if not (isinstance(error, trio.Cancelled) and any(f.failed_by_itself for f in unseen)):
            _add_failures(cluster._ranks.failures, unseen, error)
            cluster._tell_disturbances(error)
            raise
    finally:
        folders.close()
        if cluster is not None:
            cluster._closed = True
    if cluster is not None and (unseen := cluster._unseen_failures()):
        failure = failure_to_raise(unseen)
        add_note(failure, "if the test expects this, get it from `await cluster.outcomes()`")
        cluster._tell_disturbances(failure)
        raise failure


def _add_failures(
    failures: list[Incarnation], unseen: list[Incarnation], error: BaseException
) -> None:
    """Show, with the block's own exception, the ranks' failures that may explain it."""
    # A rank that failed only because the block's end cancelled its peers explains nothing.
    telling = [
        incarnation
        for incarnation in failures
        if incarnation.failed_by_itself or not incarnation.stopped_while_healthy
    ]
    for incarnation in telling:
        add_note(error, f"{incarnation.name} {incarnation.describe()[0]}")
    candidates = [incarnation for incarnation in telling if incarnation in unseen]
    first = min(candidates, key=lambda incarnation: not incarnation.failed_by_itself, default=None)
    if first is None or first.error is error or first.error is error.__cause__:
        return
    if error.__cause__ is None:
        error.__cause__ = first.error
    else:
        story = "".join(traceback.format_exception(first.error))
        add_note(error, f"{first.name} in full:\n{printable(story, keep_newlines=True)}")


async def _wait_any(events: list[trio.Event]) -> None:
    async def wait(event: trio.Event) -> None:
        await event.wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for event in events:
            nursery.start_soon(wait, event)
