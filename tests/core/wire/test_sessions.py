"""Today's code, as one rank of a recorded mesh, says what the recorded rank said."""

import functools
from collections import Counter, defaultdict

import pytest
import trio
from trio.testing import memory_stream_pair

from trio_collective import Wire, wrap_streams
from trio_collective._core.engine.hooks import identity

from . import recording, spec
from .programs import PROGRAMS

# When these go out is a matter of timing, not of the format.
OPTIONAL = {"Credit", "WantCredit"}

load = functools.cache(recording.load)


class Link:
    """The live rank's connection to a recorded one."""

    def __init__(self, stream, **side):
        self.stream = stream
        self._then, self._now = spec.Reader(**side), spec.Reader(**side)
        self._heard = defaultdict(list)

    async def expect(self, recorded):
        """Wait until the live rank has said as much. Only each route's order is fixed."""
        for item in self._then.feed(recorded):
            if (key := order_of(item)) not in OPTIONAL:
                while not self._heard[key]:
                    assert await self._listen(), f"the live rank never sent on {key}"
                # Not `assert a == b`, whose report would compare megabytes.
                if (said := self._heard[key].pop(0)) != item:
                    pytest.fail(f"{said!r:.400} in place of {item!r:.400}")

    async def expect_no_more(self):
        await self.stream.send_eof()
        while await self._listen():
            pass
        assert {key for key, items in self._heard.items() if items} <= OPTIONAL

    async def _listen(self):
        data = await self.stream.receive_some()
        for item in self._now.feed(data):
            self._heard[order_of(item)].append(item)
        return bool(data)


def order_of(item):
    return item.route if isinstance(item, spec.Data) else item["type"]


@pytest.mark.parametrize(
    ("name", "live"), [(name, rank) for name in PROGRAMS for rank in PROGRAMS[name].replayed]
)
async def test_a_live_rank_takes_its_part_in_a_recorded_session(autojump_clock, name, live):
    program, streams, links = PROGRAMS[name], {}, {}
    native = program.settings.wire is Wire.NATIVE
    for rank in set(range(program.size)) - {live}:
        streams[rank], far = memory_stream_pair()
        links[rank] = Link(far, native=native, dialler=live > rank)

    async def replay():
        for sender, receiver, data in load(name):
            if receiver == live:
                await links[sender].stream.send_all(data)
            elif sender == live:
                await links[receiver].expect(data)
        for link in links.values():
            await link.expect_no_more()

    identity.set((f"node{live}", 100 + live))
    with trio.fail_after(0.5):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replay)
            async with wrap_streams(live, streams, settings=program.settings) as mesh:
                await program.main(mesh)


def test_the_sessions_hold_pieces_credit_and_an_ending():
    writes = [data for _, _, data in load("native-3-pair")]
    assert Counter(data[0] for data in writes)[spec.MORE] > 1
    for name in ("Credit", "WantCredit", "Stop", "Finished", "Goodbye"):
        assert any(b'{"type":"%s"' % name.encode() in data[:60] for data in writes)
