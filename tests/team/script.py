"""A scripted member, for saying what no real one would."""

import contextlib
import struct

import trio

from trio_collective._core.connect.conversation import Conversation, HungUp
from trio_collective._team.messages import MAX_MESSAGE, read_introduction

#: Stands in a script for the life of the member that hears it.
YOU = "rank0:29400#you"


def framed(body):
    return struct.pack("<I", len(body)) + body


async def recite(conversation, introduction, frames):
    """Exchange introductions, send `frames` one by one, and wait for the other to hang up."""
    with contextlib.suppress(HungUp):
        life = read_introduction(await conversation.receive_signed(MAX_MESSAGE)).life
        await conversation.send_signed(introduction)
        for frame in frames(life):
            await conversation.write(frame)
            await trio.sleep(0.01)
        await conversation.wait_for_hang_up()


async def answer_once(port, secret, introduction, frames):
    """Be a member that is dialled."""
    [listener] = await trio.open_tcp_listeners(port, host="0.0.0.0")
    async with listener:
        stream = await listener.accept()
    async with stream:
        conversation = Conversation(stream, "the member")
        await conversation.answer(secret)
        await recite(conversation, introduction, frames)


async def call(host, port, secret, introduction, frames):
    """Be a member that dials."""
    async with await trio.open_tcp_stream(host, port) as stream:
        conversation = Conversation(stream, "the member")
        await conversation.greet(secret)
        await recite(conversation, introduction, frames)
