"""The keeper of a plain team: the last save and its record, in memory."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any, Final

import attrs
import trio

from .._core import CollectiveErrorGroup, DecodeError, Group, Settings, encode_value
from .safety import Record

#: The length and the digest of a member's copy.
_STAMP: Final = struct.Struct("<Q32s")


class SavedState:
    """A `Keeper`, whose position counts the saves."""

    def __init__(self, initial: object, settings: Settings) -> None:
        self._settings = settings
        self._encoded = encode_value(settings.codec, initial, settings.max_payload)
        self.value: Any = settings.codec.decode(self._encoded)
        self.record = Record()

    def save(self, value: object) -> None:
        self._encoded = encode_value(self._settings.codec, value, self._settings.max_payload)
        self.value = value
        self.record = attrs.evolve(self.record, position=self.record.position + 1)

    async def store(self, record: Record) -> None:
        self.record = record

    async def synchronize(
        self, group: Group, source: int, records: Sequence[Record], record: Record
    ) -> None:
        """Send the source's copy to the members whose own differs. Each then decodes its copy."""
        encoded, limit = self._encoded, self._settings.max_payload
        stamp = _STAMP.pack(len(encoded), hashlib.sha256(encoded).digest())
        stamps = await group.all_gather(stamp)
        length = int.from_bytes(stamps[source][:8], "little")
        if length > limit:
            raise _refusal(
                source, group.index, f"its {length} bytes are over max_payload ({limit})"
            )
        lags = [other != stamps[source] for other in stamps]
        if any(lags):
            shares = [encoded if lagging else b"" for lagging in lags]
            share = await group.scatter(shares if group.index == source else None, root=source)
            encoded = share if lags[group.index] else encoded

        # A member that is older than the source and as up to date lacks only some last saves. If
        # it cannot read those, the source ends, so that one upgraded member cannot end the rest.
        own, newest = self.record, records[source]
        is_peer = own.established and (own.team, own.synced) == (newest.team, newest.synced)
        outranks_source = is_peer and lags[group.index] and group.index < source
        value, complaint = None, ""
        try:
            value = self._settings.codec.decode(encoded)
        except Exception as error:
            complaint = f"{type(error).__name__}: {error}"[:200]
            if not outranks_source:
                raise _refusal(source, group.index, complaint) from None
        if any(lags):
            for rank, said in enumerate(await group.all_gather(complaint.encode(errors="replace"))):
                if said and group.index == source:
                    raise _refusal(source, rank, said.decode(errors="replace"))
                if said:
                    await trio.sleep_forever()  # The source's error cancels this.
        self._encoded, self.value, self.record = encoded, value, record


def _refusal(source: int, observer: int, reason: str) -> CollectiveErrorGroup:
    cause = DecodeError(source, reason, observer=observer)
    return CollectiveErrorGroup("the team's state could not be handed over", [cause])
