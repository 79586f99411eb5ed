"""The core's only door: code outside `_core` imports these names, and no others."""

from .api.arguments import as_name
from .api.group import Group, skip_call
from .api.mailbox import Mailbox, Message
from .api.mesh import Mesh, on_stop_request
from .api.objects import encode_value
from .api.reduce import Reduce
from .api.statistics import LaneStatistics, MeshStatistics, PeerStatistics, WaitStatistics
from .connect.address import Address
from .connect.conversation import Conversation, HungUp
from .connect.culprit import FailureNotes
from .connect.launchers import Placement, placement
from .connect.listener import Listener
from .connect.variables import environment, launch_variables
from .endpoint import Endpoint
from .engine import hooks
from .engine.handle import MeshHandle
from .engine.interrupts import open_block_nursery, protected_context
from .engine.outcome import without
from .errors import (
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
from .links.sockets import InlineSocket
from .opening import join_mesh, join_process_group, open_mesh, wrap_streams
from .settings import TLS, Settings, Wire
from .tag import Tag
from .wire import records
from .wire.limits import MAX_RANKS

__all__ = [
    "MAX_RANKS",
    "TLS",
    "Abandoned",
    "Address",
    "CollectiveError",
    "CollectiveErrorGroup",
    "ConnectTimeout",
    "Conversation",
    "Deadlock",
    "DecodeError",
    "Desync",
    "Endpoint",
    "FailureNotes",
    "Group",
    "HandshakeError",
    "HungUp",
    "InlineSocket",
    "InvalidGroup",
    "LaneStatistics",
    "LengthMismatch",
    "Listener",
    "Mailbox",
    "Mesh",
    "MeshHandle",
    "MeshStatistics",
    "Message",
    "NoQuorum",
    "PeerClosed",
    "PeerFailed",
    "PeerLost",
    "PeerStatistics",
    "Placement",
    "Reduce",
    "Settings",
    "Tag",
    "TransportError",
    "WaitStatistics",
    "Wire",
    "as_name",
    "causes",
    "encode_value",
    "environment",
    "hooks",
    "join_mesh",
    "join_process_group",
    "launch_variables",
    "on_stop_request",
    "open_block_nursery",
    "open_mesh",
    "placement",
    "protected_context",
    "records",
    "skip_call",
    "without",
    "wrap_streams",
]
