"""The fuzz target for a team's own connections, and its seeds. See tests/core/wire/fuzz.

An input is a byte that picks the situation, an introduction, and statuses, one message a line.
Each line goes to every parser, and then all go to a real member on the fake network.
"""

import contextlib

import attrs
import trio
from trio.testing import MockClock

from trio_collective import CollectiveErrorGroup, Settings, join_team
from trio_collective._core.wire import records
from trio_collective._core.wire.limits import WireError
from trio_collective._team.messages import (
    GONE,
    INSIDE,
    STOPPED,
    VERSION,
    WAITING,
    Introduction,
    MemberStatus,
    Proposal,
    Roster,
    read_introduction,
    read_offer,
    read_roster,
    read_status,
)
from trio_collective._team.safety import Offer, Record
from trio_collective.testing import open_cluster

from .script import YOU, answer_once, call, framed

VOTERS = ("rank0:29400", "rank1:29400")
PEER, OTHER = "rank1:29400#peer", "rank2:29400#other"
SECRET = "secret"
MESH_PORT = 5000


def team(data):
    """Bits of the first byte: the script dials, the member leaves, statuses are not framed."""
    mode, lines = (data[0] if data else 0), data[1:].split(b"\n")[:8]
    for line in lines:
        for read in (
            read_introduction,
            read_offer,
            read_roster,
            lambda body: read_status(body, PEER),
        ):
            try:
                encoded = records.dumps(read(line))
            except WireError as error:
                assert len(str(error)) < 2000
            else:
                assert records.dumps(read(encoded)) == encoded
    if b"Introduction" in lines[0]:
        trio.run(_meet, mode, lines, clock=MockClock(autojump_threshold=0))


async def _meet(mode, lines):
    def frames(life):
        bodies = [line.replace(YOU.encode(), life.encode()) for line in lines[1:]]
        return bodies if mode & 4 else map(framed, bodies)

    async def script():
        with trio.move_on_after(1), contextlib.suppress(OSError):
            await trio.sleep(0.001)
            if mode & 1:
                await call("rank0", 29400, SECRET, lines[0], frames)
            else:
                await answer_once(29400, SECRET, lines[0], frames)

    async def member():
        try:
            options = {"bind": f"rank0:{MESH_PORT}-5001", "timeout": 1.5, "give_up_after": 1}
            async with join_team(VOTERS[0], VOTERS, settings=settings, **options) as team:
                async for generation in team:
                    async with generation:
                        if mode & 2:
                            team.leave()
        except CollectiveErrorGroup as group:
            for cause in group.exceptions:
                text = "\n".join([str(cause), *getattr(cause, "__notes__", ())])
                assert all(line.isprintable() for line in text.split("\n"))

    settings = Settings(secret=SECRET)
    async with open_cluster(2) as cluster:
        cluster.start(member, ranks=[0])
        cluster.start(script, ranks=[1])
        with trio.fail_after(15):
            outcomes = await cluster.outcomes()
    for outcome in outcomes:
        if outcome.error is not None:
            raise outcome.error


def _seeds():
    hello = Introduction(VERSION, PEER, "", VOTERS, patience=1000)
    fresh = MemberStatus(PEER, WAITING, reach=(YOU,), port=1, leader=YOU)
    record = Record(7, True, 2, 2)
    old = attrs.evolve(fresh, record=record, began=2, since=(1, 0), newest=(7, 2))
    leading = attrs.evolve(old, able=True, leader=PEER)
    proposing = attrs.evolve(leading, proposal=Proposal(3, {PEER: 1, YOU: MESH_PORT}))
    for statuses in [
        [fresh],
        [old, attrs.evolve(old, phase=INSIDE, reach=(YOU, OTHER), proposer=YOU)],
        [leading, proposing],
        [proposing, attrs.evolve(proposing, phase=INSIDE, blamed=3), leading],
        [old, attrs.evolve(old, leaving=True, finished=True), attrs.evolve(old, aside=True)],
        [old, attrs.evolve(old, ending=STOPPED, entering=True), attrs.evolve(old, phase=GONE)],
    ]:
        for mode in (0, 2):
            yield bytes([mode]) + b"\n".join(map(records.dumps, [hello, *statuses]))
    yield b"\1" + records.dumps(hello)
    yield b"\4" + records.dumps(hello) + b"\n" + framed(b"") + b"\xff\xff\xff\xff"
    yield b"\0" + records.dumps(Roster((PEER, OTHER), {OTHER: "it left"}))
    yield b"\0" + records.dumps(Offer(record, True, 8, 2, recovered=True))


SEEDS = [*_seeds()]
