"""The mesh as a nursery: what runs in it, and how it is wound down.

`open_engine` opens the nursery, and runs the user's block in it under one cancel scope, which a
failure cancels. Beside the block run a receive task and a writer task for each peer, the watchdog's
tasks, and a task that winds the mesh down. These are shielded from that cancellation, because they
must still tell the peers why this rank is leaving. They are cancelled once that is done, which
takes a second or two at most.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import partial

import trio

from ..errors import PeerFailed
from ..settings import Settings
from .engine import Engine
from .handle import MeshHandle
from .hooks import observer
from .interrupts import protected_context
from .outcome import (
    conclude,
    lone_error,
    outcome,
    own_failure,
    raise_unchanged,
    without,
)
from .session import logger
from .watchdog import Watchdog

#: Attaches a connection to every other rank, or fails the engine.
Connect = Callable[[Engine], Awaitable[None]]


@protected_context
@trio.lowlevel.enable_ki_protection
async def open_engine(
    rank: int,
    size: int,
    settings: Settings,
    connect: Connect,
    *,
    numbers: Sequence[int] | None = None,
    departs: bool = False,
) -> AsyncIterator[Engine]:
    """Run a mesh for as long as the block lasts.

    Args:
        numbers: The number by which messages name each rank, if that is not the rank itself.
        departs: Whether a block that ends normally closes without waiting for the other ranks.
            They go on, and only a call that needs this rank fails.
    """
    # Errors are held here until the mesh has been wound down, and raised at the very end.
    raised: BaseException | None = None
    escaped: BaseException | None = None
    mesh = None
    try:
        async with trio.open_nursery() as nursery:
            mesh = _Running(rank, size, settings, numbers, nursery)
            mesh.engine.session.departs = departs
            try:
                with mesh.engine.state.scope:
                    try:
                        await mesh.start(connect)
                        yield mesh.engine
                        await mesh.end()
                    except BaseException as error:
                        raised = error
                        raise
            except BaseException as error:
                escaped = error
            # The scope rebuilds a group even if it takes nothing out of it, so restore that.
            if raised is not None and without(raised, trio.Cancelled) is raised:
                escaped = raised
            await mesh.stop(escaped)
    except BaseExceptionGroup as group:
        # This is a KeyboardInterrupt that came while the nursery was closing.
        escaped = lone_error(group)
    finally:
        if mesh is not None:
            await mesh.release()

    if mesh is None:
        assert escaped is not None
        raise_unchanged(escaped)
    with mesh.contained():
        escaped = outcome(mesh.engine.state, escaped)
    try:
        if escaped is not None or mesh.engine.state.failure is not None:
            raise_unchanged(mesh.engine.state.error() if escaped is None else escaped)
    finally:
        # These frames are in the traceback, and a cycle would keep payloads alive.
        del raised, escaped


class _Running:
    """The tasks of one mesh.

    Invariants:
    - They outlive a cancelled body, to tell the peers why, and `stop` always ends them.
    - An error in any of them, or in a step of ending, is `contained`: it fails the mesh as this
      rank's own fault, unless that is decided already, and the next step is still taken.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        settings: Settings,
        numbers: Sequence[int] | None,
        nursery: trio.Nursery,
    ) -> None:
        self._nursery = nursery
        self._scopes: list[trio.CancelScope] = []
        self._drained = trio.Event()
        self.engine = engine = Engine(rank, size, settings, self._spawn, numbers)
        self._watchdog = Watchdog(engine.state, engine.waits, engine.session)
        self._spawn("wind down", self._wind_down)

    @contextmanager
    def contained(self) -> Iterator[None]:
        state, number = self.engine.state, self.engine.names.number(self.engine.rank)
        try:
            yield
        except Exception as error:
            if state.decided.is_set():
                logger.error("rank %d met an error while its mesh ended", number, exc_info=True)
                return
            cause = PeerFailed(state.rank, None, type(error).__name__)
            try:
                cause = own_failure(state.rank, error)
            except Exception:
                logger.error("rank %d cannot describe its own error", number, exc_info=True)
            cause.__cause__ = error
            state.fail(cause)

    def _spawn(self, name: str, task: Callable[[], Awaitable[None]]) -> None:
        self._scopes.append(scope := trio.CancelScope(shield=True))
        self._nursery.start_soon(self._run, scope, task, name=f"rank {self.engine.rank}: {name}")

    @trio.lowlevel.enable_ki_protection
    async def _run(self, scope: trio.CancelScope, task: Callable[[], Awaitable[None]]) -> None:
        with self.contained(), scope:
            await task()

    async def start(self, connect: Connect) -> None:
        engine, watchdog = self.engine, self._watchdog
        state, alarm, settings = engine.state, engine.waits.alarm, engine.settings
        self._spawn("watchdog", watchdog.watch_waits)
        self._spawn("keep links open", watchdog.keep_links_open)
        if (observe := observer.get()) is not None:
            observe(MeshHandle(engine))
        alarm.ring_by(engine.waits.now() + settings.stall_warning)
        try:
            await connect(engine)
        except BaseExceptionGroup as group:
            # The caller should not see the groups of the nurseries in which connections are made.
            raise_unchanged(lone_error(group))
        await trio.lowlevel.checkpoint()
        if state.failure is not None:
            raise state.error()
        alarm.set(math.inf)
        self._spawn("liveness", partial(watchdog.watch_hosts, settings.liveness))
        unresponsive = settings.unresponsive or math.inf
        self._spawn("responsiveness", partial(watchdog.watch_event_loops, unresponsive))
        state.open()

    async def end(self) -> None:
        with self.contained():
            await self.engine.session.end()

    async def _wind_down(self) -> None:
        state, session = self.engine.state, self.engine.session
        try:
            await state.decided.wait()
            if state.failure is not None:
                with self.contained():
                    await session.explain_failure()
                state.fail_abandoned()
                with self.contained():
                    session.announce_failure()
            await session.drain()
        finally:
            state.explained.set()
            self._drained.set()

    async def stop(self, escaped: BaseException | None) -> None:
        """The body has ended with `escaped`: tell the peers, and end the tasks."""
        state = self.engine.state
        try:
            with self.contained():
                conclude(state, escaped)
            state.fail_abandoned()
            state.body_ended.set()
            with trio.CancelScope(shield=True):
                await self._drained.wait()
        finally:
            for scope in self._scopes:
                scope.cancel()

    async def release(self) -> None:
        # A KeyboardInterrupt or an error in one step must not skip the others.
        with self.contained():
            async with AsyncExitStack() as stack:
                stack.callback(self.engine.session.discard_unread)
                stack.callback(self.engine.linker.close)
                for peer in reversed(self.engine.peers.values()):
                    stack.push_async_callback(peer.link.aclose, lost=peer.lost)
