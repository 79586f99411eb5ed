"""The choices that hold for a whole mesh."""

import enum
from typing import Any

import attrs

from ._codecs import Codec, Pickle


class Wire(enum.Enum):
    """The format that ranks speak."""

    #: This library's own, which keeps every promise.
    NATIVE = "native"
    #: The Rust crate's, for meshes that have Rust ranks. It gives that crate's guarantees.
    TS_COLLECTIVE = "ts_collective"


def check_codec(codec: object) -> None:
    if isinstance(codec, type) or not all(
        callable(getattr(codec, method, None)) for method in ("encode", "decode")
    ):
        raise TypeError(f"codec must be an object with encode and decode methods, not {codec!r}")


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not value > 0:
        raise ValueError(f"{name} must be more than 0 seconds, not {value!r}")


def _seconds(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    check_seconds(field.name, value)


def _byte_count(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{field.name} must be a whole number of bytes, not {value!r}")
    if not 0 < value < 2**63:
        raise ValueError(f"{field.name} must be from 1 to 2**63 - 1 bytes, not {value}")


@attrs.frozen(kw_only=True)
class Settings:
    """How a mesh behaves. All ranks need the same `wire`, `codec` and `secret`."""

    wire: Wire = Wire.NATIVE
    #: Encodes the values of `_object` calls and mailboxes.
    codec: Codec = attrs.field(factory=Pickle)
    #: Ranks prove to each other that they know this. It authenticates; it does not encrypt.
    secret: str | bytes | None = attrs.field(default=None, repr=False)
    #: The longest payload, in bytes, that this rank sends or accepts.
    max_payload: int = attrs.field(default=4 * 2**30, validator=_byte_count)
    #: A peer's send waits while more bytes than this are unconsumed here, per lane or mailbox.
    window: int = attrs.field(default=64 * 2**20, validator=_byte_count)
    #: Seconds after which an unreachable host is `PeerLost`. May be infinite.
    liveness: float = attrs.field(default=30.0, validator=_seconds)
    #: Seconds after which a waiting call is logged. May be infinite.
    stall_warning: float = attrs.field(default=60.0, validator=_seconds)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.wire, Wire):
            raise TypeError(f"wire must be Wire.NATIVE or Wire.TS_COLLECTIVE, not {self.wire!r}")
        check_codec(self.codec)
        if self.secret is None:
            return
        if not isinstance(self.secret, str | bytes):
            raise TypeError(f"secret must be str or bytes, not {type(self.secret).__name__}")
        if not self.secret:
            raise ValueError("secret must not be empty; pass None for no secret")
        if self.wire is not Wire.NATIVE:
            raise ValueError("Wire.TS_COLLECTIVE has no handshake in which to prove a secret")
