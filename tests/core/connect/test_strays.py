"""Callers that are no rank, and the bounds on what they can cost."""

import struct

import pytest
import trio

from trio_collective import ConnectTimeout, Settings, Wire
from trio_collective._core.connect.conversation import Conversation, HungUp
from trio_collective._core.wire.hello import Hello, Register, RollCall, Table

from .support import (
    LAUNCHERS_SECRET,
    PORT,
    assert_formed,
    both_openers,
    by_rendezvous,
    call,
    greeted,
    ip,
    member,
    read_to_end,
    run_hosts,
    seeds,
)

# As docs/limits.md has them.
HANDSHAKE_TIME, SPARE_HANDSHAKES, MAX_HANDSHAKE = 10, 64, 2 * 2**20

HTTP = b"GET /healthz HTTP/1.1\r\nHost: rank0\r\n\r\n"


async def closes():
    await (await call()).aclose()


def says(data):
    async def main():
        async with await call() as stream:
            await stream.send_all(data)
            return await read_to_end(stream)

    return main


@both_openers
@pytest.mark.parametrize(
    "settings",
    [None, Settings(wire=Wire.TS_COLLECTIVE)],
    ids=["native", "ts"],
)
@seeds(3)
async def test_strays_do_not_delay_the_mesh(opener, settings):
    ranks = [member(opener, rank, 3, after=rank, settings=settings) for rank in range(3)]
    *results, _, silent, http = await run_hosts(*ranks, closes, says(b""), says(HTTP))
    assert_formed(results)
    assert max(result.at for result in results) < 3
    assert silent == http == b""


@both_openers
@seeds(1)
async def test_a_stray_is_mentioned_if_the_mesh_then_times_out(opener):
    result, _ = await run_hosts(member(opener, 0, 2, timeout=5), says(b"\x1b[2J" + HTTP))
    text = str(result.cause(ConnectTimeout))
    assert f"a caller from {ip(1)} was turned away" in text
    assert "\x1b" not in text


@both_openers
@seeds(1)
async def test_a_caller_that_trickles_is_dropped_when_its_time_is_up(opener):
    async def trickle():
        async with greeted() as conversation:
            await conversation.write(struct.pack("<I", 1000))
            with pytest.raises(HungUp):
                while True:
                    await conversation.write(b" ")
                    await trio.sleep(0.25)
        return trio.current_time()

    *results, dropped = await run_hosts(
        member(opener, 0, 2), member(opener, 1, 2, after=60), trickle
    )
    assert_formed(results)
    assert HANDSHAKE_TIME <= dropped < HANDSHAKE_TIME + 1


@both_openers
@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (struct.pack("<I", MAX_HANDSHAKE + 1), f"over the limit of {MAX_HANDSHAKE}"),
        (struct.pack("<I", 2) + b"{]", "malformed"),
        (struct.pack("<I", 0), "malformed"),
    ],
    ids=["too long", "no JSON", "empty"],
)
@seeds(1)
async def test_a_bad_handshake_is_dropped_at_once(opener, data, complaint):
    async def caller():
        async with greeted() as conversation:
            await conversation.write(data)
            await read_to_end(conversation.hand_over())
        return trio.current_time()

    result, dropped = await run_hosts(member(opener, 0, 2, timeout=5), caller)
    assert dropped < 1
    assert complaint in str(result.cause(ConnectTimeout))


@both_openers
@seeds(1)
async def test_silent_callers_are_bounded_in_number_and_keep_no_rank_out(opener):
    callers, still_open = 150, set()

    async def stay_silent(number):
        async with await call() as stream:
            still_open.add(number)
            await read_to_end(stream)
            still_open.remove(number)

    async def crowd():
        async with trio.open_nursery() as nursery:
            for number in range(callers):
                nursery.start_soon(stay_silent, number)
            await trio.sleep(1)
            return len(still_open)

    *results, held = await run_hosts(member(opener, 0, 2), member(opener, 1, 2, after=2), crowd)
    assert held == 2 + SPARE_HANDSHAKES
    assert_formed(results)
    assert results[1].at < 3


@both_openers
@seeds(1)
async def test_a_dialler_outlasts_another_server_on_the_port(opener):
    async def web_server_then_rank():
        async def answer(stream):
            await stream.send_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        with trio.move_on_after(5):
            await trio.serve_tcp(answer, PORT, host=ip(0))
        return await member(opener, 0, 2)()

    assert_formed(await run_hosts(web_server_then_rank, member(opener, 1, 2)))


def hello_of(rank, size):
    return Hello(rank, size, "", "elsewhere", 1, 1000, 1000)


NO_HOSTS = ["", "\N{SNOWMAN}." + "x" * 70, "a\0b", "a..b"]


@pytest.mark.parametrize("host", NO_HOSTS, ids=ascii)
@seeds(1)
async def test_a_registration_with_no_real_address_takes_no_place(host):
    async def caller():
        async with greeted() as conversation:
            await conversation.send(Register(hello_of(1, 2), "", "", "NATIVE", (host, 1)))
            return await read_to_end(conversation.hand_over())

    ranks = [member(by_rendezvous, rank, 2, after=rank) for rank in range(2)]
    *results, answer = await run_hosts(*ranks, caller)
    assert answer == b""
    assert_formed(results)


@pytest.mark.parametrize("addresses", [(), *(((host, 1),) for host in NO_HOSTS)], ids=ascii)
@seeds(1)
async def test_a_table_that_cannot_be_dialled_is_not_believed(addresses):
    async def rendezvous():
        async def answer(stream):
            conversation = Conversation(stream, "a rank")
            await conversation.answer(LAUNCHERS_SECRET)
            await conversation.receive()
            await conversation.send(Table(hello_of(0, 3), addresses))
            await read_to_end(stream)

        with trio.move_on_after(2):
            try:
                await trio.serve_tcp(answer, PORT, host=ip(0))
            except* HungUp:
                pass

    _, result = await run_hosts(rendezvous, member(by_rendezvous, 2, 3, timeout=1))
    complaint = "an address that cannot be dialled" if addresses else "a table of 0 addresses"
    assert f"it sent {complaint}" in str(result.cause(ConnectTimeout))


@seeds(1)
async def test_a_registered_caller_that_speaks_out_of_turn_loses_its_place():
    async def caller():
        async with greeted() as conversation:
            await conversation.send(Register(hello_of(1, 3), "", "", "NATIVE", (ip(3), 1)))
            await conversation.send(RollCall())
            await read_to_end(conversation.hand_over())

    ranks = [member(by_rendezvous, rank, 3, after=rank) for rank in range(3)]
    assert_formed((await run_hosts(*ranks, caller))[:3])
