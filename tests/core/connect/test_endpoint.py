"""What a team is given of the network."""

import pytest
import trio

from trio_collective import ConnectTimeout, HandshakeError, Settings
from trio_collective._core.connect.address import Address
from trio_collective._core.endpoint import Endpoint
from trio_collective.testing import FakeNetwork

from .support import PORT, assert_formed, ip, open_sockets, run_hosts, seeds, take_part


def address(host):
    return Address(ip(host), PORT)


async def open_endpoint(host, bind=None, **settings):
    return await Endpoint.open(address(host), bind, Settings(**settings), what="join_team")


async def say_names(conversation):
    await conversation.send_bytes(b"name")
    return await conversation.receive_bytes(limit=4)


async def echo(conversation, name):
    await conversation.send_bytes(name + await conversation.receive_bytes(limit=10))
    await conversation.wait_for_hang_up()


async def serve_echoes():
    with await open_endpoint(0) as endpoint, trio.move_on_after(5):
        await endpoint.serve(say_names, echo)
    assert not open_sockets()
    return list(endpoint.notes.values())


def ask(message, **settings):
    async def main():
        answers = []

        async def talk(conversation, name):
            await conversation.send_bytes(message)
            answers.append((conversation.host, await conversation.receive_bytes(limit=20)))

        await trio.sleep(1)
        with await open_endpoint(1, **settings) as endpoint:
            try:
                assert await endpoint.dial("the echo", Address("rank0", PORT), say_names, talk)
            except HandshakeError as error:
                return error
        return answers

    return main


@seeds(3)
async def test_two_endpoints_introduce_themselves_and_talk():
    assert await run_hosts(serve_echoes, ask(b"!")) == [[], [(ip(0), b"name!")]]


@seeds(1)
async def test_another_secret_is_raised_to_the_dialler_and_only_noted_by_the_acceptor():
    [note], error = await run_hosts(serve_echoes, ask(b"!", secret="a guess"))
    assert "was turned away: it has a different secret" in note
    assert isinstance(error, HandshakeError)


@seeds(1)
async def test_a_message_over_the_limit_ends_only_that_connection():
    [note], answers = await run_hosts(serve_echoes, ask(bytes(11)))
    assert "over the limit of 10" in note
    assert answers == []


@pytest.mark.parametrize("identities", ["aa", "ab"])
@seeds(2)
async def test_a_mesh_takes_only_callers_with_its_identity(identities):
    def member(rank):
        async def main():
            with await open_endpoint(rank, bind="0.0.0.0:5000-5001") as endpoint:
                listener = await endpoint.listen_for_mesh()
                addresses = [Address(ip(host), 5000) for host in range(2)]
                return await take_part(
                    endpoint.open_mesh(rank, listener, addresses, 5, identities[rank])
                )

        return main

    results = await run_hosts(member(0), member(1))
    if identities == "aa":
        assert_formed(results)
    else:
        assert all("another mesh" in str(result.cause(ConnectTimeout)) for result in results)


@seeds(1)
async def test_a_dial_to_a_silent_host_ends_when_its_time_to_connect_is_up():
    network = FakeNetwork()

    async def main():
        network.partition(0, 1)
        with await open_endpoint(1) as endpoint:
            heard = await endpoint.dial("it", address(0), say_names, echo, connect_within=0.5)
        return heard, trio.current_time(), endpoint.notes

    _, result = await run_hosts(serve_echoes, main, network=network)
    assert result == (False, 0.5, {"it": f"it at {address(0)}: no answer"})
