"""A connection before the engine has it: TLS, the greeting, the secret's proof, and messages.

After any TLS handshake, each side sends a greeting with its version and a random challenge. The
dialler then proves the secret with an HMAC of both greetings. The acceptor gives its own proof
only to a dialler that was right, so a stranger gets nothing against which to test guesses.
"""

import contextlib
import hmac
import math
import secrets
import socket
import ssl
from collections.abc import Iterator
from typing import Final

import trio

from ..errors import HandshakeError
from ..links.streams import ErrorTrap, close_now
from ..wire import hello, ts
from ..wire.hello import Greeting, Handshake
from ..wire.limits import MAX_HANDSHAKE, WireError
from . import tls
from .address import Address
from .listener import host_of
from .secret import Source, explain_mismatch
from .tls import Contexts

_SPEAKS_TS: Final = "speaks Wire.TS_COLLECTIVE, and this rank Wire.NATIVE"
_USES_TLS: Final = (
    "uses TLS, and this rank does not; set Settings.tls, or its variables, on every rank or on none"
)
_USES_NO_TLS: Final = "does not use TLS 1.3, and this rank does"
#: A write of this many bytes finds room in any socket whose reader keeps to the protocol.
_SMALL_WRITE: Final = 2048
#: Seconds for which a refusal may be on its way, before the connection is closed.
_REFUSAL_TIME: Final = 1.0


class HungUp(Exception):
    """The connection ended, or broke."""


class Stranger(Exception):
    """The caller has not shown that it belongs to this job, so it has no say over the mesh."""


class _Transport(ErrorTrap):
    """A socket's stream for the time of the handshake, with or without TLS above it.

    The end of the stream is `HungUp`: an `SSLStream` that saw it could no longer answer a rank
    that has half-closed.
    """

    transport_stream: trio.SocketStream

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if data := await self.transport_stream.receive_some(max_bytes):
            return data
        raise HungUp("it closed the connection")


