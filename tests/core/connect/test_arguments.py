"""A caller's mistake is a plain error that names it, raised before anything is sent."""

import asyncio
import math
import socket

import pytest
import trio
import trio.testing
from trio.testing._fake_net import FakeNet

from trio_collective import InvalidGroup, Listener, Settings, join_mesh, open_mesh, wrap_streams
from trio_collective._core.connect.variables import environment

from .support import (
    PORT,
    RENDEZVOUS,
    DictStore,
    assert_formed,
    both_openers,
    ip,
    member,
    open_sockets,
    run_hosts,
    seeds,
)

TWO = [RENDEZVOUS, f"{ip(1)}:{PORT}"]
BAD_FOR_BOTH = [
    ({"timeout": 0}, ValueError, "timeout"),
    ({"timeout": -1}, ValueError, "timeout"),
    ({"timeout": math.nan}, ValueError, "timeout"),
    ({"timeout": None}, TypeError, "timeout"),
    ({"settings": {}}, TypeError, "settings"),
    ({"rank": "0"}, TypeError, "rank"),
    ({"rank": True}, TypeError, "rank"),
    ({"rank": 2}, ValueError, "rank"),
    ({"rank": -1}, ValueError, "rank"),
]


async def enter(opening):
    async with opening:
        pytest.fail("it was accepted")


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        *BAD_FOR_BOTH,
        ({"addresses": RENDEZVOUS}, TypeError, "addresses"),
        ({"addresses": set(TWO)}, TypeError, "addresses"),
        ({"addresses": []}, InvalidGroup, "mesh of 0"),
        ({"addresses": [RENDEZVOUS] * 4097}, InvalidGroup, "limit of 4096"),
        ({"addresses": [RENDEZVOUS, "rank1"]}, ValueError, "rank 1's address.*no port"),
        ({"addresses": [RENDEZVOUS, "rank1:0"]}, ValueError, "rank 1's address.*port"),
        ({"addresses": [RENDEZVOUS, ("rank1", PORT)]}, TypeError, "rank 1's address"),
    ],
)
async def test_open_mesh_names_a_bad_argument_and_closes_the_listener(change, error, text):
    async def main():
        good = {"rank": 0, "listener": await Listener.bind(ip(0)), "addresses": TWO}
        with pytest.raises(error, match=text):
            await enter(open_mesh(**good | change))
        return open_sockets()

    assert await run_hosts(main) == [[]]


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        *BAD_FOR_BOTH,
        ({"size": 0}, ValueError, "size"),
        ({"size": 4097}, ValueError, "size"),
        ({"size": 2.0}, TypeError, "size"),
        ({"rendezvous": ("rank0", PORT)}, TypeError, "rendezvous"),
        ({"rendezvous": "rank0:0"}, ValueError, "rendezvous.*port"),
        ({"rendezvous": None}, ValueError, "TRIO_COLLECTIVE_RENDEZVOUS"),
        ({"rank": None, "size": None}, ValueError, "trio-collective run"),
        ({"name": None}, TypeError, "name"),
        ({"name": "n" * 201}, ValueError, "name"),
        ({"bind": 5000}, TypeError, "bind"),
        ({"bind": "rank0:65536"}, ValueError, "bind.*port"),
        ({"bind": "rank0:5010-5000"}, ValueError, "bind.*lowest to the highest"),
        ({"bind": "rank0:0-10"}, ValueError, "bind.*from 1 to 65535"),
        ({"bind": "rank0:5000-"}, ValueError, "bind.*port"),
        ({"bind": "rank0:1-9", "advertise": "rank0:5"}, ValueError, "must name none"),
        ({"advertise": "rank0:1-9"}, ValueError, "advertise.*port"),
        ({"store": "tcp://rank0:1"}, TypeError, "store must be a torch.distributed.Store"),
        ({"store": DictStore()}, ValueError, "a rendezvous or a store, not both"),
        ({"advertise": ""}, ValueError, "advertise"),
        ({"advertise": "0.0.0.0"}, ValueError, "advertise"),
        ({"advertise": "[::]:5000"}, ValueError, "advertise"),
    ],
)
async def test_join_mesh_names_a_bad_argument(change, error, text):
    async def main():
        with pytest.raises(error, match=text):
            await enter(join_mesh(**{"rendezvous": RENDEZVOUS, "rank": 0, "size": 2} | change))

    await run_hosts(main)


