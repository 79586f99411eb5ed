"""CPU collectives over a TCP mesh, with trio's structured concurrency."""

from ._api.group import Group
from ._api.mailbox import Mailbox, Message
from ._api.mesh import Mesh
from ._api.reduce import Reduce
from ._codecs import Codec, Pickle
from ._connect.listener import Listener
from ._errors import (
    Abandoned,
    CollectiveError,
    CollectiveErrorGroup,
    ConnectTimeout,
    Deadlock,
    DecodeError,
    Desync,
    HandshakeError,
    InvalidGroup,
    LengthMismatch,
    PeerClosed,
    PeerFailed,
    PeerLost,
    TransportError,
    causes,
)
from ._open import join_mesh, open_mesh, wrap_streams
from ._settings import Settings, Wire
from ._tag import Tag

__all__ = [
    "Abandoned",
    "Codec",
    "CollectiveError",
    "CollectiveErrorGroup",
    "ConnectTimeout",
    "Deadlock",
    "DecodeError",
    "Desync",
    "Group",
    "HandshakeError",
    "InvalidGroup",
    "LengthMismatch",
    "Listener",
    "Mailbox",
    "Mesh",
    "Message",
    "PeerClosed",
    "PeerFailed",
    "PeerLost",
    "Pickle",
    "Reduce",
    "Settings",
    "Tag",
    "TransportError",
    "Wire",
    "causes",
    "join_mesh",
    "open_mesh",
    "wrap_streams",
]

# Tracebacks and pickles then show the public names, which stay when private modules move.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
