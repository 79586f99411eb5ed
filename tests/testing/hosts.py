"""Sockets on two hosts, fake or real, with no mesh involved."""

import contextvars
import errno
from contextlib import ExitStack, asynccontextmanager, contextmanager

import pytest
import trio

from trio_collective.testing._hooks import current_process
from trio_collective.testing._network import attach


class Hosts:
    """The client is on rank 0's host and the server on rank 1's; with no processes, on loopback."""

    def __init__(self, stack, client=None, server=None):
        self.client, self.server = client, server
        self.ip = server.host.ip if server else "127.0.0.1"
        self._stack = stack

    def socket(self, process):
        context = contextvars.copy_context()
        context.run(current_process.set, process)
        return self._stack.enter_context(context.run(trio.socket.socket))

    async def listener(self):
        listener = self.socket(self.server)
        await listener.bind((self.ip, 0))
        listener.listen()
        return listener

    async def dial(self, listener):
        client = self.socket(self.client)
        await client.connect(listener.getsockname())
        return client

    async def pair(self):
        with await self.listener() as listener:
            client = await self.dial(listener)
            server, _ = await listener.accept()
        return client, self._stack.enter_context(server)


@asynccontextmanager
async def fake_hosts(network):
    async with attach(network) as fabric:
        with ExitStack() as stack:
            yield Hosts(stack, *(fabric.spawn(fabric.rank_host(rank)) for rank in (0, 1)))


def point_name(network, name, rank):
    """Make `name` resolve to a rank's host from now on, or with None to nothing."""
    fabric = network._fabric()
    if rank is None:
        del fabric.hosts[name]
    else:
        fabric.hosts[name] = fabric.rank_host(rank)


@contextmanager
def fails_with(code):
    with pytest.raises(OSError) as caught:
        yield
    assert errno.errorcode[caught.value.errno] == errno.errorcode[code]


async def send_all(sock, data):
    view = memoryview(data)
    while view:
        view = view[await sock.send(view) :]


async def receive_exactly(sock, size):
    data = bytearray()
    while len(data) < size:
        chunk = await sock.recv(size - len(data))
        assert chunk, f"the stream ended after {len(data)} of {size} bytes"
        data += chunk
    return bytes(data)
