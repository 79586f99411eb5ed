"""Values to and from bytes, through a codec."""

from typing import Any

from .._codecs import Codec, Pickle
from .._engine.core import Engine
from .._errors import DecodeError
from .._settings import check_codec
from .arguments import as_payload


def check_trust(codec: Codec, *, strangers_can_join: bool) -> None:
    check_codec(codec)
    if strangers_can_join and isinstance(codec, Pickle) and codec.trust:
        raise ValueError(
            "Pickle(trust=True) would let anyone who can reach this TCP mesh run code here: "
            "set Settings.secret, or list your classes in Pickle(allow=[...])"
        )


class Coder:
    def __init__(self, engine: Engine, codec: Codec) -> None:
        self._engine, self._codec = engine, codec

    def encode(self, value: object) -> bytes:
        return bytes(as_payload(self._codec.encode(value), self._engine.settings.max_payload))

    def decode(self, payload: bytes, sender: int) -> Any:
        try:
            return self._codec.decode(payload)
        except Exception as error:
            cause = DecodeError(sender, f"{type(error).__name__}: {error}"[:1000])
            cause.__cause__ = error
        raise self._engine.failing(cause)
