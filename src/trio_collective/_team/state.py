"""What one generation leaves to the next: the saved state, and who was in it."""

import hashlib
import struct
from typing import Any, Final

import attrs

from .._core import (
    CollectiveErrorGroup,
    DecodeError,
    Mesh,
    Settings,
    WireError,
    as_payload,
    check_size,
    records,
)
from .messages import MAX_MEMBERS, Life, check_lives

#: A group of its own, so that the user's calls are numbered as in any other mesh.
_GROUP: Final = "the team's hand-over"
#: The generation and the count of a member's last save, and the save's length and digest.
_STAMP: Final = struct.Struct("<QQQ32s")


@attrs.frozen
class Roster:
    """The members of the last generation that began, and what is known of any that have gone."""

    members: tuple[Life, ...] = ()
    reasons: dict[Life, str] = attrs.Factory(dict)


class Undecodable(Exception):
    """This member cannot read what it was handed. That is no reason for the others to end."""

    def __init__(self, source: int, error: Exception) -> None:
        cause = DecodeError(source, f"{type(error).__name__}: {error}"[:1000])
        cause.__cause__ = error
        self.group = CollectiveErrorGroup("this member could not take the team's state", [cause])


class State:
    def __init__(self, initial: object, settings: Settings) -> None:
        self._settings = settings
        self._initial = self._encoded = self._encode(initial)
        self.value: Any = settings.codec.decode(self._encoded)
        self.roster = Roster()
        self._saves = 0

    def save(self, value: object) -> None:
        self._encoded, self.value = self._encode(value), value
        self._saves += 1

    def _encode(self, value: object) -> bytes:
        return bytes(as_payload(self._settings.codec.encode(value), self._settings.max_payload))

    async def hand_over(self, mesh: Mesh, held: int) -> None:
        """Give every member the newest save. `held` is the generation that this one's is from.

        Nothing changes unless this returns. Raises `Undecodable`, or what a collective does.
        """
        # With none held, whatever is here is from an earlier founding.
        encoded, saves, roster = (
            (self._encoded, self._saves, self.roster) if held else (self._initial, 0, Roster())
        )
        everyone = mesh.group(_GROUP, range(mesh.size))
        stamp = _STAMP.pack(held, saves, len(encoded), hashlib.sha256(encoded).digest())
        own_offer = stamp + records.dumps(roster)
        self._check_fits(len(own_offer), mesh.rank)
        offers = await everyone.all_gather(own_offer)
        stamps = [_STAMP.unpack_from(offer.ljust(_STAMP.size)) for offer in offers]
        source = max(range(mesh.size), key=lambda rank: stamps[rank][:2])
        _, _, length, newest = stamps[source]
        self._check_fits(length, source)
        lags = [digest != newest for *_, digest in stamps]
        if any(lags):
            shares = [encoded if lagging else b"" for lagging in lags]
            share = await everyone.scatter(shares if mesh.rank == source else None, root=source)
            encoded = share if lags[mesh.rank] else encoded
        try:
            roster = read_roster(offers[source][_STAMP.size :])
            value = self._settings.codec.decode(encoded)
        except Exception as error:
            raise Undecodable(source, error) from None
        self._encoded, self.value, self._saves, self.roster = encoded, value, 0, roster

    def _check_fits(self, length: int, source: int) -> None:
        try:
            check_size(length, self._settings.max_payload)
        except ValueError as error:
            raise Undecodable(source, error) from None


async def wait_until_all_hold_it(mesh: Mesh) -> None:
    await mesh.group(_GROUP, range(mesh.size)).barrier()


def read_roster(body: bytes) -> Roster:
    """Raises `WireError`."""
    roster: Roster = records.loads(Roster, body)
    check_lives(roster.members, MAX_MEMBERS)
    if not roster.reasons.keys() <= set(roster.members):
        raise WireError("a reason for the going of one that was no member")
    return roster
