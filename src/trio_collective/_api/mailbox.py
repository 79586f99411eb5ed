"""Point-to-point messages, for work that is not in step."""

from typing import Any, NamedTuple, Self

import trio

from .._engine.mail import Post
from .arguments import as_int
from .objects import Coder


class Message(NamedTuple):
    """A value, and the global rank that sent it."""

    source: int
    value: Any


class Mailbox:
    """Messages between any two ranks, in the order sent. Get one from `Mesh.mailbox`.

    Any number of tasks may send and receive at once. `async for` yields messages until every
    other rank has finished.
    """

    def __init__(self, name: str, size: int, post: Post, coder: Coder) -> None:
        self._name, self._size, self._post, self._coder = name, size, post, coder

    def __repr__(self) -> str:
        return f"<Mailbox {self._name!r}>"

    async def send(self, value: object, *, to: int) -> None:
        """Send `value` to a rank, which may be this one. Waits while its window is full.

        If this raises `Cancelled`, the message will not arrive. Cancelling a message of more
        than 1 MiB that has begun to go fails the mesh with `Abandoned`.
        """
        await self._post.send(self._coder.encode(value), self._rank(to, "to"))

    async def receive(self, *, source: int | None = None) -> Message:
        """Take the next message from `source`, or from any rank. Cancelled, it takes nothing.

        Waiting for ranks that have all finished fails the mesh with `PeerClosed`. This rank does
        not count as one that may yet send: to wait for its own mail, pass `source`.
        """
        if source is not None:
            source = self._rank(source, "source")
        return self._open(*await self._post.receive(source, until_all_finish=False))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            sender, payload = await self._post.receive(None, until_all_finish=True)
        except trio.EndOfChannel:
            raise StopAsyncIteration from None
        return self._open(sender, payload)

    def _open(self, sender: int, payload: bytes) -> Message:
        return Message(sender, self._coder.decode(payload, sender))

    def _rank(self, value: int, what: str) -> int:
        rank = as_int(value, what)
        if not 0 <= rank < self._size:
            raise ValueError(f"{what}={rank} is no rank of this mesh of {self._size}")
        return rank
