"""Why a generation ended, and what differs in the next."""

import logging
from collections.abc import Sequence
from typing import Final

import attrs

from .._core import (
    Abandoned,
    CollectiveError,
    PeerClosed,
    PeerFailed,
    PeerLost,
    TransportError,
    is_cancelled,
    lone_error,
    without,
)
from .._text import printable
from .messages import Life, Plan, address_of
from .state import Roster

logger: Final = logging.getLogger("trio_collective")

LEFT: Final = "it left"
_INTERRUPTIONS: Final = ("Cancelled", "KeyboardInterrupt", "SystemExit")


def loss_in(cause: CollectiveError) -> str | None:
    """How a member was lost; or None if the cause is a bug, which a new mesh would not mend."""
    match cause:
        case PeerFailed(type_name=name):
            return f"its block ended with {name}" if name in _INTERRUPTIONS else None
        case PeerLost():
            return "it stopped answering"
        case PeerClosed(call=None):
            return "its connection closed"
        case TransportError():
            return "its connection failed"
        case Abandoned():
            return "it abandoned a call"
    return None


def interruption_in_disguise(error: BaseException) -> BaseException | None:
    """`error`, less any cancellations, if it is an exit whose type's name would not say so.

    The name is all that `loss_in` has, and a subclass or a group of several has another.
    """
    own = without(error, is_cancelled)
    if own is None or without(own, _is_exit) is not None:
        return None
    return None if type(lone_error(own)).__name__ in _INTERRUPTIONS else own


def _is_exit(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt | SystemExit)


@attrs.frozen
class Change:
    """A generation that has begun, beside the last that did. Members are given by address."""

    number: int
    members: tuple[str, ...]
    joined: tuple[str, ...]
    #: With the reason for each.
    left: dict[str, str]

    @classmethod
    def between(cls, before: Roster, plan: Plan) -> "Change":
        joined = tuple(address_of(life) for life in plan.members if life not in before.members)
        left = {
            address_of(life): before.reasons.get(life)
            or ("it restarted" if address_of(life) in joined else "it did not reach every member")
            for life in before.members
            if life not in plan.members
        }
        return cls(plan.number, tuple(map(address_of, plan.members)), joined, left)

    def log(self, life: Life) -> None:
        news = [f"{address} went ({printable(why)})" for address, why in self.left.items()]
        news += [f"{_listed(self.joined)} came"] if self.joined else []
        if news:
            logger.log(
                logging.INFO if set(self.left.values()) <= {LEFT} else logging.WARNING,
                "%s is rank %d of %d in generation %d: %s",
                address_of(life),
                self.members.index(address_of(life)),
                len(self.members),
                self.number,
                "; ".join(news),
            )


def _listed(addresses: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(addresses[:-1]), addresses[-1]]))
