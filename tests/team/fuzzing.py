"""The fuzz target for a team's own connections, and its seeds. See tests/core/wire/fuzz.

An input is a byte that picks the situation, an introduction, and statuses, one message a line.
Each line goes to every parser, and then all go to a real member on the fake network.
"""

import contextlib

import attrs
import trio
from trio.testing import MockClock

from trio_collective import CollectiveErrorGroup, PeerFailed, Settings, join_team
from trio_collective._core.wire import records
from trio_collective._core.wire.limits import WireError
from trio_collective._team.messages import (
    INSIDE,
    VERSION,
    WAITING,
    Introduction,
    Plan,
    Status,
    read_introduction,
    read_status,
)
from trio_collective._team.state import Roster, read_roster
from trio_collective.testing import open_cluster

from .script import YOU, answer_once, call, framed

VOTERS = ("rank0:29400", "rank1:29400")
PEER, OTHER = "rank1:29400#peer", "rank2:29400#other"
SECRET = "secret"


def team(data):
    """Bits of the first byte: the script dials, the member leaves, the lines are not framed."""
    mode, lines = (data[0] if data else 0), data[1:].split(b"\n")[:8]
    for line in lines:
        for read in (read_introduction, read_roster, lambda body: read_status(body, PEER)):
            try:
                encoded = records.dumps(read(line))
            except WireError as error:
                assert len(str(error)) < 2000
            else:
                assert records.dumps(read(encoded)) == encoded
    if mode & 4 or b"Introduction" in lines[0]:
        trio.run(_meet, mode, lines, clock=MockClock(autojump_threshold=0))


async def _meet(mode, lines):
    def frames(life):
        bodies = [line.replace(YOU.encode(), life.encode()) for line in lines]
        return bodies if mode & 4 else map(framed, bodies)

    async def script():
        with trio.move_on_after(1), contextlib.suppress(OSError):
            await trio.sleep(0.001)
            if mode & 1:
                await call("rank0", 29400, SECRET, frames)
            else:
                await answer_once(29400, SECRET, frames)

    async def member():
        try:
            async with join_team(VOTERS[0], VOTERS, timeout=1.5, settings=settings) as team:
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
    fresh = Status(PEER, phase=WAITING, reach=(YOU,), port=1)
    both, alone = Plan(2, (PEER, YOU), floor=1), Plan(3, (YOU,))
    voting = attrs.evolve(fresh, founding="f", plan=both, held=2)
    leading = attrs.evolve(voting, leading=True, promised=(1, 1))
    for statuses in [
        [attrs.evolve(fresh, founders=(YOU, PEER))],
        [attrs.evolve(voting, phase=INSIDE, reach=(YOU, OTHER), leavers=(OTHER,))],
        [voting, leading, attrs.evolve(leading, accepted_in=(1, 1), accepted=alone)],
        [attrs.evolve(voting, plan=Plan(2, (YOU, PEER)), leaving=True, finished=True)],
        [attrs.evolve(voting, plan=attrs.evolve(alone, passing=True), resting=True)],
        [voting, attrs.evolve(voting, stopping=True, entering=True, plan=Plan(3, ended=True))],
        [voting, attrs.evolve(voting, failure=PeerFailed(1, None, "KeyError", "a", "b\nc"))],
    ]:
        for mode in (0, 2):
            yield bytes([mode]) + b"\n".join(map(records.dumps, [hello, *statuses]))
    yield b"\1" + records.dumps(hello)
    yield b"\4" + framed(records.dumps(hello)) + framed(b"") + b"\xff\xff\xff\xff"
    yield b"\0" + records.dumps(Roster((PEER, OTHER), {OTHER: "it left"}))


SEEDS = [*_seeds()]
