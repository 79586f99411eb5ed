"""Point-to-point messages."""

import pytest
import trio
import trio.testing

from trio_collective import Abandoned, Desync, Message, PeerClosed, Settings, causes

from ..transports import KiB, MiB, cause, pattern


@pytest.mark.parametrize("window", [1, MiB])
@pytest.mark.front_ends
def test_messages_between_two_ranks_keep_their_order(transport, window):
    values = [None, b"", pattern(MiB + 1), *range(20), pattern(70 * KiB), "last"]

    async def body(mesh):
        box = mesh.mailbox("box")
        if mesh.rank == 0:
            return [message async for message in box]
        for value in values:
            await box.send(value, to=0)

    messages = transport.run(3, body, Settings(window=window))[0]
    assert {type(message) for message in messages} == {Message}
    for sender in (1, 2):
        assert [value for source, value in messages if source == sender] == values


def test_receiving_from_one_source_leaves_the_others_mail(virtual):
    async def body(mesh):
        box = mesh.mailbox("box")
        if mesh.rank == 0:
            return [await box.receive(source=2), await box.receive()]
        await trio.sleep(mesh.rank)
        await box.send(f"from {mesh.rank}", to=0)

    assert virtual.run(3, body)[0] == [Message(2, "from 2"), Message(1, "from 1")]


@pytest.mark.front_ends
def test_mailboxes_are_apart_and_keep_mail_that_came_before_they_were_opened(transport):
    async def body(mesh):
        for name in "ab" if mesh.rank == 0 else "":
            await mesh.mailbox(name).send(name, to=1)
        await mesh.world.barrier()
        return [(await mesh.mailbox(name).receive()).value for name in "ba" * mesh.rank]

    assert transport.run(2, body) == [[], ["b", "a"]]


@pytest.mark.parametrize("window", [1, MiB])
def test_many_tasks_may_send_and_receive_at_once(transport, window):
    async def send(box, task, to):
        for n in range(5):
            await box.send((task, n, bytes(n * 150 * KiB * (task == 0))), to=to)

    async def receive(box, received):
        for _ in range(5):
            received.append((await box.receive()).value[:2])

    async def body(mesh):
        box, received = mesh.mailbox("box"), []
        async with trio.open_nursery() as nursery:
            for task in range(4):
                nursery.start_soon(send, box, task, 1 - mesh.rank)
                nursery.start_soon(receive, box, received)
        return sorted(received, key=lambda pair: pair[0])

    expected = [(task, n) for task in range(4) for n in range(5)]
    assert transport.run(2, body, Settings(window=window)) == [expected] * 2


def test_a_busy_source_does_not_starve_the_others(virtual):
    async def body(mesh):
        box = mesh.mailbox("box")
        for _ in range([0, 20, 1][mesh.rank]):
            await box.send(None, to=0)
        await trio.sleep(1)
        return [message.source async for message in box] if mesh.rank == 0 else None

    assert 2 in virtual.run(3, body)[0][:2]


@pytest.mark.parametrize("size", [1, 2])
def test_a_rank_may_send_to_itself_within_its_window(virtual, size):
    async def body(mesh):
        box, value = mesh.mailbox("box"), [1]
        await box.send(value, to=mesh.rank)
        value.clear()
        with trio.move_on_after(5):
            await box.send("beyond the window", to=mesh.rank)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: box.send("next", to=mesh.rank))
            return [(await box.receive(source=mesh.rank)).value for _ in range(2)]

    assert virtual.run(size, body, Settings(window=1)) == [[[1], "next"]] * size


def test_sending_and_receiving_checkpoint(memory):
    async def body(mesh):
        box = mesh.mailbox("box")
        for to in (mesh.rank, 1 - mesh.rank):
            with trio.testing.assert_checkpoints():
                await box.send(None, to=to)
        await trio.sleep(1)
        for receive in (box.receive, box.__anext__):
            with trio.testing.assert_checkpoints():
                await receive()

    memory.run(2, body)


@pytest.mark.parametrize("patience", [0.25, 0.3])
def test_a_cancelled_receive_consumes_nothing(virtual, patience):
    async def body(mesh):
        box, received = mesh.mailbox("box"), []
        for n in range(10 if mesh.rank == 0 else 0):
            await trio.sleep(0.5)
            await box.send(n, to=1)
        while mesh.rank == 1 and len(received) < 10:
            with trio.move_on_after(0):
                pytest.fail(f"a cancelled receive gave {await box.receive()}")
            with trio.move_on_after(patience):
                received.append((await box.receive()).value)
        return received

    assert virtual.run(2, body)[1] == list(range(10))


