"""Random programs give what a sequential model of them gives."""

import attrs
import numpy as np
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_collective import Reduce, Settings, Wire

from ..transports import EVERY, Fake, KiB, MiB, pattern
from ..valves import Valved
from .arrays import model as arrays

MOVES = ["broadcast", "all_gather", "gather", "scatter", "all_to_all"]
KINDS = [*MOVES, *(f"{move}_object" for move in MOVES), "all_gather_i64", "barrier", "ticks"]
KINDS += ["number", "ints", "floats", "mail", *arrays.CALLS]
RUST_KINDS = ["broadcast", "all_gather", "broadcast_object", "all_gather_object"]
RUST_KINDS += ["all_gather_i64", "barrier", "number", "ints"]

SHORT = [0, 1, 2, 7, 300]
LONG = [*SHORT, 64 * KiB, 64 * KiB + 1, 512 * KiB + 1]
# Python's ints here would overflow a product.
OPERATORS = {
    "number": [op for op in Reduce if op is not Reduce.PRODUCT],
    "ints": [op for op in Reduce if op is not Reduce.PRODUCT],
}


@attrs.frozen
class Step:
    kind: str
    group: int
    members: tuple
    lane: str
    root: int
    op_number: int
    length: int
    label: object
    seed: int

    @property
    def op(self):
        choices = OPERATORS.get(self.kind, arrays.operators_for(np.dtype("f4")))
        return choices[self.op_number % len(choices)]

    def item(self, source, to=0):
        """What member `source` has for member `to`. Lengths differ between members."""
        data = pattern(self.length // (1 + (source + to) % 2), self.seed + 5 * source + to)
        return (source, to, data) if self.kind.endswith(("_object", "mail")) else data

    def numbers(self, member):
        count = 1 if self.kind == "number" else min(self.length, 9)
        if self.kind == "floats":
            return [(-3.7) ** (9 * member + n + self.seed) for n in range(count)]
        return [(self.seed + member + n + 2) ** 41 % 2**64 - 2**63 for n in range(count)]

    def array(self, member):
        rows = [len(self.members)] * (self.kind in arrays.BY_ROW)
        array = np.arange(self.length // 2 * max([1, *rows]), dtype="f4") + member + self.seed
        return np.sin(array).reshape(*rows, self.length // 2)


def as_bytes(array):
    return None if array is None else (array.shape, array.tobytes())


def model(step, me):
    """What member `me` gets, worked out with no mesh."""
    members, root = range(len(step.members)), step.root
    if step.kind in arrays.CALLS:
        given = [*map(step.array, members)]
        return as_bytes(arrays.expected(step.kind, given, me, root, step.op))
    match step.kind.removesuffix("_object"):
        case "broadcast":
            return step.item(root)
        case "all_gather":
            return [step.item(member) for member in members]
        case "gather":
            return [step.item(member) for member in members] if me == root else None
        case "scatter":
            return step.item(root, me)
        case "all_to_all":
            return [step.item(member, me) for member in members]
        case "all_gather_i64":
            return [step.numbers(member) for member in members]
        case "barrier":
            return None
        case "ticks":
            return 0
        case "mail":
            return None if me == root else (step.members[root], step.item(root, me))
    result = arrays.fold([*map(step.numbers, members)], step.op)
    return result[0] if step.kind == "number" else result


async def perform(mesh, step):
    group = mesh.group(step.group, step.members).on_lane(step.lane)
    me, label, items = group.index, step.label, range(group.size)
    if step.kind in arrays.CALLS:
        values = step.array(me)
        return as_bytes(
            await arrays.make(group, step.kind, values, step.root, step.op, label=label)
        )
    method = getattr(group, step.kind, group.all_reduce)
    match step.kind.removesuffix("_object"):
        case "broadcast" | "gather":
            return await method(step.item(me), root=step.root, label=label)
        case "all_gather":
            return await method(step.item(me), label=label)
        case "scatter":
            return await method([step.item(me, to) for to in items], root=step.root, label=label)
        case "all_to_all":
            return await method([step.item(me, to) for to in items], label=label)
        case "all_gather_i64":
            return await method(step.numbers(me), label=label)
        case "barrier":
            return await method(label=label)
        case "ticks":
            return await anext(method(label=label))
        case "mail":
            box = mesh.mailbox(step.lane)
            if me != step.root:
                return await box.receive(source=step.members[step.root])
            for to in set(items) - {me}:
                await box.send(step.item(me, to), to=step.members[to])
            return None
        case "number":
            return await method(step.numbers(me)[0], step.op, label=label)
    return await method(step.numbers(me), step.op, label=label)


@st.composite
def programs(draw, lengths):
    """A mesh's size, each rank's settings, and the steps in one global order."""
    size = draw(st.integers(2, 4))
    wire = draw(st.sampled_from([Wire.NATIVE, Wire.NATIVE, Wire.TS_COLLECTIVE]))
    windows = st.sampled_from([1, 600, 100 * KiB, 64 * MiB])
    subsets = st.lists(st.integers(0, size - 1), min_size=1, unique=True).map(tuple)
    groups = [tuple(range(size)), *draw(st.lists(subsets, max_size=3))]

    def steps_in(group):
        return st.builds(
            Step,
            kind=st.sampled_from(KINDS if wire is Wire.NATIVE else RUST_KINDS),
            group=st.just(group),
            members=st.just(groups[group]),
            lane=st.sampled_from(["", "a", "b"] if wire is Wire.NATIVE else [""]),
            root=st.integers(0, len(groups[group]) - 1),
            op_number=st.integers(0, 6),
            length=st.sampled_from(lengths),
            label=st.sampled_from([None, 7, "label"]),
            seed=st.integers(0, 9),
        )

    steps = st.lists(st.one_of(map(steps_in, range(len(groups)))), min_size=4, max_size=16)
    return size, [Settings(wire=wire, window=draw(windows)) for _ in range(size)], draw(steps)


def check(transport, program):
    size, each_settings, steps = program

    async def follow(mesh, lane, done):
        for step in steps:
            if step.lane == lane and mesh.rank in step.members:
                assert await perform(mesh, step) == model(step, step.members.index(mesh.rank))
                done.append(step)

    async def body(mesh):
        done = []
        async with trio.open_nursery() as nursery:
            for lane in sorted({step.lane for step in steps}):
                nursery.start_soon(follow, mesh, lane, done)
        return len(done)

    expected = [sum(rank in step.members for step in steps) for rank in range(size)]
    assert transport.run(size, body, each_settings) == expected


@pytest.mark.parametrize("name", EVERY)
@settings(max_examples=25)
@given(programs(LONG))
def test_a_program_agrees_with_the_model(name, program):
    check(EVERY[name](), program)


@settings(max_examples=25)
@given(programs(SHORT), st.lists(st.integers(1, 60), min_size=1, max_size=5))
def test_it_agrees_wherever_the_bytes_are_split(program, splits):
    check(Valved(splits), program)


@settings(max_examples=25)
@given(programs(SHORT), st.integers(0, 999), st.sampled_from([0.01, 1.5]), st.integers(40, 400))
def test_it_agrees_over_slow_narrow_links(program, seed, latency, buffer_size):
    check(Fake(seed=seed, latency=(0, latency), buffer_size=buffer_size), program)
