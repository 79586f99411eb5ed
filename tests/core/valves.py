"""Memory streams whose bytes a test can count, hold back and split."""

import itertools
import math

import trio
import trio.testing

from .transports import Streams


class Valve(trio.abc.HalfCloseableStream):
    """One end of a connection. Only what it sends can be held back."""

    def __init__(self, stream, splits):
        self.stream = stream
        self.sent = 0
        self.closed = False
        self._splits = itertools.cycle(splits)
        self._limit = math.inf
        self._released = trio.Event()

    def hold_after(self, count):
        self._limit = self.sent + count

    def release(self):
        self._limit = math.inf
        self._released.set()

    async def send_all(self, data):
        rest = memoryview(data)
        while rest:
            if self.sent == self._limit:
                await self._released.wait()
            count = min(len(rest), self._limit - self.sent)
            await self.stream.send_all(rest[:count])
            self.sent, rest = self.sent + count, rest[count:]

    async def receive_some(self, max_bytes=None):
        return await self.stream.receive_some(min(max_bytes or 2**16, next(self._splits)))

    async def wait_send_all_might_not_block(self):
        await self.stream.wait_send_all_might_not_block()

    async def send_eof(self):
        await self.stream.send_eof()

    async def aclose(self):
        self.closed = True
        await self.stream.aclose()


class Valved(Streams):
    """`splits` are the most bytes that each read returns, in turn."""

    def __init__(self, splits=(math.inf,)):
        super().__init__(lambda: [Valve(end, splits) for end in trio.testing.memory_stream_pair()])

    def cut(self, rank, others=None):
        """End what `rank` sends to the others, with no notice, as a kill would."""
        for other in self.ends[rank] if others is None else others:
            self.ends[rank][other].stream.send_stream.close()
