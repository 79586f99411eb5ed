"""Reaching a real server, such as a database on loopback, from a cluster's block.

A task is on the fake network by way of its `contextvars`, and a socket stays on the network on
which it was made. So connect before the block, or start a task in a context copied before it.
"""

import contextvars
import socket

import trio

from trio_collective.testing import open_cluster


async def test_a_real_server_is_reached_from_the_block():
    async def greet(port):
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            await stream.send_all(b"hello")

    outside = contextvars.copy_context()
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with open_cluster(2), trio.open_nursery() as nursery:
            outside.run(nursery.start_soon, greet, server.getsockname()[1])
        with server.accept()[0] as connection:
            assert connection.recv(5) == b"hello"
