"""Values to and from bytes, through a codec."""

import contextlib
from typing import Any

from ..._codecs import Codec, Pickle, encode_within
from ..._text import printable
from ..engine.state import State
from ..errors import DecodeError
from ..settings import check_codec
from .arguments import as_payload


def check_trust(codec: Codec, *, strangers_can_join: bool) -> None:
    """Refuse what is not a codec, and a codec that runs code if the mesh is not authenticated."""
    check_codec(codec)
    if strangers_can_join and isinstance(codec, Pickle) and codec.trust:
        raise ValueError(
            "Pickle(trust=True) would let anyone who can reach this mesh run code here, because "
            "it has no secret. List your classes in Pickle(allow=[...]); or, on the native wire, "
            "set Settings.secret or TRIO_COLLECTIVE_SECRET"
        )


def encode_value(codec: Codec, value: object, max_payload: int) -> bytes:
    """Encode `value` as a payload. Raises what the codec does, or `ValueError` for its size."""
    return bytes(as_payload(encode_within(codec, value, max_payload), max_payload))


class Coder:
    """A codec at work in one mesh: sizes are checked, and what cannot be decoded fails it."""

    def __init__(self, state: State, codec: Codec, max_payload: int) -> None:
        self._state, self._codec, self._max_payload = state, codec, max_payload

    def encode(self, value: object) -> bytes:
        return encode_value(self._codec, value, self._max_payload)

    def decode(self, payload: bytes, sender: int) -> Any:
        try:
            return self._codec.decode(payload)
        except Exception as error:
            reason = type(error).__name__
            with contextlib.suppress(Exception):
                reason = f"{reason}: {error}"[:1000]
            cause = DecodeError(sender, reason, self._state.rank)
            cause.__cause__ = _safe_to_show(error, reason)
        raise self._state.failing(cause)


def _safe_to_show(error: Exception, reason: str) -> Exception:
    """A codec's error may quote the peer's bytes, and a traceback prints its text as it is."""
    with contextlib.suppress(Exception):
        if _is_printable(error):
            return error
    return ValueError(printable(reason)).with_traceback(error.__traceback__)


def _is_printable(error: BaseException | None) -> bool:
    if error is None:
        return True
    texts = [str(error), *getattr(error, "__notes__", ())]
    if isinstance(error, SyntaxError):
        texts.append(error.text or "")
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    related = (error.__cause__ or error.__context__, *members)
    return "".join(texts).isprintable() and all(map(_is_printable, related))
