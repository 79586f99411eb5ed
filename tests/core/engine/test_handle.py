"""What front ends get beyond the public API: other numbers for ranks, and a handle on the mesh."""

from functools import partial

import attrs
import pytest
import trio

from trio_collective import Abandoned, Desync, LengthMismatch, PeerFailed, Settings, Tag, causes
from trio_collective._core import opening
from trio_collective._core.engine.handle import MeshHandle

from ..transports import cause


@pytest.fixture
def numbered(monkeypatch):
    """People know the ranks as 10, 20 and 30."""
    open_engine = opening.open_engine
    monkeypatch.setattr(
        opening, "open_engine", lambda *args, **_: open_engine(*args, numbers=(10, 20, 30))
    )


def test_the_log_names_ranks_by_their_numbers(memory, numbered, warnings_logged):
    async def body(mesh):
        await mesh.world.broadcast(b"", root=2)
        if mesh.rank != 2:
            await trio.sleep(20 * mesh.rank)
            await mesh.group("pair", [0, 1]).barrier()

    memory.run(3, body, [Settings(stall_warning=10), Settings(), Settings()])
    headline, detail = warnings_logged()[0].splitlines()
    assert headline == "rank 10 has waited 10 s in call 1, barrier() in group 'pair', for rank 20"
    assert detail.startswith("  rank 20 (")
    assert detail.endswith("its last was call 1, broadcast(root=30) in group 0")


def test_a_renumbered_copy_has_those_numbers_in_its_attributes(memory, numbered):
    async def body(mesh):
        await mesh.world.gather(b"", root=2, label=mesh.rank // 2)
        await trio.sleep_forever()

    error = cause(memory.outcomes(3, body)[2], Desync)
    copy = error.renumbered()
    assert (error.observer, error.expected.root) == (2, 2)
    assert (copy.observer, copy.rank, copy.pid) == (30, 10 + 10 * error.rank, error.pid)
    assert (copy.expected.root, copy.expected.members) == (30, (10, 20, 30))
    assert set(copy.recent) == {30, copy.rank}
    assert "this rank (30)" in str(copy)


def test_counts_are_not_taken_for_ranks(memory, numbered):
    async def body(mesh):
        copy = MeshHandle(mesh).renumber(LengthMismatch(1, 2, 0, 0))
        return copy.rank, copy.expected, copy.found, copy.observer

    assert memory.run(3, body)[0] == (20, 2, 0, 10)


def test_a_front_ends_own_cause_reaches_every_rank(memory):
    async def body(mesh):
        if mesh.rank == 0:
            MeshHandle(mesh).fail(Abandoned(0, Tag("recv", 0, 0), (2,)))
        await trio.sleep_forever()

    assert [cause(each, Abandoned).culprits for each in memory.outcomes(3, body)] == [(2,)] * 3


def test_waits_are_described_by_lane_and_by_mailbox(memory):
    async def body(mesh):
        handle, box = MeshHandle(mesh), mesh.mailbox("box")
        async with trio.open_nursery() as nursery:
            await trio.sleep(2 * mesh.rank)
            nursery.start_soon(mesh.world.barrier)
            nursery.start_soon(partial(box.send, 1, to=0) if mesh.rank else box.receive)
            await trio.sleep(1)
            choices = ({"lane": ""}, {"lane": "other"}, {"mailbox": "box"})
            return [handle.describe_waits(**choice) for choice in choices]

    assert memory.run(2, body)[0] == [
        "call 1, barrier() in group 0, waiting for rank 1",
        "",
        "mailbox.receive() on mailbox 'box'",
    ]


def test_a_failure_is_explained_by_a_new_error_and_the_first_is_unchanged(memory):
    # So many ranks use a tree, in which rank 1 waits only for rank 0.
    size, absent = 17, 16

    async def main(rank, opening):
        with pytest.RaisesGroup(Abandoned) as caught:
            async with opening as mesh:
                with trio.move_on_after(1 if rank == 1 else 100):
                    if rank == absent:
                        await trio.sleep_forever()
                    await mesh.world.barrier()
                [first] = causes(mesh.failure)
                before = attrs.asdict(first)
                await MeshHandle(mesh).explained()
                [fuller] = causes(mesh.failure)
        if rank == 1:
            assert attrs.asdict(first) == before
            assert (first.waiting_for, fuller.waiting_for) == ((0,), (absent,))
            assert causes(caught.value) == [fuller]
        return causes(caught.value)[0].waiting_for

    assert memory.launch(size, main) == [(absent,)] * size


def test_waiting_for_the_explanation_ends_whatever_the_failure_is(memory):
    async def body(mesh):
        handle = MeshHandle(mesh)
        await handle.explained()
        if mesh.rank == 0:
            raise KeyError
        try:
            await trio.sleep_forever()
        finally:
            with trio.fail_after(0.1, shield=True):
                await handle.explained()

    assert cause(memory.outcomes(2, body)[1], PeerFailed).rank == 0
