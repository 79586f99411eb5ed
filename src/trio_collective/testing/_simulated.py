"""Runs a test once for each seed, on a virtual clock."""

import functools
import importlib
import logging
import os
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, TypeVarTuple

import trio
import trio.testing

from .._checks import as_int
from .._core import hooks
from .._text import printable
from ._clock import waiting_for_real_work
from ._detector import Watch, watching
from ._tasks import unsupported_trio, waiting_lines

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SEED_VARIABLE = "TRIO_COLLECTIVE_SEED"
_LOG_LINES_KEPT = 100

#: The seed of the enclosing `simulated` run.
current_seed: ContextVar[int] = ContextVar("current_seed", default=0)


class _Run(Protocol):
    def __call__(
        self,
        async_fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        clock: trio.abc.Clock | None = None,
        instruments: Sequence[trio.abc.Instrument] = (),
    ) -> T: ...


def simulated(seeds: Iterable[int]) -> _Run:
    """Return a stand-in for `trio.run` that runs its function once for each seed.

    Each run has a virtual clock that jumps whenever all tasks wait for a timer or for each other.
    While one waits for a thread, a subprocess or a real socket, the clock stands still for up to
    2 s, and then runs at real speed.

    The seed decides the order in which tasks run, and the luck of every `FakeNetwork` that has no
    seed of its own. The first failure is raised, with notes that name its seed and give that
    seed's log; otherwise the last run's result is returned.
    If ``TRIO_COLLECTIVE_SEED`` is set in the environment, only that seed is run.

    Use it as ``@pytest.mark.trio(run=simulated(range(100)))``, or call it:
    ``simulated(range(100))(async_fn, *args)``. Under Hypothesis's ``@given`` you must call it,
    because there pytest-trio ignores the mark's ``run``.

    Raises:
      TypeError, ValueError: `seeds` is not a collection of ints, or is empty.
    """
    if not isinstance(seeds, Iterable):
        raise TypeError(f"seeds must be ints, such as range(100) or [7], not {seeds!r}")
    chosen = [as_int(seed, "a seed") for seed in seeds]
    if not chosen:
        raise ValueError("seeds is empty, so the test would never run")

    def run(
        async_fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        clock: trio.abc.Clock | None = None,
        instruments: Sequence[trio.abc.Instrument] = (),
    ) -> T:
        __tracebackhide__ = True
        _refuse_trio_fixtures(async_fn)
        if not isinstance(clock, trio.testing.MockClock | None):
            raise TypeError(f"a simulated run needs a trio.testing.MockClock, not {clock!r}")
        clocks = _clocks(clock)
        for seed in _seed_to_replay() or chosen:
            clock, log = next(clocks), deque[str](maxlen=_LOG_LINES_KEPT)
            token = current_seed.set(seed)
            try:
                with _seeded_scheduler(seed), _copying_log(log, clock):
                    result = trio.run(
                        _watched,
                        lambda: async_fn(*args),
                        clock,
                        clock=clock,
                        instruments=instruments,
                    )
            except BaseException as error:
                if log:
                    title = "the end of the log" if len(log) == log.maxlen else "the log"
                    error.add_note("\n  ".join([f"{title} of seed {seed} alone:", *log]))
                error.add_note(f"with seed {seed}; to replay it, set {_SEED_VARIABLE}={seed}")
                raise
            finally:
                current_seed.reset(token)
        return result

    return run


def _clocks(given: trio.testing.MockClock | None) -> Iterator[trio.testing.MockClock]:
    """A clock at zero for each seed. The test may hold the given one, so that one is rewound."""
    while given is None:
        yield trio.testing.MockClock(autojump_threshold=0)
    rate, threshold = given.rate, given.autojump_threshold
    while True:
        trio.testing.MockClock.__init__(given)  # `jump` goes only forwards.
        if given.current_time() != 0:
            raise unsupported_trio("rewind the MockClock")
        given.rate, given.autojump_threshold = rate, threshold
        yield given


@contextmanager
def _copying_log(lines: deque[str], clock: trio.abc.Clock) -> Iterator[None]:
    """Copy what is logged. A handler would do, but it would silence `logging.basicConfig`."""
    make_record = logging.getLogRecordFactory()

    def make_and_copy(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        host, _ = hooks.identity.get() or ("test", 0)
        with suppress(Exception):  # A message that cannot be formatted is its handler's to report.
            text = printable(record.getMessage(), keep_newlines=True).replace("\n", "\n    ")
            lines.append(f"{clock.current_time():.3f} s {host} {record.levelname} {text}")
        return record

    logging.setLogRecordFactory(make_and_copy)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)


async def _watched(main: Callable[[], Awaitable[T]], clock: trio.testing.MockClock) -> T:
    __tracebackhide__ = True
    task = trio.lowlevel.current_task()
    meshes: list[hooks.Observed] = []

    def observe(mesh: hooks.Observed) -> None:
        meshes[:] = [*(other for other in meshes if not other.closed), mesh]

    def describe() -> str:
        lines = [f"a mesh: {mesh.describe()}" for mesh in meshes] + waiting_lines(task)
        return "\n".join(f"  {line}" for line in lines)

    hooks.observer.set(observe)
    watch = Watch(describe)
    try:
        with waiting_for_real_work(clock), watching(watch), watch.scope:
            result = await main()
    except BaseException as error:
        if watch.report is not None:
            error.add_note(watch.report)
        raise
    if watch.report is not None:
        raise RuntimeError(watch.report)
    return result


def _seed_to_replay() -> list[int]:
    text = os.environ.get(_SEED_VARIABLE, "")
    try:
        return [int(text)] if text else []
    except ValueError:
        raise ValueError(f"{_SEED_VARIABLE} must be an integer, not {text!r}") from None


def _refuse_trio_fixtures(async_fn: object) -> None:
    # pytest-trio would hand the second seed what the first had torn down, and it starts fixtures
    # in an order that depends on their addresses.
    if isinstance(async_fn, functools.partial):
        for name, value in async_fn.keywords.items():
            if type(value).__name__ == "TrioFixture":
                raise TypeError(
                    f"a simulated test cannot use the trio fixture {name!r}, which pytest-trio "
                    "cannot replay; set it up in the test, with `async with`"
                )


@contextmanager
def _seeded_scheduler(seed: int) -> Iterator[None]:
    """Seed trio's scheduler. It has no public way; these are the names that pytest-trio uses."""
    try:
        scheduler: Any = importlib.import_module("trio._core._run")
        generator: random.Random = scheduler._r
        state, was_deterministic = generator.getstate(), scheduler._ALLOW_DETERMINISTIC_SCHEDULING
    except (ImportError, AttributeError) as error:
        raise unsupported_trio("seed the scheduler") from error
    generator.seed(f"scheduler {seed}")
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    try:
        yield
    finally:
        generator.setstate(state)
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = was_deterministic
