"""Why a generation ended, and what differs in the next."""

import logging
from collections.abc import Sequence
from typing import Final

import attrs

from .._core import (
    Abandoned,
    CollectiveError,
    ConnectTimeout,
    HandshakeError,
    PeerClosed,
    PeerFailed,
    PeerLost,
    Settings,
    TransportError,
)
from .._text import printable
from .messages import Life, Proposal, Roster, address_of
from .safety import Verdict

logger: Final = logging.getLogger("trio_collective")

LEFT: Final = "it left"


def rank_to_end(cause: CollectiveError) -> int | None:
    """Who ends for this cause, or None if it is a loss that a new mesh will mend.

    Of those involved in a bug it is the youngest, which is the likeliest to run new code.
    """
    match cause:
        case PeerFailed():
            return None if cause.type_name == "Cancelled" else cause.rank
        case PeerClosed(call=None) | TransportError() | Abandoned():
            return None
        case ConnectTimeout() | HandshakeError():
            return None
    return max((*cause.culprits, getattr(cause, "observer", None) or 0))


def describe_departure(cause: CollectiveError, settings: Settings) -> str:
    match cause:
        case PeerFailed(type_name="Cancelled" | "KeyboardInterrupt"):
            return "it was interrupted"
        case PeerFailed(type_name=name):
            return f"its block ended with {name}"
        case PeerLost():
            return (
                f"it stopped answering; Settings.liveness is {settings.liveness:g} s for its host, "
                f"and Settings.unresponsive is {settings.unresponsive:g} s for its event loop"
            )
        case PeerClosed(call=None):
            return "its connection closed"
        case TransportError():
            return "its connection failed"
    return f"the mesh failed with {type(cause).__name__}"


@attrs.frozen
class Change:
    """A generation that has begun, beside the last that did. Members are given by address."""

    number: int
    members: tuple[str, ...]
    joined: tuple[str, ...]
    #: With the reason for each.
    left: dict[str, str]
    recovered: bool
    #: Whether it is the first of a team that starts from nothing, or from a restored copy.
    founded: bool

    @classmethod
    def between(cls, before: Roster, now: Proposal, verdict: Verdict) -> "Change":
        joined = tuple(address_of(life) for life in now.members if life not in before.members)
        left = {
            address_of(life): before.reasons.get(life)
            or ("it restarted" if address_of(life) in joined else "it did not reach every member")
            for life in before.members
            if life not in now.members
        }
        members = tuple(map(address_of, now.members))
        return cls(
            now.number, members, joined, left, verdict.recovered, not verdict.record.established
        )

    def log(self, life: Life) -> None:
        news = [f"{address} went ({printable(why)})" for address, why in self.left.items()]
        news += [f"{_listed(self.joined)} came"] if self.joined else []
        if self.recovered:
            news.append(
                "the team has recovered from losing a majority of its voters, with the newest copy "
                "of the state that it could reach then, so later saves may be lost"
            )
        if news:
            is_routine = set(self.left.values()) <= {LEFT} and not self.recovered
            logger.log(
                logging.INFO if is_routine else logging.WARNING,
                "%s is rank %d of %d in generation %d: %s",
                address_of(life),
                self.members.index(address_of(life)),
                len(self.members),
                self.number,
                "; ".join(news),
            )


def _listed(addresses: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(addresses[:-1]), addresses[-1]]))
