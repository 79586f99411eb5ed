"""A connection before the engine has it: the greeting, the proof of the secret, and messages."""

import contextlib
import hmac
import secrets
from typing import Final

import trio

from .._engine.link import close_now
from .._errors import HandshakeError
from .._wire import hello, ts
from .._wire.hello import Greeting, Handshake
from .._wire.limits import WireError

_SPEAKS_TS: Final = "speaks Wire.TS_COLLECTIVE, and this rank Wire.NATIVE"


class HungUp(Exception):
    """The connection ended, or broke."""


class Stranger(Exception):
    """The caller has not shown that it belongs to this job, so it has no say over the mesh."""


class Conversation:
    def __init__(self, stream: trio.abc.Stream, where: str) -> None:
        #: The other side, as errors name it.
        self.where = where
        self.stream = stream
        self._sending = trio.Lock()
        self.handed_over = False
        self._received = bytearray()

    def hand_over(self) -> trio.abc.Stream:
        self.handed_over = True
        return self.stream

    async def close(self) -> None:
        """Close the stream, unless it has been handed over."""
        if not self.handed_over:
            await close_now(self.stream)

    async def write(self, data: bytes) -> None:
        try:
            async with self._sending:
                await self.stream.send_all(data)
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            raise HungUp(f"the connection broke ({error.__cause__ or error})") from error

    async def _peek(self, size: int) -> bytes:
        """Read no further than `size` bytes: what follows them may be the engine's."""
        data = self._received
        while len(data) < size:
            try:
                chunk = await self.stream.receive_some(min(size - len(data), 2**16))
            except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
                raise HungUp(f"the connection broke ({error.__cause__ or error})") from error
            if not chunk:
                raise HungUp("it closed the connection")
            data += chunk
        return bytes(data[:size])

    async def read(self, size: int) -> bytes:
        data = await self._peek(size)
        del self._received[:size]
        return data

    async def send(self, message: Handshake) -> None:
        await self.write(hello.encode(message))

    async def receive(self) -> Handshake:
        """The next message. If this is cancelled, the next call takes up where it stopped."""
        length = hello.decode_length(await self._peek(hello.LENGTH_SIZE))
        return hello.decode((await self.read(hello.LENGTH_SIZE + length))[hello.LENGTH_SIZE :])

    async def wait_for_hang_up(self) -> None:
        """Closing with unread data sends a reset, which can destroy what was sent last."""
        with contextlib.suppress(HungUp):
            while True:
                await self.read(2**16)

    async def _read_greeting(self, magic: bytes) -> Greeting:
        if magic != hello.MAGIC:
            raise WireError(f"bytes that are no greeting: {magic!r}")
        return Greeting.decode(magic + await self.read(hello.GREETING_SIZE - len(magic)))

    async def greet(self, secret: str | bytes | None) -> None:
        """The dialler's side. Raises `HandshakeError` if the two cannot talk."""
        ours = _greeting(secret)
        await self.write(ours.encode())
        magic = await self.read(len(hello.MAGIC))
        if magic == ts.MAGIC:
            raise HandshakeError(f"{self.where} {_SPEAKS_TS}")
        theirs = await self._read_greeting(magic)
        if problem := _disagreement(ours, theirs):
            raise HandshakeError(f"{self.where} {problem}")
        if secret is not None:
            await self.write(hello.proof(secret, b"dial", ours, theirs))
            answer = await self.read(hello.PROOF_SIZE)
            if not hmac.compare_digest(answer, hello.proof(secret, b"accept", ours, theirs)):
                raise HandshakeError(f"{self.where} has a different secret")

    async def answer(self, secret: str | bytes | None) -> None:
        """The acceptor's side. With a secret, nobody who lacks it can cause a `HandshakeError`."""
        magic = await self.read(len(hello.MAGIC))
        if magic == ts.MAGIC:
            raise self._refusal(secret, _SPEAKS_TS)
        ours, theirs = _greeting(secret), await self._read_greeting(magic)
        await self.write(ours.encode())
        if problem := _disagreement(ours, theirs):
            raise self._refusal(secret or theirs.has_secret, problem)
        if secret is not None:
            claim = await self.read(hello.PROOF_SIZE)
            if not hmac.compare_digest(claim, hello.proof(secret, b"dial", theirs, ours)):
                await self.write(hello.REFUSAL)
                raise Stranger("has a different secret")
            await self.write(hello.proof(secret, b"accept", theirs, ours))

    def _refusal(self, guarded: object, problem: str) -> Exception:
        return Stranger(problem) if guarded else HandshakeError(f"{self.where} {problem}")

    async def read_ts_claim(self) -> tuple[int, int]:
        """The acceptor's side on the Rust crate's wire: the caller's rank and size."""
        magic = await self.read(len(ts.MAGIC))
        if magic == hello.MAGIC:
            # A native dialler waits for an answer, and without one would dial until its timeout.
            await self._read_greeting(magic)
            await self.write(ts.MAGIC)
            raise HandshakeError(
                f"{self.where} speaks Wire.NATIVE, and this rank Wire.TS_COLLECTIVE"
            )
        if magic != ts.MAGIC:
            raise WireError(f"bytes that are no hello: {magic!r}")
        rank, size = ts.CLAIM.unpack(await self.read(ts.CLAIM.size))
        return rank, size


def _greeting(secret: str | bytes | None) -> Greeting:
    return Greeting(hello.VERSION, secret is not None, secrets.token_bytes(hello.NONCE_SIZE))


def _disagreement(ours: Greeting, theirs: Greeting) -> str | None:
    if theirs.version != ours.version:
        return (
            f"speaks version {theirs.version} of the native wire, and this rank version "
            f"{ours.version}; install the same release on every rank"
        )
    if theirs.has_secret and not ours.has_secret:
        return "has a secret, and this rank has none"
    if ours.has_secret and not theirs.has_secret:
        return "has no secret, and this rank has one"
    return None
