"""What a mesh holds, and the work that it does, grow no faster than what is asked of it."""

import gc
import tracemalloc

import pytest
import trio
import trio.testing

from trio_collective import Deadlock, Desync, Settings, Tag
from trio_collective._core.wire import records
from trio_collective._core.wire.control import Control, Failure

from ..transports import VIRTUAL, MiB, cause
from ..wire.script import memory_under


def test_a_retried_send_holds_one_payload_at_a_time(memory):
    value = bytes(MiB)

    async def body(mesh):
        await trio.sleep(1000 * mesh.rank)
        await mesh.world.broadcast(b"fills the window")
        if mesh.rank == 0:
            with memory_under(5 * MiB):
                for _ in range(30):
                    with trio.move_on_after(0.1) as scope:
                        await mesh.world.broadcast_object(value)
                    assert scope.cancelled_caught

    gc.disable()
    try:
        memory.run(2, body, Settings(window=1))
    finally:
        gc.enable()


class Steps(trio.abc.Instrument):
    count = 0

    def before_task_step(self, task):
        self.count += 1


@pytest.mark.parametrize("to", [0, 1], ids=["to itself", "to a peer"])
@pytest.mark.parametrize("crowd", ["receivers", "senders"])
def test_a_message_wakes_few_of_the_tasks_on_its_mailbox(memory, crowd, to):
    tasks, steps = 200, Steps()

    async def work(call, together):
        if not together:
            await trio.sleep(1)
            trio.lowlevel.add_instrument(steps)
        async with trio.open_nursery() as nursery:
            for _ in range(tasks):
                if together:
                    nursery.start_soon(call)
                else:
                    await call()
                    await trio.sleep(1)

    async def body(mesh):
        box = mesh.mailbox("box")
        async with trio.open_nursery() as nursery:
            if mesh.rank == 0:
                nursery.start_soon(work, lambda: box.send(1, to=to), crowd == "senders")
            if mesh.rank == to:
                nursery.start_soon(work, lambda: box.receive(source=0), crowd == "receivers")

    memory.run(2, body, Settings(window=1))
    assert tasks <= steps.count < 40 * tasks


def test_a_receiver_that_is_cancelled_as_mail_comes_leaves_it_to_the_next(memory):
    async def body(mesh):
        box, first = mesh.mailbox("box"), trio.CancelScope()

        async def leave():
            with first:
                await box.receive(source=0)

        async with trio.open_nursery() as nursery:
            for receiver in (leave, lambda: box.receive(source=0)):
                nursery.start_soon(receiver)
                await trio.testing.wait_all_tasks_blocked()
            first.cancel()
            await box.send(1, to=0)
        return first.cancelled_caught

    assert memory.run(1, body) == [True]


def test_notices_of_a_desync_do_not_grow_with_the_mesh():
    def notice(size):
        tags = [Tag(kind, 0, 1, tuple(range(size))) for kind in ("barrier", "broadcast")]
        return records.dumps(Failure((Desync(1, *tags, 0),)))

    assert len(notice(2048)) < len(notice(16)) + 10
    # One from each peer.
    with memory_under(4 * MiB):
        heard = [records.loads(Control, data) for data in [notice(2048)] * 2047]
    assert heard[-1].causes[0].expected.members == tuple(range(2048))


@pytest.mark.parametrize("direction", [1, -1])
def test_the_bytes_that_a_deadlock_takes_grow_no_faster_than_the_square(monkeypatch, direction):
    parsed, loads = [], records.loads

    def count_and_load(annotation, data):
        parsed.append(len(data))
        return loads(annotation, data)

    async def body(mesh):
        pair = mesh.group(mesh.rank + 100, [mesh.rank, (mesh.rank + direction) % mesh.size])
        await pair.broadcast(root=1)

    def bytes_for_each_pair(size):
        parsed.clear()
        for result in VIRTUAL["memory"]().outcomes(size, body):
            assert len(cause(result, Deadlock).calls) == size
        return sum(parsed) / (size * (size - 1))

    monkeypatch.setattr(records, "loads", count_and_load)
    assert bytes_for_each_pair(24) < 1.1 * bytes_for_each_pair(12)


@pytest.mark.front_ends
def test_a_group_id_takes_under_300_bytes(memory):
    count = 2500

    async def body(mesh):
        tracemalloc.start()
        try:
            for number in range(count):
                await mesh.group(f"request {number}", [0]).barrier()
                if number == count // 5:
                    before = tracemalloc.get_traced_memory()[0]
            grown = tracemalloc.get_traced_memory()[0] - before
        finally:
            tracemalloc.stop()
        await mesh.group("request 0", [0]).barrier()
        return grown / (count - count // 5), mesh.statistics().recent_calls[-1].sequence

    [(each, sequence)] = memory.run(1, body)
    assert each < 300
    assert sequence == 2
