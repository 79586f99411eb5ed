"""The core's only door: code outside `_core` imports these names, and no others."""

from .api.arguments import as_name, as_payload, check_size
from .api.group import Group
from .api.mailbox import Mailbox, Message
from .api.mesh import Mesh
from .api.objects import check_trust
from .api.reduce import Reduce
from .api.statistics import LaneStatistics, MeshStatistics, PeerStatistics, WaitStatistics
from .connect.address import (
    MAX_PORT,
    Address,
    Bind,
    is_literal,
    is_loopback,
    is_wildcard,
    parse_address,
    parse_bind,
)
from .connect.conversation import Conversation, HungUp, Stranger
from .connect.culprit import FailureNotes
from .connect.launchers import Placement, placement
from .connect.listener import (
    Listener,
    listen_at,
    listen_everywhere,
    open_stream,
    require_trio,
    resolve,
)
from .connect.tls import Contexts, load_tls
from .connect.transition import complete_settings
from .connect.variables import environment, launch_variables
from .engine import hooks
from .engine.handle import MeshHandle
from .engine.interrupts import protected_context
from .engine.outcome import is_cancelled, lone_error, raise_unchanged, without
from .errors import (
    Abandoned,
    Cause,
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
from .links.streams import guard
from .opening import join_mesh, join_process_group, open_listening, open_mesh, wrap_streams
from .settings import TLS, Settings, Wire
from .tag import Tag
from .wire import records
from .wire.limits import MAX_NAME, MAX_RANKS, WireError

__all__ = [
    "MAX_NAME",
    "MAX_PORT",
    "MAX_RANKS",
    "TLS",
    "Abandoned",
    "Address",
    "Bind",
    "Cause",
    "CollectiveError",
    "CollectiveErrorGroup",
    "ConnectTimeout",
    "Contexts",
    "Conversation",
    "Deadlock",
    "DecodeError",
    "Desync",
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
    "Stranger",
    "Tag",
    "TransportError",
    "WaitStatistics",
    "Wire",
    "WireError",
    "as_name",
    "as_payload",
    "causes",
    "check_size",
    "check_trust",
    "complete_settings",
    "environment",
    "guard",
    "hooks",
    "is_cancelled",
    "is_literal",
    "is_loopback",
    "is_wildcard",
    "join_mesh",
    "join_process_group",
    "launch_variables",
    "listen_at",
    "listen_everywhere",
    "load_tls",
    "lone_error",
    "open_listening",
    "open_mesh",
    "open_stream",
    "parse_address",
    "parse_bind",
    "placement",
    "protected_context",
    "raise_unchanged",
    "records",
    "require_trio",
    "resolve",
    "without",
    "wrap_streams",
]
