"""A scripted member, for saying what no real one would."""

import contextlib
import struct

import trio

from trio_collective._core.connect.conversation import Conversation, HungUp
from trio_collective._team.messages import read_introduction

#: Stands in a script for the life of the member that hears it.
YOU = "rank0:29400#you"


def framed(body):
    return struct.pack("<I", len(body)) + body


async def receive(conversation):
    (length,) = struct.unpack("<I", await conversation.read(4))
    return await conversation.read(length)


async def recite(conversation, frames):
    """Hear the other's introduction, send `frames` one by one, and wait for it to hang up."""
    with contextlib.suppress(HungUp):
        life = read_introduction(await receive(conversation)).life
        for frame in frames(life):
            await conversation.write(frame)
            await trio.sleep(0.01)
        await conversation.wait_for_hang_up()


async def answer_once(port, secret, frames):
    """Be a member that is dialled."""
    [listener] = await trio.open_tcp_listeners(port, host="0.0.0.0")
    async with listener:
        stream = await listener.accept()
    async with stream:
        conversation = Conversation(stream, "the member")
        await conversation.answer(secret)
        await recite(conversation, frames)


async def call(host, port, secret, frames):
    """Be a member that dials."""
    async with await trio.open_tcp_stream(host, port) as stream:
        conversation = Conversation(stream, "the member")
        await conversation.greet(secret)
        await recite(conversation, frames)
