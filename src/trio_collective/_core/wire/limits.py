"""Bounds on what a peer can make this rank keep in memory. docs/limits.md lists them for users."""

from typing import Final

from ..tag import Tag

MAX_RANKS: Final = 4096
#: Lanes and mailboxes together, on one rank.
MAX_ROUTES: Final = 1024
#: Bytes of UTF-8 in a group id, label, lane name, mailbox name or mesh name.
MAX_NAME: Final = 200
MAX_DIMENSIONS: Final = 64
#: Payload bytes in one frame. Other lanes and notices get their turn between pieces.
MAX_PIECE: Final = 2**20
MAX_CONTROL: Final = 4 * 2**20
MAX_HANDSHAKE: Final = 2 * 2**20
#: What a message counts against the window beyond its bytes: about what Python spends on it.
OVERHEAD: Final = 256


class WireError(Exception):
    """A peer sent bytes that break the format or one of its limits."""


def check_tag(tag: Tag) -> Tag:
    """Refuse a peer's tag if it is too large for this rank to show, or to pass on to others."""
    for text in (tag.kind, tag.group, tag.op, tag.dtype, tag.label, tag.lane):
        if isinstance(text, str) and len(text.encode(errors="replace")) > MAX_NAME:
            raise WireError(f"a name over the limit of {MAX_NAME} bytes")
    if tag.shape is not None and (len(tag.shape) > MAX_DIMENSIONS or min((*tag.shape, 0)) < 0):
        raise WireError(f"a shape that is negative, or has more than {MAX_DIMENSIONS} dimensions")
    return tag
