"""A large payload is not copied on its way to the caller."""

from trio_collective._core.wire.native import NativeFormat

from . import spec
from .decoding import Recorder
from .script import memory_under

PIECE = 2**20


def receive(decoder, fill, pieces=1):
    """Pass one payload to the decoder in place, as a socket would."""
    piece, size = fill * PIECE, pieces * PIECE
    first = spec.first(b"", b"tag", 1, piece, size)[:-PIECE]
    for head in [first, *[spec.more(b"", piece)[:-PIECE]] * (pieces - 1)]:
        decoder.feed(head)
        with decoder.space() as space:
            space[:] = piece
        decoder.advance(PIECE)


def open_decoder():
    sink = Recorder()
    return NativeFormat().decoder(sink, 2**30), lambda: sink.items.pop().payload


def test_a_payload_is_handed_over_with_no_copy():
    decoder, take = open_decoder()
    with memory_under(1.2 * 32 * PIECE):
        receive(decoder, b"a", 32)
        payload = take()
    assert payload == b"a" * 32 * PIECE
