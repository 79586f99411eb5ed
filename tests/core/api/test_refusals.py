"""A call that a member refuses still uses up its place, so two steps are never mixed."""

import re

import attrs
import numpy as np
import pytest
import trio

from trio_collective import Desync, Reduce, Settings
from trio_collective._core.api.group import skip_call

from ..calls import COLLECTIVES
from ..transports import TS, cause

UNSENDABLE = object()

REFUSALS = {
    "broadcast": lambda group, **kw: group.broadcast(b"", root=9, **kw),
    "all_gather": lambda group, **kw: group.all_gather("text", **kw),
    "gather": lambda group, **kw: group.gather(None, **kw),
    "scatter": lambda group, **kw: group.scatter([], **kw),
    "all_to_all": lambda group, **kw: group.all_to_all([b""], **kw),
    "broadcast_object": lambda group, **kw: group.broadcast_object(UNSENDABLE, **kw),
    "all_gather_object": lambda group, **kw: group.all_gather_object(UNSENDABLE, **kw),
    "gather_object": lambda group, **kw: group.gather_object(UNSENDABLE, **kw),
    "scatter_object": lambda group, **kw: group.scatter_object([1, UNSENDABLE], **kw),
    "all_to_all_object": lambda group, **kw: group.all_to_all_object([1, UNSENDABLE], **kw),
    "broadcast_array": lambda group, **kw: group.broadcast_array([1], **kw),
    "all_gather_array": lambda group, **kw: group.all_gather_array(np.ones(1), out=[], **kw),
    "gather_array": lambda group, **kw: group.gather_array(np.array([None]), **kw),
    "scatter_array": lambda group, **kw: group.scatter_array(np.ones(5), **kw),
    "all_to_all_array": lambda group, **kw: group.all_to_all_array(np.ones(5), **kw),
    "all_gather_i64": lambda group, **kw: group.all_gather_i64([0.5], **kw),
    "all_reduce": lambda group, **kw: group.all_reduce(None, Reduce.SUM, **kw),
    "reduce": lambda group, **kw: group.reduce(2**70, Reduce.SUM, **kw),
    "reduce_scatter": lambda group, **kw: group.reduce_scatter([1], Reduce.SUM, **kw),
    "scan": lambda group, **kw: group.scan(1, "SUM", **kw),
    "barrier": lambda group, **kw: group.barrier(label=0.5),
}


async def refuse(group, kind, **options):
    with pytest.raises((TypeError, ValueError)) as refusal:
        await REFUSALS[kind](group, **options)
    return refusal.value


def test_every_collective_has_a_refusal_here():
    assert REFUSALS.keys() == COLLECTIVES.keys() - {"ticks"}


@pytest.mark.parametrize("kind", REFUSALS)
@pytest.mark.front_ends
def test_after_one_member_refuses_the_next_call_is_a_desync_that_says_who_skipped_what(
    memory, kind
):
    results = []

    async def body(mesh):
        if mesh.rank == 0:
            await refuse(mesh.world, kind)
        results.append((mesh.rank, await COLLECTIVES[kind](mesh.world)))
        await mesh.world.barrier()

    for outcome in memory.outcomes(2, body):
        assert re.search(rf"rank \(?0\)? skipped call 1, {kind}\(", str(cause(outcome, Desync)))
    # Only a member that takes nothing in the call can have returned from it.
    assert len(results) <= 1


@pytest.mark.parametrize("label", [None, "the same at every step", 7])
@pytest.mark.front_ends
def test_a_loop_that_catches_an_encoding_error_never_mixes_two_steps(transport, label):
    gathered = []

    async def body(mesh):
        for step in range(3):
            try:
                value = UNSENDABLE if (mesh.rank, step) == (0, 1) else step
                gathered.append(await mesh.world.all_gather_object(value, label=label))
            except TypeError:
                continue

    for outcome in transport.outcomes(3, body):
        cause(outcome, Desync)
    assert all(values == [0, 0, 0] for values in gathered)


@pytest.mark.front_ends
def test_if_every_member_refuses_the_mesh_goes_on(memory):
    async def body(mesh):
        for _ in range(2):
            await refuse(mesh.world, "all_gather_object")
        total = await mesh.world.all_reduce(1, Reduce.SUM)
        return total, [(tag.sequence, tag.refused) for tag in mesh.statistics().recent_calls]

    assert memory.run(2, body) == [(2, [(1, True), (2, True), (3, False)])] * 2


