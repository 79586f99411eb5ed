"""Valid inputs for each target, and where the inputs that once broke one are kept."""

from pathlib import Path

from ....team import fuzzing
from .. import golden, spec
from ..joining import register, table
from .targets import ACTIVITIES

#: Each file's name begins with its target's.
FOUND = Path(__file__).with_name("found")


def _lines(mode, *messages):
    return bytes([mode]) + b"\n".join(map(spec.to_json, messages))


def _hello():
    ready = spec.control("Ready")
    for dials in (0, 1):
        message = spec.hello(1 - dials, 2)
        yield _lines(dials, message)
        yield bytes([8 | dials]) + spec.greeting() + spec.handshake(message) + ready
        yield bytes([10 | dials]) + spec.greeting(has_secret=True) + bytes(32)
    yield bytes([12]) + spec.ts_hello(1, 2)
    yield from (b"\1" + body for _, body in golden.HANDSHAKE.values())


def _rendezvous():
    roll_call = spec.record("RollCall")
    yield _lines(0, register(), roll_call)
    yield _lines(0, register(2), roll_call)
    yield _lines(1, roll_call, table(["127.0.0.1", 9]))
    yield from (b"\1" + body for _, body in golden.HANDSHAKE.values())


def _frame():
    reduction = spec.signature("all_reduce", 0, [[0, 3, 1]], None, "SUM", "int64", [1])
    pieces = spec.first(b"Lx", reduction, 1, b"he", 5), spec.more(b"Lx", b"llo")
    native = [
        spec.first(b"", reduction, 1, bytes(8)),
        spec.mail(b"m", b"mail").join(pieces) + spec.control("Finished"),
        *(spec.first(b"", signature, 1, b"") for signature in golden.SIGNATURES),
    ]
    rust = [spec.ts_frame(2, 0, 1, bytes(8)), spec.ts_frame(1, 7, 1, b"hi") * 2]
    for mode in (0, 2, 20):
        yield from (bytes([mode]) + stream for stream in native)
        yield from (bytes([mode | 1]) + stream for stream in rust)


def _control():
    modes = range(2 * len(ACTIVITIES))
    for index, (_, body) in enumerate(golden.CONTROL.values()):
        yield bytes([index % len(modes)]) + body
    ours, theirs = [0, spec.tag()], [1, spec.tag()]
    probe = {"route": "", "serial": 1, "lowest": 0, "for_credit": False, "count": 0}
    for mode in modes:
        yield _lines(
            mode,
            spec.record("Inquiry", route="", group=0, serial=1),
            spec.record("Status", route="", serial=9, entered=0, waiting_in=[], recent=[ours[1]]),
            spec.record("Credit", route="", consumed=0),
            spec.record("Probe", origin=1, path=[theirs], **probe),
            spec.record("CycleFound", route=""),
            spec.record("Probe", origin=0, **probe),
            spec.record("Probe", origin=0, path=[ours, theirs], **probe),
            spec.record("Finished"),
        )


SEEDS = {
    "hello": [*_hello()],
    "rendezvous": [*_rendezvous()],
    "frame": [*_frame()],
    "control": [*_control()],
    "team": fuzzing.SEEDS,
}
