"""The state machine: a member's state, and the two formats that feed it. Nothing here waits.

An *entry* is the commands of one round, and its *position* counts the entries so far. Each command
in it is headed by its submitter's token and serial, by which a submitter can tell after any failure
whether its command went in. A *snapshot* is the state at one position.
"""

import hashlib
import secrets
import struct
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

from .._codecs import Codec

#: The submitter's token, the command's serial, and its length.
_COMMAND: Final = struct.Struct("<QQI")
#: The position, the lineage, and the number of submitters.
_SNAPSHOT: Final = struct.Struct("<Q16sI")
#: A submitter's token, and the serial of its last command.
_SUBMITTER: Final = struct.Struct("<QQ")


class Result(NamedTuple):
    """What `apply` did with one command."""

    value: Any = None
    error: Exception | None = None


class Snapshot:
    """An encoded state, with what the head of its bytes says."""

    def __init__(self, data: bytes) -> None:
        head: tuple[int, bytes, int] = _SNAPSHOT.unpack_from(data)
        self.data, (self.position, self.lineage, self.submitters) = data, head


def pack_command(token: int, serial: int, encoded: bytes) -> bytes:
    """An entry is any number of these, joined."""
    return _COMMAND.pack(token, serial, len(encoded)) + encoded


def _commands(entry: bytes) -> Iterator[tuple[int, int, bytes]]:
    end = 0
    while end < len(entry):
        token, serial, length = _COMMAND.unpack_from(entry, end)
        end += _COMMAND.size + length
        yield token, serial, entry[end - length : end]


class Machine:
    def __init__(self, state: Any, apply: Callable[[Any, Any], Any], codec: Codec) -> None:
        self.state, self._apply, self._codec = state, apply, codec
        #: The position of the last entry that was applied.
        self.position = 0
        #: A digest of where this state began, and of which commands have raised since. Two members
        #: that have the same lineage and position have the same state.
        self.lineage = secrets.token_bytes(16)
        #: The serial of each submitter's last command.
        self.serials: dict[int, int] = {}
        #: What the last entry's commands raised, by their index, until a snapshot covers them.
        self.errors: dict[int, Exception] = {}

    def apply(self, entry: bytes, own_token: int) -> dict[int, Result]:
        """Apply the next entry, and return the outcomes of one submitter's commands, by serial."""
        outcomes = {}
        # An interrupt can leave the state half changed, and it then matches no position.
        position, self.position = self.position + 1, -1
        for index, (token, serial, encoded) in enumerate(_commands(entry)):
            self.serials[token] = serial
            try:
                value = self._apply(self.state, self._codec.decode(encoded))
            except Exception as error:
                self.errors[index] = error
                raised = f"{position} {index} {type(error).__name__}".encode()
                self.lineage = hashlib.sha256(self.lineage + raised).digest()[:16]
                value = None
            if token == own_token:
                outcomes[serial] = Result(value, self.errors.get(index))
        self.position = position
        return outcomes

    def snapshot(self) -> Snapshot:
        """Raises what the codec does, if it refuses the state."""
        try:
            encoded = self._codec.encode(self.state)
            # A snapshot replaces the log, so one that cannot be read would lose everything.
            self._codec.decode(encoded)
        except Exception as error:
            error.add_note(
                "while the replica's state was encoded for a snapshot, and decoded again"
            )
            raise
        head = _SNAPSHOT.pack(self.position, self.lineage, len(self.serials))
        submitters = [_SUBMITTER.pack(*submitter) for submitter in self.serials.items()]
        return Snapshot(b"".join([head, *submitters, encoded]))

    def restore(self, snapshot: Snapshot, origin: str) -> None:
        """Raises what the codec does, if it refuses the snapshot, and then changes nothing."""
        start = _SNAPSHOT.size
        end = start + _SUBMITTER.size * snapshot.submitters
        try:
            self.state = self._codec.decode(snapshot.data[end:])
        except Exception as error:
            error.add_note(f"while the replica's state was decoded from {origin}")
            raise
        self.serials = dict(_SUBMITTER.iter_unpack(snapshot.data[start:end]))
        self.position, self.lineage, self.errors = snapshot.position, snapshot.lineage, {}