class Conversation:
    """The handshake on one stream.

    Invariants:
    - Nothing is read beyond what is asked for, since what follows may be the engine's.
    - No message is decoded before `greet` or `answer` has returned.
    - The stream is this object's to close, until `hand_over`.
    """

    def __init__(self, stream: trio.abc.Stream, where: str, host: str = "") -> None:
        #: The other side, as errors name it.
        self.where = where
        #: The other side's IP address, if the connection was dialled or accepted.
        self.host = host
        self._stream = stream
        self.handed_over = False
        #: Set to have it outlive the task that accepted it.
        self.kept = False
        #: The seconds that the quickest answer took, and when the present one was asked for.
        self.round_trip, self._wrote_at = math.inf, -math.inf
        #: Whether TLS of our own is up.
        self._encrypted = False
        #: Once a secret is proved: the keys of this side's signatures, and of the other side's.
        self._own_key = self._other_key = b""
        self._sending = trio.Lock()
        self._received = bytearray()
        self._timer: tuple[trio.CancelScope, float] | None = None
        self._transport: _Transport | None = None
        if isinstance(stream, trio.SocketStream):
            self._stream = self._transport = _Transport(stream)
        elif isinstance(stream, trio.SSLStream) and isinstance(
            stream.transport_stream, trio.SocketStream
        ):
            stream.transport_stream = self._transport = _Transport(stream.transport_stream)

    @property
    def socket(self) -> trio.socket.SocketType:
        """The socket underneath. Only for a conversation that was dialled or accepted."""
        assert self._transport is not None
        return self._transport.transport_stream.socket

    def own_address(self) -> Address:
        """This end's address. Raises `HungUp`, as some systems forget it after a reset."""
        try:
            own = self.socket.getsockname()
            return Address(host_of(own), own[1])
        except OSError as error:
            raise HungUp(f"the connection broke ({error})") from error

    def hand_over(self) -> trio.abc.Stream:
        """The stream as it was given, or an `SSLStream` around it. The caller now owns it."""
        self.handed_over = True
        if self._transport is not None:
            if not isinstance(self._stream, trio.SSLStream):
                return self._transport.transport_stream
            self._stream.transport_stream = self._transport.transport_stream
        return self._stream

    async def close(self) -> None:
        """Close the stream, unless it has been handed over."""
        if not self.handed_over:
            await close_now(self._stream)

    @contextlib.contextmanager
    def patience(self, seconds: float) -> Iterator[trio.CancelScope]:
        """Give the other side `seconds` for each answer, however many the handshake takes."""
        with trio.move_on_after(seconds) as scope:
            self._timer = (scope, seconds)
            try:
                yield scope
            finally:
                self._timer = None

    # Bytes and messages

    async def write(self, data: bytes) -> None:
        with _hanging_up():
            async with self._sending:
                self._wrote_at = trio.current_time()
                # A cancelled write breaks a TLS stream, which then cannot say why the mesh failed.
                # A small write never waits long, so it is safe to shield.
                with trio.CancelScope(shield=self._encrypted and len(data) <= _SMALL_WRITE):
                    await self._stream.send_all(data)
            if self._transport is not None and self._transport.error is not None:
                raise self._transport.error
        self._restart_timer()

    def _restart_timer(self) -> None:
        if self._timer is not None:
            scope, seconds = self._timer
            scope.deadline = trio.current_time() + seconds

    async def _peek(self, size: int) -> bytes:
        data = self._received
        while len(data) < size:
            with _hanging_up():
                chunk = await self._stream.receive_some(min(size - len(data), 2**16))
            if not chunk:
                raise HungUp("it closed the connection")
            data += chunk
            self.round_trip = min(self.round_trip, trio.current_time() - self._wrote_at)
            self._wrote_at = -math.inf
        return bytes(data[:size])

    async def read(self, size: int) -> bytes:
        data = await self._peek(size)
        del self._received[:size]
        return data

    async def send(self, message: Handshake) -> None:
        await self.write(hello.encode(message))

    async def receive(self) -> Handshake:
        """The next message. If this is cancelled, the next call takes up where it stopped."""
        return hello.decode(await self.receive_bytes(MAX_HANDSHAKE))

    async def send_bytes(self, body: bytes) -> None:
        """Send a message of the owner's own protocol, after its length."""
        await self.write(len(body).to_bytes(hello.LENGTH_SIZE, "little") + body)

    async def receive_bytes(self, limit: int) -> bytes:
        """The next message from `send_bytes`. Like `receive`, this may be cancelled."""
        length = int.from_bytes(await self._peek(hello.LENGTH_SIZE), "little")
        if length > limit:
            raise WireError(f"a message of {length} bytes, over the limit of {limit}")
        return (await self.read(hello.LENGTH_SIZE + length))[hello.LENGTH_SIZE :]

    async def send_signed(self, body: bytes) -> None:
        """Send a message that someone who only relayed the handshake can neither forge nor alter.

        A message that names its sender so tells a dialler whom it has really reached.
        """
        await self.send_bytes(hmac.digest(self._own_key, body, "sha256") + body)

    async def receive_signed(self, limit: int) -> bytes:
        message = await self.receive_bytes(limit)
        signature, body = message[: hello.PROOF_SIZE], message[hello.PROOF_SIZE :]
        if not hmac.compare_digest(signature, hmac.digest(self._other_key, body, "sha256")):
            raise WireError("a message whose signature is wrong")
        return body

    def half_close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    async def wait_for_hang_up(self) -> None:
        """Closing with unread data sends a reset, which can destroy what was sent last."""
        with contextlib.suppress(HungUp):
            while True:
                await self.read(2**16)

    # The dialler's side

    async def greet(
        self,
        secret: str | bytes | None,
        contexts: Contexts | None = None,
        source: Source = Source.SETTINGS,
    ) -> None:
        """Agree on TLS, the version and the secret.

        Raises:
            HandshakeError: if the two cannot talk.
            HungUp, WireError: if another try may do better.
        """
        ours = _greeting(secret, source)
        try:
            await self._start_tls(contexts, accepted=False)
            await self.write(ours.encode())
            magic = await self.read(len(hello.MAGIC))
        except HungUp as error:
            if contexts is not None and (problem := self._tls_refusal(error, contexts)):
                await self._send_alert(tls.REFUSED)
                raise HandshakeError(f"{self.where} {problem}") from None
            raise
        if magic == ts.MAGIC:
            raise HandshakeError(f"{self.where} {_SPEAKS_TS}")
        if magic.startswith(tls.ALERT):
            raise HandshakeError(f"{self.where} {_USES_TLS}")
        theirs = await self._read_greeting(magic)
        problem = _disagreement(ours, theirs)
        if problem is None and secret is not None:
            await self.write(hello.proof(secret, b"dial", ours, theirs))
            self._own_key, self._other_key = _signing_keys(secret, ours, theirs)
            answer = await self.read(hello.PROOF_SIZE)
            if not hmac.compare_digest(answer, hello.proof(secret, b"accept", ours, theirs)):
                problem = explain_mismatch(ours.secret_source, theirs.secret_source)
        if problem is not None:
            raise HandshakeError(f"{self.where} {problem}")

    def _tls_refusal(self, error: HungUp, contexts: Contexts) -> str | None:
        """What is wrong between the two ranks, if that is why TLS failed."""
        if (cause := _tls_error(error)) is None:
            return None
        if self._encrypted:
            # In TLS 1.3 the dialler is done before its certificate has been looked at.
            return _refused_ours(contexts)
        return _tls_problem(cause, contexts)

    # The acceptor's side

    async def answer(
        self,
        secret: str | bytes | None,
        contexts: Contexts | None = None,
        source: Source = Source.SETTINGS,
    ) -> None:
        """As `greet`, except that a caller has proved nothing and so cannot fail the mesh.

        Raises:
            Stranger, HungUp, WireError: if the two cannot talk.
        """
        try:
            await self._start_tls(contexts, accepted=True)
        except HungUp as error:
            if contexts is None or (cause := _tls_error(error)) is None:
                raise
            await self._send_alert(tls.REFUSED)
            raise Stranger(
                _tls_problem(cause, contexts) or f"failed the TLS handshake ({tls.explain(cause)})"
            ) from None
        magic = await self.read(len(hello.MAGIC))
        if magic == ts.MAGIC:
            raise Stranger(_SPEAKS_TS)
        await self._refuse_tls(magic)
        ours, theirs = _greeting(secret, source), await self._read_greeting(magic)
        await self.write(ours.encode())
        if problem := _disagreement(ours, theirs):
            raise Stranger(problem)
        if secret is not None:
            claim = await self.read(hello.PROOF_SIZE)
            if not hmac.compare_digest(claim, hello.proof(secret, b"dial", theirs, ours)):
                await self.write(hello.REFUSAL)
                raise Stranger(explain_mismatch(ours.secret_source, theirs.secret_source))
            self._other_key, self._own_key = _signing_keys(secret, theirs, ours)
            await self.write(hello.proof(secret, b"accept", theirs, ours))

    async def read_ts_claim(self) -> tuple[int, int]:
        """As `answer`, on the Rust crate's wire: the caller's rank and size."""
        magic = await self.read(len(ts.MAGIC))
        if magic == hello.MAGIC:
            # A native dialler waits for an answer, and without one would dial until its timeout.
            await self._read_greeting(magic)
            await self.write(ts.MAGIC)
            raise HandshakeError(
                f"{self.where} speaks Wire.NATIVE, and this rank Wire.TS_COLLECTIVE"
            )
        await self._refuse_tls(magic)
        if magic != ts.MAGIC:
            raise WireError(f"bytes that are no hello: {magic!r}")
        rank, size = ts.CLAIM.unpack(await self.read(ts.CLAIM.size))
        return rank, size

    async def _refuse_tls(self, magic: bytes) -> None:
        if magic.startswith(tls.HANDSHAKE):
            await self._send_alert(tls.NO_TLS_HERE)
            raise Stranger(_USES_TLS)

    async def _send_alert(self, alert: bytes) -> None:
        self._stream = self._transport or self._stream
        with trio.move_on_after(_REFUSAL_TIME), contextlib.suppress(HungUp):
            await self.write(alert)
            self.half_close()
            await self.wait_for_hang_up()

    # Both sides

    async def _start_tls(self, contexts: Contexts | None, *, accepted: bool) -> None:
        if contexts is not None:
            self._stream = contexts.wrap(self._stream, accepted=accepted)
            with _hanging_up():
                await self._stream.do_handshake()
            self._encrypted = True
            self._restart_timer()

    async def _read_greeting(self, magic: bytes) -> Greeting:
        if magic != hello.MAGIC:
            raise WireError(f"bytes that are no greeting: {magic!r}")
        return Greeting.decode(magic + await self.read(hello.GREETING_SIZE - len(magic)))


