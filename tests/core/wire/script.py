"""Scripted peers, which say whatever a test wants to a real rank 0 over memory streams."""

import contextlib
import tracemalloc

import trio
from trio.testing import memory_stream_pair

from trio_collective import CollectiveErrorGroup, Settings, TransportError, Wire, wrap_streams

from . import spec

#: Virtual seconds: time to ask about a failure and to pass it on, but for no other timer.
QUICKLY = 2


class Script:
    def __init__(self, stream, rank, size, *, native=True, dialler=True):
        self.stream, self.rank, self.size, self.native = stream, rank, size, native
        self._reader = spec.Reader(native=native, dialler=not dialler)
        #: What the real rank has said, and `expect` has not yet taken.
        self.heard = []

    async def send(self, *parts):
        await self.stream.send_all(b"".join(parts))

    async def listen(self):
        data = await self.stream.receive_some()
        self.heard += self._reader.feed(data)
        return bool(data)

    async def expect(self, type):
        """Take the next record of this type, or with "Data" the next message."""
        while True:
            for index, item in enumerate(self.heard):
                if type == ("Data" if isinstance(item, spec.Data) else item["type"]):
                    return self.heard.pop(index)
            assert await self.listen(), f"the stream ended with no {type}"

    async def join(self, **changes):
        if not self.native:
            return await self.send(spec.ts_hello(self.rank, self.size))
        await self.send(spec.greeting())
        await self.expect("Greeting")
        await self.send(spec.handshake(spec.hello(self.rank, self.size, **changes)))
        await self.expect("Ready")
        await self.send(spec.control("Ready"))

    async def finish(self):
        await self.send(spec.control("Finished"))
        await self.expect("Finished")
        await self.send(spec.control("Goodbye"))

    async def hear_out(self):
        while await self.listen():
            pass
        await self.stream.aclose()


async def nothing(mesh):
    pass


async def idle(mesh):
    await trio.sleep_forever()


async def play(*scripts, body=idle, settings=None, pair=memory_stream_pair, within=QUICKLY):
    """Run `body` on rank 0, with a script as each other rank. Returns what `body` does."""
    native = (settings or Settings()).wire is Wire.NATIVE
    streams, failure = {}, None

    async def run(script, peer):
        # The real rank may hang up on a script at any point.
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await script(peer)
            await peer.hear_out()

    with trio.fail_after(within):
        async with trio.open_nursery() as nursery:
            for rank, script in enumerate(scripts, start=1):
                streams[rank], far = pair()
                nursery.start_soon(run, script, Script(far, rank, len(scripts) + 1, native=native))
            try:
                async with wrap_streams(0, streams, settings=settings) as mesh:
                    result = await body(mesh)
            except CollectiveErrorGroup as group:
                failure = group
    if failure is not None:
        raise failure
    return result


def saying(*parts, **hello):
    """A script that joins the mesh, and then sends these bytes."""

    async def script(peer):
        await peer.join(**hello)
        await peer.send(*parts)

    return script


async def cause_of(*scripts, **options):
    try:
        await play(*scripts, **options)
    except CollectiveErrorGroup as group:
        [cause] = group.exceptions
        return cause
    raise AssertionError("the mesh did not fail")


async def assert_refused(words, *scripts, **options):
    """Rank 1 is blamed, by a check: an accident in the engine would be the error's `__cause__`."""
    cause = await cause_of(*scripts, **options)
    assert type(cause) is TransportError, cause
    assert (cause.rank, cause.__cause__) == (1, None)
    assert words in str(cause)


@contextlib.contextmanager
def memory_under(limit):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < limit
