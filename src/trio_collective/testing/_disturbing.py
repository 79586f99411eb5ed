"""Random crashes and cuts, for `Cluster.disturb`."""

import itertools
import random
from collections.abc import Callable
from functools import partial

import trio

from ._detector import logger
from ._ranks import RankSet

# Faults that follow each other within milliseconds hit a recovery while it is under way. Only the
# long pauses let a cut outlast `Settings.liveness`, and let the ranks get some work done.
_PAUSES = (0.001, 0.01, 0.1, 1.0, 5.0, 20.0, 60.0)

#: What a step is called in the log, and what takes it.
_Step = tuple[str, Callable[[], None]]


class Disturber:
    """Takes random steps, and remembers them for the report of a test that fails."""

    def __init__(self, ranks: RankSet, restart: Callable[[int], None]) -> None:
        self.story: list[str] = []
        self._ranks, self._restart = ranks, restart
        self._cuts: list[tuple[int, int]] = []
        self._luck = random.Random(f"disturbances {ranks.fabric.seed}")

    async def run(self, seconds: float) -> None:
        # A short disturbance needs short pauses, or it could pass without any fault.
        pauses = [min(pause, seconds / 4) for pause in _PAUSES]
        try:
            with trio.move_on_after(seconds):
                while True:
                    await trio.sleep(self._luck.uniform(0, self._luck.choice(pauses)))
                    self._take_random_step()
        finally:
            for step in self._heals():
                self._take(step)
        for step in self._restarts():
            self._take(step)

    def _take_random_step(self) -> None:
        # Repairs are twice as likely as faults, so that the cluster is often able to work.
        kinds = [self._crashes(), self._new_cuts(), *[self._restarts(), self._heals()] * 2]
        if possible := [steps for steps in kinds if steps]:
            self._take(self._luck.choice(self._luck.choice(possible)))

    def _take(self, step: _Step) -> None:
        name, action = step
        self.story.append(f"{trio.current_time():.3f} s: {name}")
        logger.warning("disturb: %s", name)
        action()
        self._ranks.notify()

    def _crashes(self) -> list[_Step]:
        latest = self._ranks.latest.values()
        return [(f"crash rank {one.rank}", one.crash) for one in latest if one.running]

    def _restarts(self) -> list[_Step]:
        """Like a supervisor, restart the ranks that died, and leave those that returned."""
        latest = self._ranks.latest.values()
        dead = [one.rank for one in latest if one.died]
        return [(f"restart rank {rank}", partial(self._restart, rank)) for rank in dead]

    def _new_cuts(self) -> list[_Step]:
        """Each cut of one pair, and each cut that leaves one rank alone."""
        ranks = range(len(self._ranks.hosts))
        whole = [pair for pair in itertools.combinations(ranks, 2) if pair not in self._cuts]
        cuts = {f"cut rank {a} from rank {b}": [(a, b)] for a, b in whole}
        cuts |= {f"cut off rank {rank}": [p for p in whole if rank in p] for rank in ranks}
        return [(name, partial(self._cut, pairs)) for name, pairs in cuts.items() if pairs]

    def _heals(self) -> list[_Step]:
        return [(f"heal ranks {a} and {b}", partial(self._heal, a, b)) for a, b in self._cuts]

    def _cut(self, pairs: list[tuple[int, int]]) -> None:
        self._cuts += pairs
        for a, b in pairs:
            self._ranks.network.partition(a, b)

    def _heal(self, a: int, b: int) -> None:
        self._cuts.remove((a, b))
        self._ranks.network.heal(a, b)
