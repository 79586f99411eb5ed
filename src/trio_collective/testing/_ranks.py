"""Ranks as processes on the fake network: what `run_ranks` and `open_cluster` share."""

import math
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager

import trio

from .._checks import as_int
from .._core import hooks
from .._team import Member, team_observer
from .._text import name_ranks
from ._detector import Watch, add_note, logger, watching
from ._fabric import Fabric
from ._hooks import current_process
from ._incarnation import Incarnation, leaves
from ._network import FakeNetwork, attach
from ._signals import rank_signals, signals_intercepted
from ._tasks import (
    awaited_by_users_code,
    other_threads,
    waiting_lines,
    waits_for_descriptor,
    waits_for_thread,
)
from ._variables import own_variables

#: Seconds within which a team that could go on has done so. Its longest retry takes a minute.
_TEAMS_PATIENCE = 120


class RankSet:
    """The ranks of one block. Each runs shielded, and ends by itself, by a crash, or by `stop`."""

    def __init__(
        self, size: int, network: FakeNetwork, fabric: Fabric, nursery: trio.Nursery
    ) -> None:
        self.network, self.fabric = network, fabric
        self.hosts = [fabric.rank_host(rank) for rank in range(size)]
        #: In order of starting.
        self.incarnations: list[Incarnation] = []
        #: In order of ending.
        self.failures: list[Incarnation] = []
        self.latest: dict[int, Incarnation] = {}
        #: Set, and replaced, when a rank opens a mesh, crashes or ends.
        self.changed = trio.Event()
        self.watch = Watch(self.describe, lambda: fabric.medium.timers.pending)
        self.leaks: list[str] = []
        #: Cancels the daemons, when every rank has ended.
        self.daemons = ExitStack()
        self._nursery = nursery
        self._owner = trio.lowlevel.current_task()
        self._unended: dict[Incarnation, None] = {}
        self._last_logged = ""
        self._has_team = trio.Event()
        self._older_threads = other_threads()

    def start(self, rank: int, main: Callable[[], Awaitable[object]]) -> None:
        number = self.latest[rank].number + 1 if rank in self.latest else 0
        incarnation = Incarnation(rank, number, self.fabric.spawn(self.hosts[rank]))
        self._nursery.start_soon(self._run, incarnation, main, name=incarnation.name)
        self.incarnations.append(incarnation)
        self.latest[rank] = incarnation
        self._unended[incarnation] = None

    def start_daemon(self, main: Callable[[], Awaitable[object]]) -> None:
        """Run something that the ranks need until the last has ended, even if cancelled."""
        scope = trio.CancelScope(shield=True)
        self.daemons.callback(scope.cancel)

        async def run() -> None:
            with scope:
                await main()

        self._nursery.start_soon(run, name=main)

    def notify(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    async def wait_ended(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._unended:
            await self.changed.wait()

    async def stop(self) -> None:
        for incarnation in self._unended:
            incarnation.stopped_while_healthy = not any(mesh.closed for mesh in incarnation.meshes)
        with trio.CancelScope(shield=True):
            while self._unended:
                for incarnation in self._unended:
                    incarnation.scope.cancel()
                await self.changed.wait()

    def describe(self) -> str:
        alike: dict[tuple[str, ...], list[int]] = {}
        for rank in range(len(self.hosts)):
            state = self.latest[rank].describe() if rank in self.latest else ["never started"]
            alike.setdefault(tuple(state), []).append(rank)
        entries = [(name_ranks(ranks), *state) for state, ranks in alike.items()]
        entries += [
            (incarnation.name, *incarnation.describe())
            for incarnation in self._unended
            if incarnation is not self.latest[incarnation.rank]
        ]
        rank_tasks = {
            incarnation.task for incarnation in self._unended if incarnation.task is not None
        }
        if lines := waiting_lines(self._owner, skip=rank_tasks):
            entries.append(("the test", "waiting", *lines))
        text = [f"  {who}: " + "\n    ".join(state) for who, *state in entries]
        if self.fabric.partitioned:
            text.append("  the network is partitioned")
        return "\n".join(text)

    def log_cut_short(self) -> None:
        """Say where the ranks are, once, when the test stops waiting for them."""
        states = repr([incarnation.describe() for incarnation in self._unended])
        if self._unended and self.watch.report is None and states != self._last_logged:
            self._last_logged = states
            logger.warning("the test stopped waiting for its ranks\n%s", self.describe())

    async def end_if_teams_are_stuck(self) -> None:
        """Give up once the user's code has stopped for good, although the run is never idle.

        A team's members redial and ping each other for ever, so the detector, which waits until no
        timer is left, would never speak.
        """
        await self._has_team.wait()
        before = None
        while True:
            await hooks.RoutineTimer.sleep(_TEAMS_PATIENCE)
            with hooks.RoutineTimer.hidden():
                now = None if self._something_is_pending() else awaited_by_users_code()
            if now is not None and now == before:
                return self.watch.give_up()
            before = now

    def _something_is_pending(self) -> bool:
        members = (member for incarnation in self._unended for member in incarnation.members)
        return (
            # Only the network's long timers count, since some redial is nearly always on its way.
            self.fabric.medium.timers.pending_after(trio.current_time() + _TEAMS_PATIENCE / 10)
            or any(thread not in self._older_threads for thread in other_threads())
            or any(member.gives_up_at < math.inf for member in members if not member.closed)
            or waits_for_descriptor(trio.lowlevel.current_statistics())
            or waits_for_thread()
        )

    async def _run(self, incarnation: Incarnation, main: Callable[[], Awaitable[object]]) -> None:
        __tracebackhide__ = True

        def observe_mesh(mesh: hooks.Observed) -> None:
            incarnation.add_mesh(mesh)
            self.notify()

        def observe_member(member: Member) -> None:
            incarnation.members.add(member)
            self._has_team.set()
            self.notify()

        incarnation.task = trio.lowlevel.current_task()
        hooks.identity.set(incarnation.place)
        hooks.keep_open_every.set(math.inf)
        hooks.observer.set(observe_mesh)
        team_observer.set(observe_member)
        rank_signals.set(incarnation.signals)
        current_process.set(incarnation.process)
        try:
            with incarnation.scope:
                if not incarnation.scope.cancel_called:
                    value = await main()
                    incarnation.value = None if incarnation.crashed else value
                self.leaks += [
                    f"{incarnation.name} left {sock!r} open" for sock in incarnation.process.sockets
                ]
        except BaseException as error:
            if any(isinstance(leaf, KeyboardInterrupt | GeneratorExit) for leaf in leaves(error)):
                raise
            clean_exit = isinstance(error, SystemExit) and error.code in (0, None)
            if not (incarnation.crashed or clean_exit):
                incarnation.error = error
                self.failures.append(incarnation)
        finally:
            incarnation.end()
            del self._unended[incarnation]
            self.notify()


@asynccontextmanager
async def open_ranks(size: int, network: FakeNetwork | None) -> AsyncIterator[RankSet]:
    """Like a nursery of ranks, except that the body's exception leaves the block as itself.

    A rank's exception stays in its `Incarnation`. A stuck run is a `RuntimeError`.
    """
    __tracebackhide__ = True
    size = as_int(size, "size")
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    await trio.lowlevel.checkpoint()
    network = FakeNetwork() if network is None else network
    failure: BaseException | None = None
    async with attach(network) as fabric, trio.open_nursery() as nursery:
        ranks = RankSet(size, network, fabric, nursery)
        with watching(ranks.watch), own_variables(), signals_intercepted(), ranks.daemons:
            ranks.start_daemon(ranks.end_if_teams_are_stuck)
            try:
                with ranks.watch.scope:
                    yield ranks
                    await ranks.wait_ended()
            except BaseException as error:
                failure = error
                if any(isinstance(e, trio.Cancelled | trio.TooSlowError) for e in leaves(error)):
                    ranks.log_cut_short()
            await ranks.stop()
    try:
        if failure is not None:
            if ranks.watch.report is not None:
                add_note(failure, ranks.watch.report)
            raise failure
    finally:
        del failure  # Its traceback holds this frame.
    if ranks.watch.report is not None:
        raise RuntimeError(ranks.watch.report)
    if ranks.leaks and not ranks.failures:
        warnings.warn("; ".join(ranks.leaks), ResourceWarning, stacklevel=1)
