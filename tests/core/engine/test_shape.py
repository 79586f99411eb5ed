"""The mesh's shape: one receive task for each peer reads its link, and writes to memory channels.

No test of behaviour can see this, so these tests watch the mesh from inside.
"""

import collections

import pytest
import trio

from trio_collective import Reduce
from trio_collective._core.engine.engine import Engine
from trio_collective._core.links.base import InlineLink
from trio_collective._core.links.linker import Linker
from trio_collective._core.links.polling import Poller

from ..transports import Fake, MiB, pattern


async def every_kind_of_traffic(mesh):
    world, box = mesh.world, mesh.mailbox("box")
    for _ in range(20):
        await world.barrier()
        await world.all_reduce(1, Reduce.SUM)
        await world.all_reduce([0.5], Reduce.MAX, label=3)
        await box.send(None, to=(mesh.rank + 1) % mesh.size)
        await box.receive(source=(mesh.rank - 1) % mesh.size)
    await world.on_lane("side").broadcast(pattern(3 * MiB))
    await world.all_gather_object(mesh.rank)
    return sum(peer.messages_sent for peer in mesh.statistics().peers.values())


@pytest.fixture(autouse=True)
def polling(monkeypatch):
    """Ranks in one process never poll, but a poll is the likeliest place for a short cut."""

    def poller_for(linker, links):
        return Poller(0) if all(link.pollable for link in links.values()) else None

    monkeypatch.setattr(Linker, "poller_for", poller_for)


def check_memory_channels(transport, monkeypatch):
    put, taken = [], []
    send, receive = trio.MemorySendChannel.send_nowait, trio.MemoryReceiveChannel.receive_nowait

    def send_nowait(channel, frame):
        put.append(trio.lowlevel.current_task().name)
        send(channel, frame)

    def receive_nowait(channel):
        taken.append(frame := receive(channel))
        return frame

    monkeypatch.setattr(trio.MemorySendChannel, "send_nowait", send_nowait)
    monkeypatch.setattr(trio.MemoryReceiveChannel, "receive_nowait", receive_nowait)
    sent = sum(transport.run(3, every_kind_of_traffic))
    assert len(put) == len(taken) == sent > 0, "a frame did not pass through a memory channel"
    assert all(": receive from rank " in name for name in put)


class Readers(trio.abc.Instrument):
    """Notes the tasks during whose steps each link was read."""

    def __init__(self):
        self.peers, self.bytes_read = {}, collections.Counter()
        self.tasks = collections.defaultdict(set)

    def after_task_step(self, task):
        for pair, peer in self.peers.items():
            if peer.link.bytes_read != self.bytes_read[pair]:
                self.bytes_read[pair] = peer.link.bytes_read
                self.tasks[pair].add(task.name)


def check_readers(transport, monkeypatch):
    readers, attach = Readers(), Engine.attach

    def attach_and_watch(engine, rank, *args):
        attach(engine, rank, *args)
        readers.peers[engine.rank, rank] = engine.peers[rank]
        trio.lowlevel.add_instrument(readers)

    monkeypatch.setattr(Engine, "attach", attach_and_watch)
    transport.run(3, every_kind_of_traffic)
    pairs = [(rank, peer) for rank in range(3) for peer in range(3) if rank != peer]
    expected = {(rank, peer): {f"rank {rank}: receive from rank {peer}"} for rank, peer in pairs}
    assert readers.tasks == expected, "another task has read a link"


def test_every_frame_goes_from_a_receive_task_through_a_memory_channel(transport, monkeypatch):
    check_memory_channels(transport, monkeypatch)


def test_only_a_peers_receive_task_reads_its_link(transport, monkeypatch):
    check_readers(transport, monkeypatch)


def test_a_deque_in_place_of_the_channel_would_be_noticed(memory, monkeypatch):
    class Deque(collections.deque):
        send_nowait, receive_nowait = collections.deque.append, collections.deque.popleft
        close = collections.deque.clear

    class OpenDeque:
        def __getitem__(self, kind):
            return self

        def __call__(self, size):
            return (Deque(),) * 2

    monkeypatch.setattr(trio, "open_memory_channel", OpenDeque())
    with pytest.raises(AssertionError, match="did not pass through a memory channel"):
        check_memory_channels(memory, monkeypatch)


def test_another_task_that_read_a_link_would_be_noticed(monkeypatch):
    read_all = InlineLink.read_all

    async def have_another_task_read(*args):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_all, *args)

    monkeypatch.setattr(InlineLink, "read_all", have_another_task_read)
    with pytest.raises(AssertionError, match="another task has read a link"):
        check_readers(Fake(), monkeypatch)
