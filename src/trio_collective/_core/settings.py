"""The choices that hold for a whole mesh."""

import enum
import math
import os

import attrs

from .._checks import Duration, as_int, as_seconds
from .._codecs import Codec, Pickle


class Wire(enum.Enum):
    """The format that ranks speak."""

    #: This library's own format, which keeps every promise.
    NATIVE = "native"
    #: The Rust crate's format, for meshes that have Rust ranks. It has fewer calls and only that
    #: crate's guarantees. It is not authenticated, and refuses the settings ``secret``, ``tls``
    #: and ``unresponsive``.
    TS_COLLECTIVE = "ts_collective"


def check_codec(codec: object) -> None:
    if isinstance(codec, type) or not all(
        callable(getattr(codec, method, None)) for method in ("encode", "decode")
    ):
        raise TypeError(f"codec must be an object with encode and decode methods, not {codec!r}")


def clean_secret(secret: str | bytes) -> bytes:
    """A secret without what files and shells put around it: white space, and a byte order mark."""
    if isinstance(secret, bytes):
        secret = secret.decode(errors="surrogateescape")
    text = secret.lstrip("\N{BYTE ORDER MARK}").strip()
    try:
        # This gives back the very bytes of a file or a variable that was not UTF-8.
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")


def _as_byte_count(value: object, what: str) -> int:
    count = as_int(value, what)
    if not 0 < count < 2**63:
        raise ValueError(f"{what} must be from 1 to 2**63 - 1 bytes, not {count}")
    return count


# attrs takes the type of each argument from its converter, which must be a named function.
def _liveness(value: Duration) -> float:
    return as_seconds(value, "liveness")


def _unresponsive(value: Duration | None) -> float | None:
    return None if value is None else as_seconds(value, "unresponsive")


def _stall_warning(value: Duration) -> float:
    return as_seconds(value, "stall_warning")


@attrs.frozen
class TLS:
    """The paths of three PEM files, for mutual TLS.

    The files are read each time that a mesh is opened. Whoever has a certificate that the
    authority signed is a member, since neither host names nor revocation are checked. So use an
    authority that signs nothing else.

    Raises:
        TypeError: If an argument is no path.
        ValueError: If one is empty, or is PEM text in place of a path.
    """

    #: This rank's certificate, followed by any intermediate ones.
    certificate: str | os.PathLike[str]
    #: Its private key, with no password. It may be in the certificate's file.
    key: str | os.PathLike[str]
    #: The certificate of the authority that signed every rank's.
    authority: str | os.PathLike[str]

    def __attrs_post_init__(self) -> None:
        # The value is never shown: it may be a key.
        for what, path in attrs.asdict(self).items():
            if not isinstance(path, str | os.PathLike):
                raise TypeError(f"the TLS {what} must be a path, not {type(path).__name__}")
            if not path or "-----BEGIN" in str(path):
                found = "PEM text" if path else "empty"
                raise ValueError(f"the TLS {what} must be the path of a PEM file, but is {found}")


@attrs.frozen(kw_only=True)
class Settings:
    """How a mesh behaves. The object is frozen, and takes only keyword arguments.

    All ranks need the same ``wire``, ``codec`` and ``secret``, and either all use ``tls`` or none
    does. A time may be given in seconds, as a `datetime.timedelta`, or as `math.inf` for never.

    Raises:
        TypeError, ValueError: If a setting is wrong. The message names it.
    """

    #: The format that ranks speak.
    wire: Wire = Wire.NATIVE
    #: Encodes the values of the ``_object`` calls and of mailboxes.
    codec: Codec = attrs.field(factory=Pickle)
    #: What ranks prove to each other that they know. It authenticates, and does not encrypt. White
    #: space around it is ignored. The default is ``TRIO_COLLECTIVE_SECRET``, or else, unless there
    #: is TLS, the user's key in ``~/.trio-collective/secret``.
    secret: str | bytes | None = attrs.field(default=None, repr=False)
    #: Mutual TLS on every TCP connection. The default comes from ``TRIO_COLLECTIVE_TLS_*``.
    tls: TLS | None = None
    #: The longest payload, in bytes, that this rank sends or accepts.
    max_payload: int = 4 * 2**30
    #: A peer's send waits while more bytes than this are unconsumed here, on that lane or mailbox.
    window: int = 64 * 2**20
    #: Seconds after which an unreachable host is `PeerLost`.
    liveness: float = attrs.field(default=30.0, converter=_liveness)
    #: Seconds after which a peer whose event loop has not answered is `PeerLost`, whether or not
    #: a call waits for it. The default is never in a mesh, 300 in a team, and ``liveness`` in a
    #: replica.
    unresponsive: float | None = attrs.field(default=None, converter=_unresponsive)
    #: Whether to use shared memory with the ranks of this host that allow it too. A pair that
    #: cannot have it stays on its connection.
    shared_memory: bool = True
    #: Seconds after which a waiting call, or a slow start, is logged.
    stall_warning: float = attrs.field(default=60.0, converter=_stall_warning)

    def __attrs_post_init__(self) -> None:
        for name in ("max_payload", "window"):
            object.__setattr__(self, name, _as_byte_count(getattr(self, name), name))
        if not isinstance(self.wire, Wire):
            raise TypeError(f"wire must be Wire.NATIVE or Wire.TS_COLLECTIVE, not {self.wire!r}")
        check_codec(self.codec)
        if not isinstance(self.tls, TLS | None):
            kind = type(self.tls).__name__
            raise TypeError(f"tls must be TLS(certificate, key, authority), not {kind}")
        if self.tls is not None and self.wire is not Wire.NATIVE:
            raise ValueError("Wire.TS_COLLECTIVE cannot use TLS, since the Rust crate has none")
        if not isinstance(self.shared_memory, bool):
            raise TypeError(f"shared_memory must be True or False, not {self.shared_memory!r}")
        if self.wire is not Wire.NATIVE and self.unresponsive not in (None, math.inf):
            raise ValueError("Wire.TS_COLLECTIVE cannot ask whether a peer is unresponsive")
        if self.secret is None:
            return
        if not isinstance(self.secret, str | bytes):
            raise TypeError(f"secret must be str or bytes, not {type(self.secret).__name__}")
        if not clean_secret(self.secret):
            raise ValueError("secret must not be empty; leave it out to use the default one")
        if self.wire is not Wire.NATIVE:
            raise ValueError("Wire.TS_COLLECTIVE has no handshake in which to prove a secret")