def test_a_send_cancelled_at_a_full_window_never_arrives(virtual):
    async def body(mesh):
        box = mesh.mailbox("box")
        if mesh.rank == 1:
            await trio.sleep(10)
            return [message.value async for message in box]
        await box.send("first", to=1)
        with trio.move_on_after(5):
            await box.send("withdrawn", to=1)
        await box.send("last", to=1)

    assert virtual.run(2, body, Settings(window=1))[1] == ["first", "last"]


def _cancel_a_send_that_has_begun(valved, value):
    async def body(mesh):
        box = mesh.mailbox("box")
        if mesh.rank == 1:
            return [message.value async for message in box]
        await trio.sleep(1)
        valved.ends[0][1].hold_after(10)
        with trio.move_on_after(1) as scope:
            await box.send(value, to=1)
        valved.ends[0][1].release()
        return scope.cancelled_caught

    return valved.outcomes(2, body)


def test_a_send_cancelled_in_its_last_piece_returns_and_is_delivered(valved):
    assert _cancel_a_send_that_has_begun(valved, "hello") == [False, ["hello"]]


def test_a_send_cancelled_in_an_earlier_piece_is_abandoned(valved):
    outcomes = _cancel_a_send_that_has_begun(valved, bytes(2 * MiB))
    assert [cause(outcome, Abandoned).rank for outcome in outcomes] == [0, 0]


def test_iteration_ends_only_when_every_other_rank_has_finished(virtual):
    async def body(mesh):
        if mesh.rank == 0:
            return [message async for message in mesh.mailbox("box")], trio.current_time()
        await trio.sleep_until(10 * mesh.rank)

    assert virtual.run(3, body)[0] == ([], 20)
    assert virtual.run(1, body)[0] == ([], 0)


@pytest.mark.parametrize(("source", "finished"), [(1, [1]), (None, [1, 2])])
@pytest.mark.front_ends
def test_waiting_on_ranks_that_have_finished_is_peer_closed(transport, source, finished):
    async def body(mesh):
        box = mesh.mailbox("box")
        if mesh.rank == 1:
            await box.send("last words", to=0)
        if mesh.rank == 0:
            assert await box.receive(source=source) == (1, "last words")
            await box.receive(source=source)

    for outcome in transport.outcomes(3, body):
        assert [(type(e), e.rank) for e in causes(outcome)] == [(PeerClosed, r) for r in finished]


@pytest.mark.front_ends
def test_sending_beyond_the_window_to_a_finished_rank_is_peer_closed(transport):
    async def body(mesh):
        while mesh.rank == 0:
            await mesh.mailbox("box").send(None, to=1)

    assert cause(transport.outcomes(2, body, Settings(window=KiB))[0], PeerClosed).rank == 1


@pytest.mark.front_ends
def test_mail_left_unread_is_logged_and_no_failure(transport, warnings_logged):
    async def body(mesh):
        results = mesh.mailbox("results")
        for _ in range(3 if mesh.rank == 0 else 0):
            await results.send(None, to=1)

    transport.run(2, body)
    assert warnings_logged() == ["rank 1 left 3 unread in mailbox 'results'"]


@pytest.mark.front_ends
def test_mail_to_a_mailbox_that_its_receiver_never_opened_fails_the_end(transport):
    async def body(mesh):
        mailbox = mesh.mailbox("job" if mesh.rank == 1 else "jobs")
        for number in range(5 if mesh.rank == 0 else 0):
            await mailbox.send(number, to=1)

    for result in transport.outcomes(3, body):
        error = cause(result, Desync)
        assert {error.rank, error.observer} == {0, 1}
        assert "mailbox.send() on mailbox 'jobs'" in str(error)
        assert "the receiver never opened that mailbox" in str(error)


@pytest.mark.parametrize("stopper", range(3))
def test_after_a_stop_such_mail_is_only_logged(virtual, warnings_logged, stopper):
    async def body(mesh):
        if mesh.rank == 0:
            await mesh.mailbox("jobs").send(None, to=1)
        if mesh.rank == stopper:
            await trio.sleep(5)
            mesh.request_stop()

    virtual.run(3, body)
    assert warnings_logged() == ["rank 1 left 1 unread in mailbox 'jobs'"]
