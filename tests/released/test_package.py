"""The released package itself, in processes beside today's."""

import contextlib
import json
import socket

import pytest

from trio_collective._cli.job import reserve_port
from trio_collective._wire.hello import VERSION

from ..cli.support import complete, finish, linux_only, python, started
from .release import WIRE_VERSION

ADD_UP = """
import trio
from trio_collective import Listener, Reduce, Settings, Wire, causes, join_mesh, open_mesh

async def main():
    if sys.argv[1] == "NATIVE":
        entry = join_mesh(timeout=60)
    else:
        # The rendezvous speaks the native wire, whichever the mesh does.
        addresses, settings = sys.argv[2:], Settings(wire=Wire.TS_COLLECTIVE)
        entry = open_mesh(rank, await Listener.bind(addresses[rank]), addresses, settings=settings)
    async with entry as mesh:
        print(await mesh.world.all_reduce(rank + 1, Reduce.SUM))

try:
    trio.run(main)
except ExceptionGroup as group:
    print(*[f"{type(cause).__name__}: {cause}" for cause in causes(group)])
"""


@contextlib.contextmanager
def mixed_pair(as_released, released_rank, wire, **more):
    """Start two ranks, and give the released one and today's."""
    with reserve_port() as first, reserve_port() as second, contextlib.ExitStack() as stack:
        addresses = ["{}:{}".format(*port.getsockname()) for port in (first, second)]
        command = (*python(ADD_UP), wire, *addresses)

        def start(rank, variables):
            place = {
                "TRIO_COLLECTIVE_RANK": str(rank),
                "TRIO_COLLECTIVE_SIZE": "2",
                "TRIO_COLLECTIVE_RENDEZVOUS": addresses[0],
            }
            return stack.enter_context(started(command, place | variables | more))

        yield start(released_rank, as_released), start(1 - released_rank, {})


def refusal(theirs, ours):
    return f"speaks version {theirs} of the native wire, and this rank version {ours}"


@linux_only
@pytest.mark.parametrize("released_rank", [0, 1])
def test_on_the_native_wire_they_refuse_each_other_by_version(as_released, released_rank):
    with mixed_pair(as_released, released_rank, "NATIVE") as pair:
        released, today = [finish(process).stdout for process in pair]
    assert released.startswith("HandshakeError") and refusal(VERSION, WIRE_VERSION) in released
    assert today.startswith("HandshakeError") and refusal(WIRE_VERSION, VERSION) in today


@linux_only
@pytest.mark.parametrize("released_rank", [0, 1])
def test_with_a_secret_the_dialler_is_told_both_versions(as_released, released_rank):
    # To rank 0, a caller that has not shown the secret is a stranger, so it goes on waiting.
    with mixed_pair(as_released, released_rank, "NATIVE", TRIO_COLLECTIVE_SECRET="sesame") as pair:
        told = finish(pair[1 - released_rank]).stdout
    versions = (VERSION, WIRE_VERSION) if released_rank == 1 else (WIRE_VERSION, VERSION)
    assert told.startswith("HandshakeError") and refusal(*versions) in told


@linux_only
@pytest.mark.skipif(not hasattr(socket, "TCP_NOTSENT_LOWAT"), reason="0.1.0 cannot run here")
@pytest.mark.parametrize("released_rank", [0, 1])
def test_on_the_rust_crates_wire_they_talk(as_released, released_rank):
    with mixed_pair(as_released, released_rank, "TS_COLLECTIVE") as pair:
        assert [finish(process).stdout for process in pair] == ["3\n", "3\n"]


VALUES = """
import dataclasses, datetime, enum, numpy
from trio_collective import Pickle

class Colour(enum.Enum):
    RED = 1

@dataclasses.dataclass
class Job:
    colour: Colour

codec = Pickle(allow=[Colour, Job])
values = [
    (None, True, 2**80, 0.5, 1j, "text", b"bytes", bytearray(b"more"), range(3), slice(1, 2), ...),
    {"set": {1}, "frozen": frozenset([2])},
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone(datetime.timedelta(hours=1))),
    numpy.arange(6, dtype=">f4").reshape(2, 3).T,
    numpy.zeros(2, [("id", "u2"), ("when", "M8[s]")]),
    numpy.int16(7),
    Job(Colour.RED),
]
"""


def test_what_the_release_encoded_still_decodes(as_released):
    encode = "print(*[bytes(codec.encode(value)).hex() for value in values])"
    encoded = complete(python(VALUES + encode), as_released).stdout.split()
    decode = "print([codec.decode(bytes.fromhex(text)) for text in sys.argv[1:]]); print(values)"
    done = complete((*python(VALUES + decode), *encoded))
    assert done.returncode == 0, done.stderr
    half = len(done.stdout) // 2
    assert done.stdout[:half] == done.stdout[half:]


SIGNATURES = """
import enum, inspect, json
import trio_collective, trio_collective.testing

def parameters(thing):
    try:
        listed = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    if any(each.name == "engine" for each in listed):
        return []  # Only the package can make what takes its engine.
    return [(each.name, each.kind.name, each.default is each.empty) for each in listed]

found = {}
for module in (trio_collective, trio_collective.testing):
    for name in module.__all__:
        thing = getattr(module, name)
        found[name] = parameters(thing)
        for member in dir(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_"):
                found[f"{name}.{member}"] = parameters(getattr(thing, member))
print(json.dumps(found))
"""


def accepts_every_call(today, released):
    """Each is a list of parameters: the name, the kind, and whether it is required."""
    names = {name for name, _, _ in today}
    required = {name for name, kind, bare in today if bare and not kind.startswith("VAR_")}
    by_position = [
        [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]
        for parameters in (today, released)
    ]
    return (
        names >= {name for name, _, _ in released}
        and required <= {name for name, _, bare in released if bare}
        and by_position[0][: len(by_position[1])] == by_position[1]
    )


def test_every_released_name_still_takes_its_arguments(as_released):
    released = json.loads(complete(python(SIGNATURES), as_released).stdout)
    today = json.loads(complete(python(SIGNATURES)).stdout)
    assert {"join_mesh", "Group.all_reduce", "run_ranks"} <= released.keys() <= today.keys()
    assert [name for name in released if not accepts_every_call(today[name], released[name])] == []
