"""Carries out a plan, and writes down what happened. It judges nothing but returned data."""

import functools
import math
from contextlib import asynccontextmanager

import attrs
import trio

from trio_collective import Listener, Settings, join_mesh, open_mesh
from trio_collective._core.engine.hooks import observer
from trio_collective.testing import FakeNetwork, open_cluster

from .plan import Kind
from .scheduling import Supervisor

#: Virtual seconds after which a run counts as hung. Polling ranks would keep it going for ever.
_HORIZON = 5000
_PORT = 7000


class Injected(Exception):
    pass


class Hostile(Injected):
    def __getattr__(self, name):
        raise KeyError(name)

    def __eq__(self, other):
        return other.code

    __hash__ = None


@attrs.define
class History:
    actors: list["Actor"] = attrs.Factory(list)
    #: When the fault struck, and where its victim was: "connecting", "body" or "ending".
    struck_at: float | None = None
    stage: str | None = None
    #: What held of the whole mesh at that moment.
    all_had_entered: bool = False
    all_bodies_had_ended: bool = False
    #: The method and group of the call that was cancelled, if it is one that can be abandoned.
    cancelled_call: tuple | None = None
    #: When each rank of a deadlock entered its last call.
    came_to_rest: dict[int, float] = attrs.Factory(dict)
    stop_requested: bool = False
    tick_counts: dict[int, int] = attrs.Factory(dict)
    wrong_data: list[str] = attrs.Factory(list)
    #: The ranks that never ended, with the calls that they wait in.
    hung: dict[int, object] = attrs.Factory(dict)
    tasks_leaked: int = 0

    def strike(self, victim):
        self.struck_at = trio.current_time()
        self.stage = "ending" if victim.body_ended else "body" if victim.mesh else "connecting"
        self.all_had_entered = all(actor.mesh for actor in self.actors)
        self.all_bodies_had_ended = all(actor.body_ended for actor in self.actors)


class Actor:
    """One rank: it runs its part of the program, and remembers how that ended."""

    def __init__(self, rank, plan, history, supervisor, due):
        self.rank, self.history = rank, history
        self._plan, self._supervisor, self._due = plan, supervisor, due
        self._fault = plan.fault.kind if rank == plan.fault.victim else None
        self._steps_begun = 0
        self._calls = {}
        self.block = trio.CancelScope()
        self.mesh = None
        #: Has a key for this rank, and for each with which it has finished a handshake.
        self.places = {}
        self.body_ended = self.crashed = False
        #: What left the body, and what left the `async with`.
        self.body_error = self.error = None
        self.left_at = None

    @property
    def left_normally(self):
        return not (self.error or self.crashed or self.block.cancelled_caught)

    async def main(self):
        self._supervisor.adopt(self.rank)
        observer.set(functools.partial(self._observe, observer.get()))
        await trio.sleep(self._plan.arrivals[self.rank])
        self._reach("start")
        try:
            with self.block:
                async with self._open() as self.mesh:
                    try:
                        await self._body()
                    except BaseException as error:
                        self.body_error = error
                        raise
                    self.body_ended = not self.crashed
        except BaseException as error:
            if self.crashed or isinstance(error, KeyboardInterrupt):
                raise
            self.error = error
        self.left_at = trio.current_time()
        self.history.tasks_leaked += len(self._supervisor.tasks[self.rank]) - 1

    def _observe(self, clusters_observer, mesh):
        self.places = mesh.places
        clusters_observer(mesh)

    @asynccontextmanager
    async def _open(self):
        plan = self._plan
        settings = Settings(
            window=plan.windows[self.rank], liveness=plan.liveness, unresponsive=plan.unresponsive
        )
        options = {"timeout": plan.connect_timeout, "settings": settings}
        if plan.by_rendezvous:
            opening = join_mesh(**options)
        else:
            addresses = [f"rank{rank}:{_PORT}" for rank in range(plan.size)]
            listener = await Listener.bind(f"rank{self.rank}", _PORT)
            opening = open_mesh(self.rank, listener, addresses, **options)
        async with opening as mesh:
            yield mesh

    async def _body(self):
        if self._fault not in (Kind.RAISE_IN_SIBLING, Kind.RAISE_DURING_PAUSE):
            return await self._program()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._sibling)
            try:
                await self._program()
            except trio.Cancelled:
                if self.history.struck_at is not None:
                    with trio.CancelScope(shield=True):
                        await trio.sleep(self._plan.fault.unwinding)
                raise
            self._due.set()

    async def _sibling(self):
        await self._due.wait()
        self._raise()

    def _raise(self):
        self._fault = None
        self.history.strike(self)
        raise (Hostile if self._plan.fault.hostile else Injected)("on purpose")

    async def _program(self):
        for phase in self._plan.program:
            if len(phase) == 1:
                await self._lane(*next(iter(phase.items())))
                continue
            async with trio.open_nursery() as nursery:
                for lane in phase.items():
                    nursery.start_soon(self._lane, *lane)
        self._reach("end")
        if self._fault is Kind.RAISE:
            self._raise()

    async def _lane(self, lane, steps):
        for step in steps:
            if self.rank in step.ranks:
                if self._fault is Kind.RAISE and self._due.is_set():
                    self._raise()
                self._reach(self._steps_begun)
                self._steps_begun += 1
                await step.run(self, lane)

    def _reach(self, point):
        fault = self._plan.fault
        if (self.rank, point) == (fault.victim, fault.after):
            self._supervisor.set_after(self._due, self.rank, fault.turns)

    async def call(self, name, make, *, poll=None):
        """Make a call, and again whenever it is cancelled: it did not happen, or the mesh fails."""
        patience = poll or math.inf
        while True:
            with trio.move_on_after(patience) as scope:
                self._calls[scope] = None if poll else name
                if self._fault is Kind.CANCEL_CALL and self._due.is_set():
                    self.cancel_call()
                try:
                    return await make()
                finally:
                    del self._calls[scope]
            patience *= 2

    def cancel_call(self):
        """Cancel the oldest call in progress. With none, `call` does it to the next."""
        if self._fault is Kind.CANCEL_CALL and self._calls:
            self._fault = None
            self.history.strike(self)
            scope, self.history.cancelled_call = next(iter(self._calls.items()))
            scope.cancel()

    def plant_an_error(self):
        """The next frame that any receive task finds makes it raise."""

        def fail(*_):
            if self.history.struck_at is None:
                self.history.strike(self)
            raise Injected("on purpose")

        for peer in self.mesh._engine.peers.values():
            peer.admit = peer.control = fail

    def expect(self, holds, step):
        if not holds:
            self.history.wrong_data.append(f"rank {self.rank} in {step}")


