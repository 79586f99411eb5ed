"""An HTTP server and client on the fake network.

httpx connects through trio, so it works as it is. `hypercorn.trio.serve` makes its socket with the
standard library, and so would bind a real port. In tests, give Hypercorn's connection handler to
`trio.serve_tcp` instead. That handler is not Hypercorn's public API, and runs no lifespan events.
"""

from functools import partial

import httpx
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from trio_collective import join_mesh
from trio_collective.testing import open_cluster


async def serve_on_fake_network(app, port, task_status=trio.TASK_STATUS_IGNORED):
    handler = partial(TCPServer, ASGIWrapper(app), Config(), WorkerContext(None), {})
    await trio.serve_tcp(handler, port, task_status=task_status)


async def service():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"rank %d" % mesh.rank})

    async with trio.open_nursery() as nursery:
        await nursery.start(serve_on_fake_network, app, 8080)
        async with join_mesh() as mesh:
            await mesh.wait_stop_requested()


async def test_each_rank_answers(autojump_clock):
    async with open_cluster(2) as cluster, httpx.AsyncClient(trust_env=False) as client:
        cluster.start(service)
        await cluster.wait_connected()
        for rank in 0, 1:
            assert (await client.get(f"http://rank{rank}:8080")).text == f"rank {rank}"
        for rank in 0, 1:
            cluster.crash(rank)
