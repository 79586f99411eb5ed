"""Runs a test once for each seed, on a virtual clock."""

import functools
import importlib
import os
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, TypeVarTuple

import trio
import trio.testing

from .._engine.hooks import Observed, observer
from ._detector import Watch, watching
from ._waits import waiting_lines

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SEED_VARIABLE = "TRIO_COLLECTIVE_SEED"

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

    Each run has a virtual clock that jumps whenever all tasks wait. The seed decides the order in
    which tasks run, and the luck of every `FakeNetwork` that has no seed of its own. The first
    failure is raised with a note that names its seed; otherwise the last run's result is returned.
    If ``TRIO_COLLECTIVE_SEED`` is set in the environment, only that seed is run.

    Use it as ``@pytest.mark.trio(run=simulated(range(100)))``, or call it:
    ``simulated(range(100))(async_fn, *args)``.
    """
    if not isinstance(seeds, Iterable):
        raise TypeError(f"seeds must be ints, such as range(100) or [7], not {seeds!r}")
    chosen = list(seeds)
    if not chosen:
        raise ValueError("seeds is empty, so the test would never run")
    for seed in chosen:
        if not isinstance(seed, int):
            raise TypeError(f"a seed must be an int, not {seed!r}")

    def run(
        async_fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        clock: trio.abc.Clock | None = None,
        instruments: Sequence[trio.abc.Instrument] = (),
    ) -> T:
        __tracebackhide__ = True
        _refuse_trio_fixtures(async_fn)
        if clock is None:
            clock = trio.testing.MockClock(autojump_threshold=0)
        if not isinstance(clock, trio.testing.MockClock):
            raise TypeError(f"a simulated run needs a trio.testing.MockClock, not {clock!r}")
        rate, threshold = clock.rate, clock.autojump_threshold
        for seed in _seed_to_replay() or chosen:
            # The test may hold this very clock, so it is rewound and not replaced.
            trio.testing.MockClock.__init__(clock, rate, threshold)
            token = current_seed.set(seed)
            try:
                with _seeded_scheduler(seed):
                    result = trio.run(
                        _watched, lambda: async_fn(*args), clock=clock, instruments=instruments
                    )
            except BaseException as error:
                error.add_note(f"with seed {seed}; to replay it, set {_SEED_VARIABLE}={seed}")
                raise
            finally:
                current_seed.reset(token)
        return result

    return run


async def _watched(main: Callable[[], Awaitable[T]]) -> T:
    __tracebackhide__ = True
    task = trio.lowlevel.current_task()
    meshes: list[Observed] = []

    def observe(mesh: Observed) -> None:
        meshes[:] = [*(other for other in meshes if not other.closed), mesh]

    def describe() -> str:
        lines = [f"a mesh: {mesh.describe()}" for mesh in meshes] + waiting_lines(task)
        return "\n".join(f"  {line}" for line in lines)

    observer.set(observe)
    watch = Watch(describe, lambda: meshes)
    try:
        with watching(watch), watch.scope:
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
        raise RuntimeError(
            f"simulated() cannot seed the scheduler of trio {trio.__version__}; "
            "use an older trio, or a newer trio-collective"
        ) from error
    generator.seed(f"scheduler {seed}")
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    try:
        yield
    finally:
        generator.setstate(state)
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = was_deterministic