async def carry_out(plan):
    """Return the `History`. A socket that a rank leaves open is a `ResourceWarning`."""
    history, due = History(), trio.Event()
    supervisor = Supervisor(plan.size, plan.fault.paused)
    history.actors = [Actor(rank, plan, history, supervisor, due) for rank in range(plan.size)]
    network = FakeNetwork(latency=plan.latency, buffer_size=plan.buffer_size)
    tasks_before = trio.lowlevel.current_statistics().tasks_living
    trio.lowlevel.add_instrument(supervisor)
    async with open_cluster(plan.size, network=network) as cluster:
        for actor in history.actors:
            cluster.start(actor.main, ranks=[actor.rank])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_inject, plan.fault, due, history, cluster, network, supervisor)
            with trio.move_on_after(_HORIZON):
                await cluster.outcomes()
            nursery.cancel_scope.cancel()
        for actor in history.actors:
            if actor.left_at is None and not actor.crashed:
                history.hung[actor.rank] = actor.mesh and actor.mesh.statistics().waits
                actor.crashed = True
                cluster.crash(actor.rank)
    history.tasks_leaked += trio.lowlevel.current_statistics().tasks_living - tasks_before
    return history


async def _inject(fault, due, history, cluster, network, supervisor):
    await due.wait()
    victim = history.actors[fault.victim]
    if victim.left_at is not None:
        return
    match fault.kind:
        case Kind.CRASH:
            history.strike(victim)
            victim.crashed = True
            cluster.crash(victim.rank)
        case Kind.CANCEL_BLOCK:
            history.strike(victim)
            victim.block.cancel()
        case Kind.CANCEL_CALL:
            victim.cancel_call()
        case Kind.OWN_ERROR:
            victim.plant_an_error()
        case Kind.PAUSE | Kind.FREEZE:
            history.strike(victim)
            await supervisor.pause(fault.seconds)
        case Kind.RAISE_DURING_PAUSE:
            await supervisor.pause(fault.seconds)
        case Kind.SHORT_PARTITION | Kind.LONG_PARTITION:
            history.strike(victim)
            network.partition(*fault.sides, one_way=fault.one_way)
            await trio.sleep(fault.seconds)
            network.heal()