@pytest.mark.parametrize("kind", sorted(REFUSALS.keys() - {"barrier"}))
@pytest.mark.parametrize("step", [7, np.int64(7)], ids=["int", "numpy int"])
@pytest.mark.front_ends
def test_a_call_with_an_int_label_can_be_tried_again(memory, kind, step):
    async def body(mesh):
        if mesh.rank == 0:
            await refuse(mesh.world, kind, label=step)
        await COLLECTIVES[kind](mesh.world, label=step)
        return [tag.sequence for tag in mesh.statistics().recent_calls]

    assert memory.run(2, body) == [[1], [1]]


@pytest.mark.front_ends
def test_different_calls_of_one_step_may_share_its_label_and_be_tried_again(memory):
    async def body(mesh):
        for step in range(2):
            await mesh.world.barrier(label=step)
            if mesh.rank == 0:
                await refuse(mesh.world, "all_gather_object", label=step)
            assert await mesh.world.all_gather_object(step, label=step) == [step, step]

    memory.run(2, body)


@pytest.mark.front_ends
def test_the_int_label_tells_the_next_step_from_a_second_try(memory):
    async def body(mesh):
        if mesh.rank == 0:
            await refuse(mesh.world, "all_gather_object", label=0)
        await mesh.world.all_gather_object(1, label=1 - mesh.rank)

    error = cause(memory.outcomes(2, body)[0], Desync)
    assert (error.expected.label, error.received.label) == (1, 0)


def test_on_a_wire_that_does_not_carry_labels_an_int_label_keeps_no_place(memory):
    async def body(mesh):
        if mesh.rank == 0:
            await refuse(mesh.world, "all_gather_object", label=0)
        await mesh.world.all_gather_object(1, label=1 - mesh.rank)

    error = cause(memory.outcomes(2, body, TS)[0], Desync)
    assert (error.expected.sequence, error.received.sequence) == (2, 1)


@pytest.mark.front_ends
def test_a_refusal_counts_only_in_its_own_group_and_lane(memory):
    async def body(mesh):
        if mesh.rank == 0:
            await refuse(mesh.world.on_lane("other"), "all_gather")
            await refuse(mesh.group("other", [0, 1]), "all_gather")
        return await mesh.world.all_reduce(1, Reduce.SUM)

    assert memory.run(2, body) == [2, 2]


def test_a_call_on_a_busy_lane_uses_no_place_whatever_its_arguments(memory):
    async def body(mesh):
        async with trio.open_nursery() as nursery:
            await trio.sleep(2 * mesh.rank)
            nursery.start_soon(mesh.world.barrier)
            if mesh.rank == 0:
                await trio.sleep(1)
                for call in COLLECTIVES["all_gather"], REFUSALS["all_gather"], REFUSALS["barrier"]:
                    with pytest.raises(trio.BusyResourceError):
                        await call(mesh.world)
                skip_call(mesh.world, "barrier", None)
        return await mesh.world.all_reduce(1, Reduce.SUM)

    assert memory.run(2, body) == [2, 2]


@pytest.mark.parametrize(("label", "sequence"), [(None, 2), ("a", 2), (0.5, 2), (3, 1)])
def test_a_front_end_can_count_a_call_that_it_refused_itself(memory, label, sequence):
    async def body(mesh):
        skip_call(mesh.world, "all_gather", label)
        await mesh.world.barrier()
        return mesh.statistics().recent_calls[-1].sequence

    assert memory.run(2, body) == [sequence] * 2


@attrs.frozen
class Raising:
    """A codec that raises one and the same exception each time."""

    error: Exception

    def encode(self, value):
        raise self.error

    def decode(self, data):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [ValueError, TypeError, KeyError])
@pytest.mark.front_ends
def test_a_codecs_exception_comes_out_as_it_was_with_one_note(memory, kind):
    async def body(mesh):
        error = kind("bad", 42)
        group = mesh.group(1, [0, 1], codec=Raising(error))
        for _ in range(2):
            with pytest.raises(kind) as raised:
                await group.all_gather_object(1)
        assert raised.value is error
        return error.args, ["used up its place" in note for note in error.__notes__]

    assert memory.run(2, body) == [(("bad", 42), [True])] * 2


def test_an_exception_that_takes_no_note_comes_out_all_the_same(memory):
    class Sealed(Exception):
        def __setattr__(self, name, value):
            raise AttributeError(name)

    async def body(mesh):
        with pytest.raises(Sealed):
            await mesh.world.all_gather_object(1)
        return mesh.statistics().recent_calls[-1].refused

    assert memory.run(2, body, Settings(codec=Raising(Sealed()))) == [True, True]
