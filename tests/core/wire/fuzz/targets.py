"""Each target takes any bytes, and raises only for a bug. None needs atheris.

An input's first byte picks the situation. The rest is a stream for `frame`, and for the others
one message a line. What parses goes on to real ranks, on memory streams or the fake network.
"""

import contextlib
import pickle
import struct

import trio
from trio.testing import MockClock, memory_stream_pair

from trio_collective import (
    CollectiveErrorGroup,
    Desync,
    Reduce,
    Settings,
    Tag,
    TransportError,
    Wire,
    wrap_streams,
)
from trio_collective._core.wire import hello as handshake
from trio_collective._core.wire import records
from trio_collective._core.wire.control import Control, Failure
from trio_collective._core.wire.limits import WireError
from trio_collective._core.wire.native import NativeFormat
from trio_collective._core.wire.ts import TsFormat

from ....team.fuzzing import team
from .. import spec
from ..decoding import decode
from ..joining import join_with_script
from ..script import nothing, play

MAX_PAYLOAD = 2**16


def _run(main):
    return trio.run(main, clock=MockClock(autojump_threshold=0))


def _situation(data):
    return (data[0] if data else 0), data[1:]


def check_error(error):
    text = str(error)
    assert all(line.isprintable() for line in text.split("\n"))
    assert str(pickle.loads(pickle.dumps(error))) == text
    # A handler's bug is contained as this rank's own failure. So is a lack of memory.
    if not isinstance(error.__cause__, OSError | MemoryError | None):
        raise error.__cause__


def _check_group(group):
    assert type(pickle.loads(pickle.dumps(group))) is CollectiveErrorGroup
    for cause in group.exceptions:
        check_error(cause)


def _all_parse(union, bodies):
    """Whether every body is a message. Each one that is must survive being passed on."""
    for body in bodies:
        try:
            message = records.loads(union, body)
        except WireError as error:
            check_error(TransportError(f"it sent {error}", 1))
            return False
        encoded = records.dumps(message)
        assert records.dumps(records.loads(union, encoded)) == encoded
        for cause in message.causes if isinstance(message, Failure) else ():
            check_error(cause)
    return True


def hello(data):
    """Bits of the first byte: dial, have a secret, the Rust wire, take the bytes as they are."""
    mode, stream = _situation(data)
    if not mode & 8:
        bodies = stream.split(b"\n")
        if not _all_parse(handshake.Handshake, bodies):
            return
        stream = spec.greeting() + b"".join(struct.pack("<I", len(b)) + b for b in bodies)
    wire = Wire.TS_COLLECTIVE if mode & 4 else Wire.NATIVE
    secret = "secret" if mode & 2 and wire is Wire.NATIVE else None
    settings = Settings(wire=wire, secret=secret, max_payload=MAX_PAYLOAD)

    async def main():
        rank, (near, far) = mode & 1, memory_stream_pair()
        await far.send_all(stream)
        await far.send_eof()
        try:
            with trio.fail_after(5):
                async with wrap_streams(rank, {1 - rank: near}, settings=settings):
                    assert secret is None, "it got in without the secret"
        except CollectiveErrorGroup as group:
            _check_group(group)

    _run(main)


def rendezvous(data):
    """The first byte is odd if the lines come from the rendezvous, and even if they go to it."""
    mode, rest = _situation(data)
    bodies = rest.split(b"\n")[:4]
    if _all_parse(handshake.Handshake, bodies):
        for group in _run(lambda: join_with_script(bodies, as_rendezvous=bool(mode & 1))):
            _check_group(group)


def frame(data):
    """Bits of the first byte: the Rust wire, go on to a rank, and then the size of the reads."""
    mode, stream = _situation(data)
    wire, step = TsFormat() if mode & 1 else NativeFormat(), (mode >> 2) + 1
    chunks = [stream[start : start + step] for start in range(0, len(stream), step)]
    items, ending = decode(wire, [stream], max_payload=MAX_PAYLOAD)
    assert decode(wire, chunks, in_place=True, max_payload=MAX_PAYLOAD) == (items, ending)
    for item in items:
        if isinstance(item, spec.Data):
            with contextlib.suppress(WireError):
                tag = wire.tag(item.signature, item.sequence, "")
                check_error(Desync(1, Tag("barrier", 0, 1), tag))
    if mode & 2 and items:
        _meet([stream], _reduce, Wire.TS_COLLECTIVE if mode & 1 else Wire.NATIVE)


def control(data):
    """The first byte picks what the rank is doing, and whether its peer speaks early or late."""
    mode, rest = _situation(data)
    bodies = rest.split(b"\n")
    if _all_parse(Control, bodies):
        late, activity = divmod(mode % (2 * len(ACTIVITIES)), len(ACTIVITIES))
        frames = [spec.raw_control(body) for body in bodies]
        # Late is after the rank's probes have gone out, and while it asks about a failure.
        _meet(frames, ACTIVITIES[activity], Wire.NATIVE, delay=1.2 * late)


async def _reduce(mesh):
    await mesh.world.all_reduce([1], Reduce.SUM)


async def _wait_for_the_bystander(mesh):
    await mesh.world.broadcast(root=2)


async def _wait_for_credit(mesh):
    for _ in range(5):
        await mesh.world.broadcast(bytes(500))


async def _give_up(mesh):
    with trio.move_on_after(1.1):
        await mesh.world.barrier()


async def _wait_for_mail(mesh):
    await mesh.mailbox("m").receive(source=1)


ACTIVITIES = [nothing, _reduce, _wait_for_the_bystander, _wait_for_credit, _give_up, _wait_for_mail]


def _meet(frames, body, wire, delay=0):
    """Rank 1 sends `frames` to a real rank 0, which must keep the rules towards rank 2."""

    async def speaker(peer):
        await peer.join(window=1000)
        await trio.sleep(delay)
        await peer.send(*frames)
        await trio.sleep(2)
        await peer.stream.send_eof()

    async def bystander(peer):
        await peer.join()
        await trio.sleep(4)
        await peer.stream.send_eof()
        await peer.hear_out()
        for message in peer.heard:
            if not isinstance(message, spec.Data) and message["type"] not in ("Hello", "Greeting"):
                records.loads(Control, spec.to_json(message))

    async def main():
        settings = Settings(wire=wire, window=1000, max_payload=MAX_PAYLOAD, stall_warning=1)
        try:
            await play(speaker, bystander, body=body, settings=settings, within=10)
        except CollectiveErrorGroup as group:
            _check_group(group)

    _run(main)


TARGETS = {target.__name__: target for target in (hello, rendezvous, frame, control, team)}
