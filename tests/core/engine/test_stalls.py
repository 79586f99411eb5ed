"""Long waits explain themselves: in the log, in `Abandoned`, and in the statistics."""

import math

import attrs
import pytest
import trio

from trio_collective import Abandoned, Reduce, Settings
from trio_collective._core.links.shared import moving

from ..transports import EVERY, Fake, KiB, cause, leaves

RINGS_OR_SOCKET = "shared memory" if moving.RINGS else "unix socket"
SOON = Settings(stall_warning=10)


def test_a_long_wait_is_logged_once_after_stall_warning(virtual, warnings_logged):
    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(9)
            assert not warnings_logged()
            await trio.sleep(3)
            assert warnings_logged()
            await trio.sleep(100)
        await mesh.group("tp", [0, 1]).all_reduce(1, Reduce.MAX)

    virtual.run(2, body, SOON)
    (report,) = warnings_logged()
    headline, detail = report.splitlines()
    assert "all_reduce(MAX, int64) in group 'tp', for rank 1" in headline
    assert "in no call" in detail


@pytest.mark.parametrize(("limit", "pause"), [(10, 9), (math.inf, 300)])
def test_waits_within_stall_warning_are_not_logged(virtual, warnings_logged, limit, pause):
    async def body(mesh):
        for _ in range(3):
            await trio.sleep(pause * mesh.rank)
            await mesh.world.barrier()

    virtual.run(2, body, Settings(stall_warning=limit))
    assert not warnings_logged()


def test_idle_waits_warn_nobody(virtual, warnings_logged):
    async def body(mesh):
        if mesh.rank == 0:
            await trio.sleep(100)
            await mesh.world.broadcast_object("work")
            await mesh.mailbox("box").send("mail", to=1)
            mesh.request_stop()
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.broadcast_object)
            nursery.start_soon(mesh.mailbox("box").receive)
            nursery.start_soon(mesh.wait_stop_requested)

    virtual.run(2, body, SOON)
    assert not warnings_logged()


def test_a_report_says_which_call_the_absent_rank_is_in(virtual, warnings_logged):
    async def body(mesh):
        if mesh.rank == 2:
            await trio.sleep(30)
        if mesh.rank:
            await mesh.group("upstream", [2, 1]).broadcast(b"")
        if mesh.rank < 2:
            await mesh.group("downstream", [0, 1]).barrier()

    virtual.run(3, body, SOON)
    (report,) = warnings_logged()
    assert "it is in call 1, broadcast(root=0) in group 'upstream'" in report


def test_a_report_says_when_an_event_loop_does_not_answer(valved, warnings_logged):
    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(1)
            valved.ends[1][0].hold_after(0)
            await trio.sleep(30)
            valved.ends[1][0].release()
        await mesh.world.barrier()

    valved.run(2, body, SOON)
    (report,) = warnings_logged()
    assert "event loop does not answer" in report


def test_waiting_at_the_end_of_the_block_is_logged(virtual, warnings_logged):
    async def body(mesh):
        await trio.sleep(30 * mesh.rank)

    virtual.run(2, body, SOON)
    (report,) = warnings_logged()
    assert "the end of the block, for rank 1" in report


@pytest.mark.parametrize("by_mail", [False, True], ids=["lane", "mailbox"])
def test_waiting_for_credit_is_logged(virtual, warnings_logged, by_mail):
    async def body(mesh):
        box = mesh.mailbox("box")
        await trio.sleep(30 * mesh.rank)
        for _ in range(3):
            if not by_mail:
                await mesh.world.broadcast(bytes(KiB))
            else:
                await (box.receive() if mesh.rank else box.send(bytes(KiB), to=1))

    virtual.run(2, body, Settings(stall_warning=10, window=KiB))
    (report,) = warnings_logged()
    assert ("mailbox.send" if by_mail else "broadcast") in report
    assert "for rank 1" in report


def check_the_absent_are_named(transport, size, warnings_logged, *, impatient):
    async def body(mesh):
        await mesh.group(f"own {mesh.rank}", [mesh.rank]).barrier(label=f"last of {mesh.rank}")
        if mesh.rank in (2, 4):
            await trio.sleep_forever()
        with trio.fail_at(30 if mesh.rank in impatient else math.inf):
            await mesh.world.barrier()

    def check(text):
        assert text.splitlines()[0].endswith("for ranks 2 and 4")
        assert "label='last of 2'" in text
        assert "label='last of 4'" in text

    outcomes = transport.outcomes(size, body, SOON)
    assert len(warnings_logged()) == size - 2
    for report in warnings_logged():
        check(report)
    for rank, outcome in enumerate(outcomes):
        if rank in impatient:
            assert type(outcome) is trio.TooSlowError
            check(*outcome.__notes__)
        else:
            error = cause(outcome, Abandoned)
            assert error.rank in impatient
            assert (error.call.kind, error.waiting_for) == ("barrier", (2, 4))
            check(str(error))


@pytest.mark.parametrize("impatient", [{1}, {0, 1, 3}], ids=["one deadline", "a shared one"])
def test_the_absent_ranks_are_named_with_their_last_calls(virtual, warnings_logged, impatient):
    check_the_absent_are_named(virtual, 5, warnings_logged, impatient=impatient)


@pytest.mark.parametrize(
    "impatient", [{0}, {16}, set(range(17)) - {2, 4}], ids=["top", "leaf", "all"]
)
def test_they_are_named_through_a_tree_too(memory, warnings_logged, impatient):
    check_the_absent_are_named(memory, 17, warnings_logged, impatient=impatient)


