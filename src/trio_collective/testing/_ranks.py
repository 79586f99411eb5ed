"""Ranks as processes on the fake network: what `run_ranks` and `open_cluster` share."""

import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress

import attrs
import trio

from .._checks import as_int
from .._core import CollectiveError, hooks
from .._text import name_ranks, printable
from ._detector import Watch, add_note, logger, watching
from ._fabric import Fabric, Process
from ._hooks import current_process
from ._network import FakeNetwork, attach
from ._signals import RankSignals, rank_signals, signals_intercepted
from ._tasks import waiting_lines
from ._variables import own_variables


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
    signals: RankSignals = attrs.Factory(lambda self: RankSignals(self.crash), takes_self=True)
    ever_connected: bool = False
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
    def failed_by_itself(self) -> bool:
        """Whether it raised anything but the errors with which a mesh ends."""
        return self.error is not None and not all(
            isinstance(leaf, CollectiveError) for leaf in _leaves(self.error)
        )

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
        state = "; ".join(mesh.describe() for mesh in self.meshes) or "not in a mesh"
        return ["crashed" if self.crashed else state, *waiting_lines(self.task)]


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

    async def _run(self, incarnation: Incarnation, main: Callable[[], Awaitable[object]]) -> None:
        __tracebackhide__ = True

        def observe(mesh: hooks.Observed) -> None:
            incarnation.ever_connected |= any(
                other.entered.is_set() for other in incarnation.meshes
            )
            incarnation.meshes = [
                *(other for other in incarnation.meshes if not other.closed),
                mesh,
            ]
            self.notify()

        incarnation.task = trio.lowlevel.current_task()
        hooks.identity.set((incarnation.process.host.name, incarnation.process.pid))
        hooks.observer.set(observe)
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
            if any(isinstance(leaf, KeyboardInterrupt | GeneratorExit) for leaf in _leaves(error)):
                raise
            clean_exit = isinstance(error, SystemExit) and error.code in (0, None)
            if not (incarnation.crashed or clean_exit):
                incarnation.error = error
                self.failures.append(incarnation)
        finally:
            incarnation.process.end()
            incarnation.ever_connected |= any(mesh.entered.is_set() for mesh in incarnation.meshes)
            incarnation.ended, incarnation.task, incarnation.meshes = True, None, []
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
            try:
                with ranks.watch.scope:
                    yield ranks
                    await ranks.wait_ended()
            except BaseException as error:
                failure = error
                if any(isinstance(e, trio.Cancelled | trio.TooSlowError) for e in _leaves(error)):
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
    return printable("; ".join(dict.fromkeys(map(_first_line, _leaves(error)))))


def _first_line(error: BaseException) -> str:
    with suppress(Exception):  # Any method of a user's exception may raise.
        return f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")
    return type(error).__name__


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error
