"""Runs a decoder with no engine behind it."""

from trio_collective._core.wire import records
from trio_collective._core.wire.limits import WireError

from .spec import Data


class Recorder:
    """A sink that keeps messages as `Data`, and control messages as their bytes."""

    def __init__(self):
        self.items = []

    def admit(self, route, size):
        return _Admitted(self.items, route, size)

    def control(self, message):
        self.items.append(records.dumps(message))


class _Admitted:
    def __init__(self, items, route, size):
        self._items, self._route, self._size = items, route, size

    def deliver(self, signature, sequence, payload):
        assert type(payload) is bytes
        assert len(signature) + len(payload) == self._size
        self._items.append(Data(self._route, signature, sequence, payload))


def decode(wire, chunks, *, in_place=False, max_payload=2**16):
    """Return what the chunks hold, and how they end: "clean", "torn" or "refused"."""
    sink = Recorder()
    decoder = wire.decoder(sink, max_payload)
    try:
        for chunk in chunks:
            # As a socket is read: straight into the payload for as long as some is due.
            while in_place and chunk and decoder.due:
                count = min(decoder.due, len(chunk))
                with decoder.space() as space:
                    space[:count] = chunk[:count]
                decoder.advance(count)
                chunk = chunk[count:]
            decoder.feed(chunk)
    except WireError:
        return sink.items, "refused"
    return sink.items, "clean" if decoder.between_frames else "torn"


def split(data, cuts):
    edges = [0, *sorted(cuts), len(data)]
    return [data[edges[n] : edges[n + 1]] for n in range(len(edges) - 1)]
