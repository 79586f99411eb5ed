"""The native wire's handshake and rendezvous messages. docs/wire.md is the specification."""

import hmac
import struct
from typing import Final

import attrs

from . import records
from .control import Failure, encode_failure
from .limits import MAX_HANDSHAKE, WireError
from .process import ProcessInfo

MAGIC: Final = b"TRCO"
VERSION: Final = 3
#: A feature. Two ranks that both list it, and name the same host, try to move to shared memory.
SHARED_MEMORY: Final = "shared-memory"
NONCE_SIZE: Final = 32
PROOF_SIZE: Final = 32
#: The acceptor sends this in place of its own proof, if the dialler's proof was wrong.
REFUSAL: Final = bytes(PROOF_SIZE)

# This layout holds for every version, so that two ranks that differ can still name both versions.
_GREETING: Final = struct.Struct(f"<4sHBx{NONCE_SIZE}s")
GREETING_SIZE: Final = _GREETING.size
_LENGTH: Final = struct.Struct("<I")
LENGTH_SIZE: Final = _LENGTH.size
_UNKNOWN_PROCESS: Final = ProcessInfo()


@attrs.frozen
class Greeting:
    """The first bytes in each direction."""

    version: int
    #: Where the sender's secret came from, for the text of an error, or 0 if it has none.
    secret_source: int
    nonce: bytes

    def encode(self) -> bytes:
        return _GREETING.pack(MAGIC, self.version, self.secret_source, self.nonce)

    @classmethod
    def decode(cls, data: bytes) -> "Greeting":
        magic, *fields = _GREETING.unpack(data)
        if magic != MAGIC:
            raise WireError(f"bytes that are no greeting: {data[:24]!r}")
        return cls(*fields)


def proof(secret: str | bytes, role: bytes, dialler: Greeting, acceptor: Greeting) -> bytes:
    """Show knowledge of the secret. The role keeps one side's proof from serving the other."""
    key = secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret
    return hmac.digest(key, role + dialler.encode() + acceptor.encode(), "sha256")


@attrs.frozen
class Hello:
    """Who I am. The dialler says this first, and the acceptor answers with its own to admit it."""

    rank: int
    size: int
    #: Which attempt to form a mesh I belong to; empty where there is no rendezvous.
    attempt: str
    host: str
    pid: int
    window: int
    max_payload: int
    #: What I can do beyond this version. It is used if both list it; unknown ones are ignored.
    features: tuple[str, ...] = ()
    process: ProcessInfo = _UNKNOWN_PROCESS

    def __attrs_post_init__(self) -> None:
        if self.window < 1 or self.max_payload < 1 or len(self.host) > 255:
            raise ValueError("a limit below 1, or a host name over 255 characters")


@attrs.frozen
class Register:
    """To the rendezvous: count me in."""

    hello: Hello
    name: str
    job: str
    wire: str
    address: tuple[str, int]

    def __attrs_post_init__(self) -> None:
        if len(self.address[0]) > 255 or not 0 < self.address[1] < 2**16:
            raise ValueError("an address that cannot be dialled")


@attrs.frozen
class TryLater:
    """This is not the mesh or attempt that you look for, at least not yet."""

    reason: str


@attrs.frozen
class Redirect:
    """From the rendezvous: register at this address, since the mesh is to run on its network."""

    address: tuple[str, int]


@attrs.frozen
class RollCall:
    """From the rendezvous: are you still there? The answer is the same message."""


@attrs.frozen
class Table:
    """From the rendezvous: the addresses of ranks 1 and up, as far as you must dial them."""

    hello: Hello
    addresses: tuple[tuple[str, int], ...]

    def __attrs_post_init__(self) -> None:
        if not all(0 < port < 2**16 for _, port in self.addresses):
            raise ValueError("an address that cannot be dialled")


Handshake = Hello | Register | TryLater | Redirect | RollCall | Table | Failure


def encode(message: Handshake) -> bytes:
    body = (
        encode_failure(message, MAX_HANDSHAKE)
        if isinstance(message, Failure)
        else records.dumps(message)
    )
    return _LENGTH.pack(len(body)) + body


def decode(body: bytes) -> Handshake:
    message: Handshake = records.loads(Handshake, body)
    return message
