"""A call never returns another call's data."""

import numpy as np
import pytest
import trio

from trio_collective import Desync, LengthMismatch, Reduce

from ..calls import COLLECTIVES
from ..transports import cause

MAX, SUM = Reduce.MAX, Reduce.SUM


def clash(transport, *calls, settings=None):
    """Make one call on each rank. None may return."""

    async def body(mesh):
        result = await calls[mesh.rank](mesh)
        pytest.fail(f"rank {mesh.rank} got {result!r}")

    return transport.outcomes(len(calls), body, settings)


def differences(outcomes, field):
    """What ranks 0 and 1 passed, on which the two must agree."""
    first, second = (cause(outcome, Desync) for outcome in outcomes)
    assert (first.rank, second.rank) == (1, 0)
    assert (first.expected, first.received) == (second.received, second.expected)
    for error in (first, second):
        assert str(error.expected) in str(error)
        assert str(error.received) in str(error)
    return getattr(first.expected, field), getattr(first.received, field)


@pytest.mark.front_ends
def test_different_operators(transport):
    outcomes = clash(
        transport,
        lambda mesh: mesh.world.all_reduce([1, 9], MAX),
        lambda mesh: mesh.world.all_reduce([5, 2], SUM),
    )
    assert differences(outcomes, "op") == ("MAX", "SUM")


@pytest.mark.front_ends
def test_a_reduction_against_a_gather_of_as_many_bytes(transport):
    outcomes = clash(
        transport,
        lambda mesh: mesh.world.all_reduce([1], SUM),
        lambda mesh: mesh.world.all_gather(bytes(8)),
    )
    assert differences(outcomes, "kind") == ("all_reduce", "all_gather")


@pytest.mark.parametrize("length", [2, 2**18])
@pytest.mark.front_ends
def test_an_array_of_ints_against_one_of_floats(transport, length):
    ints, floats = np.ones(length, "i8"), np.ones(length, "f8")
    outcomes = clash(
        transport,
        lambda mesh: mesh.world.all_reduce(ints, SUM),
        lambda mesh: mesh.world.all_reduce(floats, SUM),
    )
    ours, theirs = differences(outcomes, "dtype")
    assert "int64" in ours
    assert "float64" in theirs


@pytest.mark.parametrize("lengths", [(2, 4), (0, 1)])
@pytest.mark.parametrize(
    "call",
    [lambda group, v: group.all_reduce(v, SUM), lambda group, v: group.all_gather_i64(v)],
    ids=["all_reduce", "all_gather_i64"],
)
@pytest.mark.front_ends
def test_different_lengths(transport, either_wire, call, lengths):
    both = [lambda mesh: call(mesh.world, [1] * lengths[mesh.rank])] * 2
    errors = [cause(o, LengthMismatch) for o in clash(transport, *both, settings=either_wire)]
    assert [(e.rank, e.expected, e.found) for e in errors] == [(1, *lengths), (0, *lengths[::-1])]


@pytest.mark.front_ends
def test_two_roots_of_one_last_broadcast(transport):
    outcomes = transport.outcomes(2, lambda mesh: mesh.world.broadcast(b"mine", root=mesh.rank))
    assert differences(outcomes, "root") == (0, 1)


@pytest.mark.front_ends
def test_one_id_with_two_member_orders(transport):
    outcomes = clash(
        transport,
        lambda mesh: mesh.group(1, [0, 1]).all_gather(b"a"),
        lambda mesh: mesh.group(1, [1, 0]).all_gather(b"b"),
    )
    assert differences(outcomes, "members") == ((0, 1), (1, 0))
    assert "[1, 0]" in str(cause(outcomes[0], Desync))


@pytest.mark.parametrize("labels", [("load", "save"), (None, 0), (1, "1"), ("", None)], ids=repr)
@pytest.mark.front_ends
def test_equal_calls_with_different_labels(transport, labels):
    both = [lambda mesh: mesh.world.all_reduce(1, SUM, label=labels[mesh.rank])] * 2
    assert differences(clash(transport, *both), "label") == labels


@pytest.mark.parametrize("kind", COLLECTIVES)
@pytest.mark.front_ends
def test_every_call_carries_its_kind_and_label(memory, kind):
    async def body(mesh):
        await COLLECTIVES[kind](mesh.world, label="alike")
        await COLLECTIVES[kind](mesh.world, label=mesh.rank)

    outcomes = memory.outcomes(2, body)
    assert differences(outcomes, "label") == (0, 1)
    assert differences(outcomes, "kind") == (kind, kind)
    assert differences(outcomes, "sequence") == (2, 2)


@pytest.mark.parametrize("ids", [(1, 2), (1, "1")], ids=repr)
@pytest.mark.front_ends
def test_different_groups_on_one_lane(transport, ids):
    both = [lambda mesh: mesh.group(ids[mesh.rank], [0, 1]).barrier()] * 2
    assert differences(clash(transport, *both), "group") == ids


@pytest.mark.parametrize(
    ("first", "second", "field"),
    [
        (1, [1], "shape"),
        (np.ones((2, 3)), np.ones((3, 2)), "shape"),
        (np.ones(2, "i4"), np.ones(2, "u4"), "dtype"),
        ([1, 2], np.array([1, 2]), "dtype"),
    ],
)
@pytest.mark.front_ends
def test_reductions_of_as_many_values_that_differ_otherwise(memory, first, second, field):
    both = [lambda mesh: mesh.world.all_reduce((first, second)[mesh.rank], SUM)] * 2
    ours, theirs = differences(clash(memory, *both), field)
    assert ours != theirs


@pytest.mark.front_ends
def test_a_call_that_one_rank_skipped_shows_in_the_sequence_number(transport):
    async def body(mesh):
        if mesh.rank == 0:
            await mesh.world.gather(b"", root=2)
            await mesh.world.broadcast(b"second")
        if mesh.rank == 1:
            pytest.fail(f"got {await mesh.world.broadcast()!r}")
        await trio.sleep_forever()

    assert differences(transport.outcomes(3, body)[:2], "sequence") == (2, 1)


@pytest.mark.parametrize("late", [None, 0, 1, 2, 3])
def test_the_ranks_in_step_name_the_stray_whoever_notices_first(virtual, late):
    async def body(mesh):
        await trio.sleep(0.5 if mesh.rank == late else 0)
        await mesh.world.all_reduce(1, SUM if mesh.rank == 2 else MAX)

    named = [cause(outcome, Desync).rank for outcome in virtual.outcomes(4, body)]
    # A rank that has not made the call cannot know which of the two sides is its own.
    assert {named[rank] for rank in {0, 1, 3} - {late}} == {2}
    assert named[2] != 2


@pytest.mark.front_ends
def test_a_desync_shows_the_last_calls_of_both_ranks(transport):
    async def body(mesh):
        await mesh.world.barrier(label="shared")
        await mesh.group("own", [mesh.rank]).barrier(label=f"only on {mesh.rank}")
        await mesh.group("tp", [0, 1]).all_reduce([1, 2, 3], (MAX, SUM)[mesh.rank])

    outcomes = transport.outcomes(2, body)
    for outcome in outcomes:
        text = str(cause(outcome, Desync))
        assert text.count("label='shared'") == 2
        assert "only on 0" in text
        assert "only on 1" in text
    lines = str(cause(outcomes[0], Desync)).splitlines()
    assert lines[0].endswith("is out of step in group 'tp':")
    assert lines[1:3] == [
        "  this rank (0): call 1, all_reduce(MAX, int64[3])",
        "  rank 1:        call 1, all_reduce(SUM, int64[3])",
    ]