def test_a_timeout_inside_a_nursery_carries_the_note_too(virtual):
    async def wait(mesh):
        with trio.fail_after(5):
            await mesh.world.barrier()

    async def body(mesh):
        async with trio.open_nursery() as nursery:
            if mesh.rank == 0:
                nursery.start_soon(wait, mesh)
            await trio.sleep_forever()

    own, other = virtual.outcomes(2, body)
    (timeout,) = leaves(own)
    assert type(timeout) is trio.TooSlowError
    assert "waiting for rank 1" in timeout.__notes__[0]
    assert cause(other, Abandoned).waiting_for == (1,)


def test_after_a_timeout_around_the_block_the_mesh_has_the_explanation(virtual):
    async def main(rank, opening):
        with pytest.raises(trio.TooSlowError), trio.fail_after(5 if rank == 0 else 100):
            async with opening as mesh:
                if rank == 1:
                    await trio.sleep_forever()
                await mesh.world.barrier()
        return mesh.failure

    assert [cause(o, Abandoned).waiting_for for o in virtual.launch(2, main)] == [(1,), (1,)]


def test_statistics_find_a_straggler(virtual):
    async def body(mesh):
        for _ in range(4):
            await trio.sleep(2 if mesh.rank == 2 else 0)
            await mesh.world.on_lane("work").all_reduce(1, Reduce.SUM)
        return mesh.statistics()

    statistics = virtual.run(4, body)
    assert {r: p.seconds_waited for r, p in statistics[0].peers.items()} == {1: 0, 2: 8, 3: 0}
    assert [each.lanes["work"].seconds_waited for each in statistics] == [8, 8, 0, 8]
    assert statistics[3].lanes["work"].peers[2].seconds_waited == 8
    assert statistics[3].lanes[""].seconds_waited == 0


@pytest.mark.front_ends
def test_statistics_count_calls_and_bytes_by_peer_lane_and_mailbox(transport):
    async def body(mesh):
        before = mesh.statistics()
        await mesh.world.all_gather(bytes(10 + mesh.rank))
        await mesh.world.on_lane("side").broadcast(bytes(100))
        await mesh.mailbox("box").send(None, to=1 - mesh.rank)
        await mesh.mailbox("box").receive()
        return before, mesh.statistics()

    (before, first), (_, second) = transport.run(2, body)
    assert (before.lanes[""].calls, before.peers[1].bytes_sent, before.recent_calls) == (0, 0, ())
    traffic = {name: (n.calls, n.bytes_sent, n.bytes_received) for name, n in first.lanes.items()}
    assert traffic == {"": (1, 10, 11), "side": (1, 100, 0)}
    assert first.peers[1].bytes_sent == 110 + first.mailboxes["box"].bytes_sent
    assert first.peers[1].bytes_sent == second.peers[0].bytes_received
    assert (first.peers[1].messages_sent, first.peers[1].messages_received) == (3, 2)
    assert [call.kind for call in first.recent_calls] == ["all_gather", "broadcast"]
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        first.recent_calls = ()


def test_statistics_show_the_call_in_progress():
    async def body(mesh):
        await trio.sleep(2 * mesh.rank)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.barrier)
            await trio.sleep(1)
            return [wait.call.kind for wait in mesh.statistics().waits]

    assert Fake().run(2, body) == [["barrier"], []]


def test_over_slow_links_only_the_absent_rank_is_named():
    async def body(mesh):
        if mesh.rank == 9:
            await trio.sleep_forever()
        with trio.move_on_after(5 if mesh.rank == 3 else math.inf):
            await mesh.world.barrier()

    for outcome in Fake(latency=0.13).outcomes(17, body):
        error = cause(outcome, Abandoned)
        assert error.waiting_for == (9,)
        assert "in no call" in error.activity[9]


@pytest.mark.parametrize("size", [3, 17])
def test_a_rank_that_gives_up_a_moment_later_learns_what_the_first_found(size):
    async def body(mesh):
        if mesh.rank == 2:
            await trio.sleep_forever()
        # Rank 1's question comes when rank 2 has heard of the failure, and no longer answers.
        with trio.move_on_at({0: 50, 1: 50.25}.get(mesh.rank, math.inf)):
            await mesh.world.barrier()

    error = cause(Fake(latency=0.1).outcomes(size, body)[1], Abandoned)
    assert (error.rank, error.waiting_for) == (1, (2,))
    assert "in no call" in error.activity[2]


def test_statistics_count_the_wait_in_progress(virtual):
    async def body(mesh):
        await trio.sleep(60 * (mesh.rank == 2))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.barrier)
            await trio.sleep(30)
            return mesh.statistics()

    statistics = virtual.run(3, body)[0]
    assert {rank: peer.seconds_waited for rank, peer in statistics.peers.items()} == {1: 0, 2: 30}
    assert statistics.lanes[""].seconds_waited == 30
    assert [(w.call.kind, w.seconds, w.ranks) for w in statistics.waits] == [("barrier", 30, (2,))]


@pytest.mark.parametrize(
    ("name", "link"),
    [("memory", "stream"), ("tcp", "tcp"), ("rings", RINGS_OR_SOCKET), ("unix", "unix socket")],
)
def test_statistics_name_each_peers_link(name, link):
    async def body(mesh):
        return mesh.statistics().peers[1 - mesh.rank].link

    assert EVERY[name]().run(2, body) == [link] * 2


def test_waiting_for_room_in_ones_own_mailbox_is_logged(memory, warnings_logged):
    async def body(mesh):
        with trio.move_on_after(30):
            while True:
                await mesh.mailbox("box").send(bytes(KiB), to=0)

    memory.run(1, body, Settings(stall_warning=10, window=KiB))
    report, _about_unread_mail = warnings_logged()
    assert "whose own mail no task is taking" in report