async def test_a_lone_rank_needs_no_address():
    environment.set({})
    async with join_mesh(rank=0, size=1) as mesh:
        assert await mesh.world.all_gather(b"me") == [b"me"]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (lambda a, b: (0, [a]), TypeError, "streams must map"),
        (lambda a, b: (2, {0: a}), InvalidGroup, "2 is no rank"),
        (lambda a, b: ("0", {1: a}), TypeError, "rank"),
        (lambda a, b: (0, {0: a}), InvalidGroup, r"needs streams to \[1\]"),
        (lambda a, b: (0, {1: a, 3: b}), InvalidGroup, r"needs streams to \[1, 2\]"),
        (lambda a, b: (0, {1: a.send_stream}), TypeError, r"streams\[1\]"),
        (lambda a, b: (0, {1: a, 2: a}), ValueError, "a stream of its own"),
    ],
)
async def test_wrap_streams_names_a_bad_argument(arguments, error, text):
    with pytest.raises(error, match=text):
        await enter(wrap_streams(*arguments(*trio.testing.memory_stream_pair())))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((None,), TypeError, "host"),
        (("",), ValueError, "host"),
        (("a b",), ValueError, "host"),
        ((ip(0), "80"), TypeError, "port"),
        ((ip(0), True), TypeError, "port"),
        ((ip(0), -1), ValueError, "port"),
        ((ip(0), 65536), ValueError, "port"),
        ((f"{ip(0)}:5000", 6000), ValueError, "5000.*6000"),
        (("nowhere",), socket.gaierror, "cannot listen on nowhere"),
        ((ip(5), 80), OSError, f"cannot listen on {ip(5)}:80"),
    ],
)
async def test_listener_names_a_bad_argument(arguments, error, text):
    async def main():
        with pytest.raises(error, match=text):
            await Listener.bind(*arguments)
        return open_sockets()

    assert await run_hosts(main) == [[]]


async def test_a_listener_knows_its_address_even_after_closing_twice():
    async def main():
        listener = await Listener.bind("rank0")
        listener.close()
        listener.close()
        return listener

    [listener] = await run_hosts(main)
    assert listener.port > 0
    assert listener.address == f"{ip(0)}:{listener.port}"
    assert listener.address in repr(listener)


async def test_open_mesh_needs_a_listener_that_is_open_and_its_own():
    async def main():
        with pytest.raises(TypeError, match=r"Listener\.bind"):
            await enter(open_mesh(0, RENDEZVOUS, TWO))
        listener = await Listener.bind(ip(0))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(enter, open_mesh(0, listener, TWO))
            await trio.testing.wait_all_tasks_blocked()
            with pytest.raises(trio.ClosedResourceError, match="another mesh"):
                await enter(open_mesh(0, listener, TWO))
            assert len(open_sockets()) == 1
            nursery.cancel_scope.cancel()
        with pytest.raises(trio.ClosedResourceError, match="closed"):
            await enter(open_mesh(0, listener, TWO))

    await run_hosts(main)


@both_openers
@seeds(1)
async def test_numpys_numbers_do_wherever_pythons_do(opener):
    numpy = pytest.importorskip("numpy")
    settings = Settings(
        window=numpy.int32(4096),
        max_payload=numpy.uint64(8192),
        liveness=numpy.int64(5),
        stall_warning=numpy.float32(0.5),
    )
    plain = Settings(window=4096, max_payload=8192, liveness=5.0, stall_warning=0.5)
    assert repr(settings) == repr(plain)
    options = {"settings": settings, "timeout": numpy.int8(9)}
    mains = [member(opener, rank, numpy.int64(2), **options) for rank in numpy.arange(2)]
    assert_formed(await run_hosts(*mains))
    for wrong in (numpy.True_, numpy.float64(1), numpy.arange(2)):
        with pytest.raises(TypeError, match="window must be an int"):
            Settings(window=wrong)


WAYS_IN = {
    "join_mesh": lambda: enter(join_mesh("127.0.0.1:1", rank=1, size=2)),
    "Listener": lambda: Listener.bind("127.0.0.1"),
    "open_mesh": lambda: enter(open_mesh(0, None, [])),
    "wrap_streams": lambda: enter(wrap_streams(0, {})),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_under_asyncio_the_error_says_what_to_use(way):
    with pytest.raises(RuntimeError, match=f"{way} must run under trio.* trio_collective.asyncio"):
        asyncio.run(WAYS_IN[way]())


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_on_trios_fake_net_the_error_says_what_to_use(rank, host):
    FakeNet().enable()
    with pytest.raises(RuntimeError, match="run_ranks as network="):
        await enter(join_mesh(f"{host}:1", rank=rank, size=2))
    with pytest.raises(RuntimeError, match="run_ranks as network="):
        await Listener.bind(host)
