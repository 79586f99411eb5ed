"""The steps of a program, other than single collectives.

Each has the `ranks` that take part, and a `run` for one of them. Every rank takes a lane's steps
in one order, so a program can only stall where a step is made to.
"""

import contextlib
import functools
import itertools

import attrs
import trio

from .collectives import Collective, noise

#: A mailbox send of more than this cannot be cancelled without failing the mesh.
_ONE_PIECE = 1_000_000


@attrs.frozen
class Work:
    """One rank is busy, and the others may have to wait."""

    rank: int
    seconds: float

    @property
    def ranks(self):
        return (self.rank,)

    async def run(self, actor, lane):
        await trio.sleep(self.seconds)


@attrs.frozen
class Mail:
    """Letters, with one task for each pair's sending and one or more for receiving."""

    serial: int
    #: Source, target and length.
    letters: tuple[tuple[int, int, int], ...]
    by_source: bool = False
    poll: float | None = None

    @property
    def ranks(self):
        return tuple(sorted({rank for letter in self.letters for rank in letter[:2]}))

    def between(self, source, target):
        return [
            noise(length, self.serial, number)
            for number, (*pair, length) in enumerate(self.letters)
            if pair == [source, target]
        ]

    async def run(self, actor, lane):
        box = actor.mesh.mailbox(f"box {self.serial}")
        sources = [source for source, target, _ in self.letters if target == actor.rank]
        received = []

        async def receive(source, count):
            take = functools.partial(box.receive, source=source)
            for _ in range(count):
                received.append(await actor.call(None, take, poll=self.poll))
                self.check(actor, received, complete=len(received) == len(sources))

        async with trio.open_nursery() as nursery:
            for rank in self.ranks:
                if self.between(actor.rank, rank):
                    nursery.start_soon(self.send, actor, rank)
                if self.by_source and rank in sources:
                    nursery.start_soon(receive, rank, sources.count(rank))
            if not self.by_source:
                await receive(None, len(sources))

    async def send(self, actor, target):
        name = f"box {self.serial}"
        for value in self.between(actor.rank, target):
            post = functools.partial(actor.mesh.mailbox(name).send, value, to=target)
            if len(value) < _ONE_PIECE:
                await actor.call(None, post, poll=self.poll)
            else:
                await actor.call(("mailbox.send", name), post)

    def check(self, actor, received, *, complete):
        for source in range(actor.mesh.size):
            values = [message.value for message in received if message.source == source]
            sent = self.between(source, actor.rank)
            actor.expect(values == (sent if complete else sent[: len(values)]), self)


@attrs.frozen
class LastMail:
    """One rank reads its mail until all the others have finished."""

    collector: int
    mail: Mail

    @property
    def ranks(self):
        return (self.collector, *self.mail.ranks)

    async def run(self, actor, lane):
        if actor.rank != self.collector:
            return await self.mail.send(actor, self.collector)
        received = [message async for message in actor.mesh.mailbox(f"box {self.mail.serial}")]
        self.mail.check(actor, received, complete=True)


@attrs.frozen
class Ticks:
    """A loop that `stopper` asks to stop at tick `last`, unless another loop's request is first."""

    serial: int
    group: int | str
    members: tuple[int, ...]
    interval: float
    stopper: int
    last: int

    @property
    def ranks(self):
        return self.members

    async def run(self, actor, lane):
        mesh, history = actor.mesh, actor.history
        ticks = mesh.group(self.group, self.members).on_lane(lane).ticks(self.interval)
        for count in itertools.count():
            tick = await actor.call(("ticks", self.group), lambda: anext(ticks, None))
            if tick is None:
                break
            actor.expect(tick == count <= self.last, self)
            if (actor.rank, tick) == (self.stopper, self.last):
                history.stop_requested = True
                mesh.request_stop()
        actor.expect(history.stop_requested, self)
        actor.expect(history.tick_counts.setdefault(self.serial, count) == count, self)
        await actor.call(None, mesh.wait_stop_requested)


def _along(serial, ranks, place, *, root, size=8):
    """A broadcast between the rank at `place` in a ring, as member 0, and the next, as member 1."""
    place %= len(ranks)
    pair = (ranks[place], ranks[(place + 1) % len(ranks)])
    return Collective(serial + place, "broadcast", f"ring {serial}.{place}", pair, size, root)


@attrs.frozen
class NearDeadlock:
    """Each rank waits for the next, but the first under a deadline, after which it gives way."""

    serial: int
    ranks: tuple[int, ...]
    patience: float

    async def run(self, actor, lane):
        place = self.ranks.index(actor.rank)
        receive = _along(self.serial, self.ranks, place, root=1)
        send = _along(self.serial, self.ranks, place - 1, root=1)
        if place == 0:
            with trio.move_on_after(self.patience) as deadline:
                await receive.run(actor, lane)
            actor.expect(deadline.cancelled_caught, self)
        for call in (send, receive) if place == 0 else (receive, send):
            await call.run(actor, lane)


@attrs.frozen
class Ring:
    """A deadlock: each rank waits for a frame from the next, or floods it and waits for credit."""

    serial: int
    ranks: tuple[int, ...]
    floods: tuple[bool, ...]
    size: int

    async def run(self, actor, lane):
        place = self.ranks.index(actor.rank)
        root = 0 if self.floods[place] else 1
        call = _along(self.serial, self.ranks, place, root=root, size=self.size)
        while True:
            actor.history.came_to_rest[actor.rank] = trio.current_time()
            await call.run(actor, lane)
            actor.expect(self.floods[place], self)


@attrs.frozen
class WrongCall:
    """`culprit` makes the call `wrong` where the others make `right`. None stands for no call."""

    #: What differs.
    mistake: str
    culprit: int
    right: Collective | None
    wrong: Collective | None
    #: Keeps all on this lane. A cycle of waits through other lanes or mail is no `Deadlock`.
    fence: Collective | None

    @property
    def ranks(self):
        return (self.right or self.wrong).members

    async def run(self, actor, lane):
        own, fence = self.right, self.fence
        if actor.rank == self.culprit:
            actor.history.strike(actor)
            own = self.wrong
            await self.stray(actor, lane)
            if fence and own:
                fence = attrs.evolve(fence, members=own.members)
        for call in filter(None, (own, fence)):
            await call.run(actor, lane)

    async def stray(self, actor, lane):
        """Make a mistake that comes before the call."""
        if self.mistake == "refused":
            group = actor.mesh.group(self.right.group, self.ranks).on_lane(lane)
            with contextlib.suppress(TypeError):
                await group.all_gather_object(lambda: "cannot be encoded")
        elif self.mistake == "mailbox":
            target = next(rank for rank in self.ranks if rank != actor.rank)
            await actor.mesh.mailbox(self.right.group).send("for nobody", to=target)