@contextlib.contextmanager
def _hanging_up() -> Iterator[None]:
    try:
        yield
    except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
        raise HungUp(f"the connection broke ({error.__cause__ or error})") from error


def _tls_error(error: HungUp) -> ssl.SSLError | None:
    cause = error.__cause__ and error.__cause__.__cause__
    return cause if isinstance(cause, ssl.SSLError) else None


def _tls_problem(error: ssl.SSLError, contexts: Contexts) -> str | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"has a TLS certificate that is refused under {contexts.files.authority}: "
            f"{tls.explain(error)}"
        )
    if error.reason == "TLSV1_ALERT_PROTOCOL_VERSION":
        return _USES_NO_TLS
    return _refused_ours(contexts) if "BAD_CERTIFICATE" in (error.reason or "") else None


def _refused_ours(contexts: Contexts) -> str:
    return f"refused this rank's TLS certificate, {contexts.files.certificate}"


def _greeting(secret: str | bytes | None, source: Source) -> Greeting:
    nonce = secrets.token_bytes(hello.NONCE_SIZE)
    return Greeting(hello.VERSION, Source.NONE if secret is None else source, nonce)


def _signing_keys(secret: str | bytes, dialler: Greeting, acceptor: Greeting) -> list[bytes]:
    """The dialler's key and the acceptor's. They are made like the proofs, but never sent."""
    roles = b"sign dial", b"sign accept"
    return [hello.proof(secret, role, dialler, acceptor) for role in roles]


def _disagreement(ours: Greeting, theirs: Greeting) -> str | None:
    if theirs.version != ours.version:
        return (
            f"speaks version {theirs.version} of the native wire, and this rank version "
            f"{ours.version}; install the same release on every rank"
        )
    if bool(theirs.secret_source) != bool(ours.secret_source):
        return explain_mismatch(ours.secret_source, theirs.secret_source)
    return None
