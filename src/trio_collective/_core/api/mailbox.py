"""Point-to-point messages, for work that is not in step."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import trio

from ..._checks import as_int
from ..engine.mail import MailEnd
from .objects import Coder

if TYPE_CHECKING:
    import typing_extensions

    # Python's own TypeVar takes a default from 3.13.
    T = typing_extensions.TypeVar("T", default=Any)
else:
    T = TypeVar("T")


class Message(NamedTuple, Generic[T]):
    """What `Mailbox.receive` returns: a value, and the rank that sent it."""

    #: The sender's rank in the mesh.
    source: int
    #: A copy of what it sent, made by the codec.
    value: T


class Mailbox(Generic[T]):
    """Carries objects from any rank to any rank, for work that is not in step.

    Get one from `Mesh.mailbox`. Messages from one rank to another keep their order. Any number of
    tasks may send and receive at once, and each message goes to one receiver. Looping over a
    mailbox with `async for` is the same as looping over `messages()`.

    The type parameter, as in `jobs: Mailbox[Job] = mesh.mailbox("jobs")`, is for type checkers,
    and nothing checks it at run time. When the mesh fails, a call raises `CollectiveErrorGroup`.
    """

    def __init__(self, name: str, size: int, end: MailEnd, coder: Coder) -> None:
        self._name, self._size, self._end, self._coder = name, size, end, coder

    def __repr__(self) -> str:
        return f"<Mailbox {self._name!r}>"

    async def send(self, value: T, *, to: int) -> None:
        """Send `value` to a rank, which may be this one. Waits while its window is full.

        It returns once the bytes have left this process, which is not a receipt. If it raises
        `Cancelled`, the message will not arrive. Cancelling a message of more than 1 MiB that has
        begun to go also fails the mesh with `Abandoned`.

        Raises:
            TypeError: The codec refuses `value`.
            ValueError: `to` is not a rank, or the encoded value is over `Settings.max_payload`.
        """
        await self._end.send(self._coder.encode(value), self._rank(to, "to"))

    async def receive(self, *, source: int | None = None) -> Message[T]:
        """Take the next message from `source`, or from any rank. Cancelled, it takes nothing.

        Waiting for ranks that have all finished fails the mesh with `PeerClosed`. This rank does
        not count as one that may yet send: to wait for its own mail, pass `source`.

        Raises:
            ValueError: `source` is not a rank.
        """
        if source is not None:
            source = self._rank(source, "source")
        return self._open(*await self._end.receive(source, until_all_finish=False))

    def messages(self, source: int | None = None) -> AsyncIterator[Message[T]]:
        """Yield the messages from `source`, and end once it has finished and all are taken.

        With no source, that is from any rank, until every other one has finished. A loop over
        this rank's own mail never ends. Cancelling a step of the loop takes nothing.

        Raises:
            ValueError: `source` is not a rank.
        """
        return _Messages(self, None if source is None else self._rank(source, "source"))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message[T]:
        return await self._next(None)

    async def _next(self, source: int | None) -> Message[T]:
        try:
            sender, payload = await self._end.receive(source, until_all_finish=True)
        except trio.EndOfChannel:
            raise StopAsyncIteration from None
        return self._open(sender, payload)

    def _open(self, sender: int, payload: bytes) -> Message[T]:
        return Message(sender, self._coder.decode(payload, sender))

    def _rank(self, value: int, what: str) -> int:
        rank = as_int(value, what)
        if not 0 <= rank < self._size:
            raise ValueError(f"{what}={rank} is no rank of this mesh of {self._size}")
        return rank


class _Messages(Generic[T]):
    # A class, because an async generator that is left by `break` needs finalising.

    def __init__(self, box: Mailbox[T], source: int | None) -> None:
        self._box, self._source = box, source

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message[T]:
        return await self._box._next(self._source)
