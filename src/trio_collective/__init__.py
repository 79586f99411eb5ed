"""CPU collectives over TCP and shared memory, with trio's structured concurrency."""

from ._api.group import Group
from ._api.mailbox import Mailbox, Message
from ._api.mesh import Mesh
from ._api.reduce import Reduce
from ._api.statistics import LaneStatistics, MeshStatistics, PeerStatistics, WaitStatistics
from ._codecs import Codec, Pickle
from ._connect.launchers import Placement, placement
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
    NoQuorum,
    PeerClosed,
    PeerFailed,
    PeerLost,
    TransportError,
    causes,
)
from ._open import join_mesh, open_mesh, wrap_streams
from ._settings import TLS, Settings, Wire
from ._tag import Tag
from ._team import join_team

__all__ = [
    "TLS",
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
    "LaneStatistics",
    "LengthMismatch",
    "Listener",
    "Mailbox",
    "Mesh",
    "MeshStatistics",
    "Message",
    "NoQuorum",
    "PeerClosed",
    "PeerFailed",
    "PeerLost",
    "PeerStatistics",
    "Pickle",
    "Placement",
    "Reduce",
    "Settings",
    "Tag",
    "TransportError",
    "WaitStatistics",
    "Wire",
    "causes",
    "join_mesh",
    "join_team",
    "open_mesh",
    "placement",
    "wrap_streams",
]

# Tracebacks and pickles then show the public names, which stay when private modules move.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
