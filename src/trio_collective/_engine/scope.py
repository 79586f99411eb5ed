"""The mesh as a nursery: what runs in it, and what comes out of the `async with`."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from .._settings import Settings
from . import ending
from .core import Engine, logger
from .deadlock import DeadlockFinder
from .herald import Herald, lone_error, own_failure
from .hooks import observer
from .inquiry import Inquirer
from .tcp import KernelSocket
from .watchdog import watch_hosts, watch_waits

#: Attaches a connection to every other rank, or fails the engine.
Connect = Callable[[Engine], Awaitable[None]]


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_engine(
    rank: int, size: int, settings: Settings, connect: Connect
) -> AsyncIterator[Engine]:
    # Errors are held here, and raised outside the nursery, which would wrap them in a group.
    raised: BaseException | None = None
    escaped: BaseException | None = None
    engine = None
    try:
        async with trio.open_nursery() as nursery:
            engine = Engine(rank, size, settings, nursery)
            herald, drained = _start(engine)
            try:
                with engine.scope:
                    try:
                        await _connect(engine, connect)
                        await _enter(engine)
                        yield engine
                        await ending.end(engine)
                    except BaseException as error:
                        raised = error
                        raise
            except BaseException as error:
                escaped = error
            # The scope rebuilds a group even when it takes nothing out of it.
            if raised is not None and _without(raised, _is_cancelled) is raised:
                escaped = raised
            _conclude(engine, herald, escaped)
            try:
                with trio.CancelScope(shield=True):
                    await drained.wait()
            finally:
                engine.stop_tasks()
    except BaseExceptionGroup as group:
        # A KeyboardInterrupt that came while the nursery was closing.
        escaped = lone_error(group)
    finally:
        if engine is not None:
            await _release(engine)

    assert engine is not None
    outcome = _outcome(engine, escaped)
    try:
        if outcome is not None:
            _raise_unchanged(outcome)
    finally:
        # These frames are in the traceback, and a cycle would keep payloads alive.
        del outcome, raised, escaped


def _start(engine: Engine) -> tuple[Herald, trio.Event]:
    inquirer = Inquirer(engine)
    herald, drained = Herald(engine, inquirer), trio.Event()

    async def wind_down() -> None:
        try:
            await engine.decided.wait()
            if engine.failure is not None:
                await herald.announce()
            await ending.drain(engine)
        finally:
            drained.set()

    engine.spawn("watchdog", watch_waits, engine, DeadlockFinder(engine), inquirer)
    engine.spawn("wind down", wind_down)
    if (observe := observer.get()) is not None:
        observe(engine)
    return herald, drained


async def _connect(engine: Engine, connect: Connect) -> None:
    engine.alarm.ring_by(engine.now() + engine.settings.stall_warning)
    try:
        await connect(engine)
    except BaseExceptionGroup as group:
        # The nurseries in which connections are made are no business of the caller's.
        _raise_unchanged(lone_error(group))


async def _enter(engine: Engine) -> None:
    await trio.lowlevel.checkpoint()
    if engine.failure is not None:
        raise engine.error()
    engine.alarm.set(math.inf)
    engine.spawn("liveness", watch_hosts, engine)
    # Virtual time stands still while a call polls, and a peer in this process needs no waking.
    engine.poller.enabled = all(
        isinstance(peer.link.inline, KernelSocket)
        and engine.places.get(peer.rank) != engine.places[engine.rank]
        for peer in engine.peers.values()
    )
    engine.entered.set()
    logger.info("rank %d of %d is connected", engine.rank, engine.size)


def _is_cancelled(error: BaseException) -> bool:
    return isinstance(error, trio.Cancelled)


def _is_deadline(error: BaseException) -> bool:
    return isinstance(error, trio.Cancelled | trio.TooSlowError)


def _without(
    error: BaseException | None, unwanted: Callable[[BaseException], bool]
) -> BaseException | None:
    """`error` less the leaves that are `unwanted`: the same object, if none is."""
    if isinstance(error, BaseExceptionGroup):
        matched, rest = error.split(unwanted)
        return error if matched is None else rest
    return None if error is None or unwanted(error) else error


def _less_failure(engine: Engine, error: BaseException | None) -> BaseException | None:
    return _without(error, lambda leaf: leaf is engine.abandoned or leaf in engine.causes)


def _conclude(engine: Engine, herald: Herald, escaped: BaseException | None) -> None:
    """Decide what the other ranks are told, now that the body has ended."""
    own = _less_failure(engine, escaped)
    if own is not None and not engine.decided.is_set():
        engine.fail(own_failure(engine.rank, own))
    elif own is not None and engine.abandoned and not herald.told and _without(own, _is_deadline):
        # The call was cancelled because of this error, so this is the first cause.
        engine.record(own_failure(engine.rank, own))
    engine.body_ended.set()


async def _release(engine: Engine) -> None:
    engine.closed = True
    # A KeyboardInterrupt in one close must not skip the others.
    async with AsyncExitStack() as stack:
        stack.callback(ending.discard_unread, engine)
        for peer in reversed(engine.peers.values()):
            stack.push_async_callback(peer.link.aclose)


def _outcome(engine: Engine, escaped: BaseException | None) -> BaseException | None:
    """What the block raises: the body's own error first, and each cause of a failure once."""
    own = _less_failure(engine, escaped)
    if own is None:
        return None if engine.failure is None else engine.error()
    if engine.abandoned is not None:
        _note_on_timeouts(own, str(engine.abandoned))
    if own is escaped or engine.abandoned is not None:
        return own
    if _without(own, _is_cancelled) is None:
        # As in a nursery, an error goes before a cancellation, which is delivered again.
        return engine.error()
    assert isinstance(own, BaseExceptionGroup)
    return BaseExceptionGroup(own.message, [*own.exceptions, engine.error()])


def _note_on_timeouts(error: BaseException, note: str) -> None:
    if isinstance(error, BaseExceptionGroup):
        for part in error.exceptions:
            _note_on_timeouts(part, note)
    elif _is_deadline(error):
        # A scope outside the block has yet to make its TooSlowError, with this as the context.
        error.add_note(note)


def _raise_unchanged(error: BaseException) -> None:
    # A plain `raise` here would make what the body raised the context of its own replacement.
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context
