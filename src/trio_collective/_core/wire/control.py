"""The native wire's control messages. Each docstring is in the voice of the rank that sends it.

The names of these classes and of their fields go on the wire, so changing one changes the format.
"""

import attrs

from ..errors import Cause, TransportError
from ..tag import Tag
from . import records
from .limits import MAX_RANKS


@attrs.frozen
class Ready:
    """I am connected to every rank."""


@attrs.frozen
class GiveUp:
    """I am ready, but my time is up. If you are not, fail, and say whom you lack."""


@attrs.frozen
class Credit:
    """I have consumed this much on this route since we connected."""

    route: bytes
    consumed: int


@attrs.frozen
class WantCredit:
    """I cannot send on this route: return what you owe, now or as soon as you owe any."""

    route: bytes


@attrs.frozen
class Stop:
    """I request a stop."""


@attrs.frozen
class Ping:
    """Does your event loop run?"""


@attrs.frozen
class Pong:
    """My event loop runs. This answers a `Ping`, or just keeps an idle link open."""


@attrs.frozen
class Inquiry:
    """What are you doing, and how far have you come in this group on this route?"""

    route: bytes
    group: int | str
    serial: int


@attrs.frozen
class Status:
    """The answer to an `Inquiry`."""

    route: bytes
    serial: int
    #: The sequence number of the last call that I entered in that group.
    entered: int
    waiting_in: tuple[Tag, ...]
    recent: tuple[Tag, ...]


@attrs.frozen
class Probe:
    """A chain of waiting ranks leads from `origin` to me, and I wait for you."""

    route: bytes
    origin: int
    serial: int
    #: The lowest rank of the chain.
    lowest: int
    #: Whether I wait for credit, or else for a frame.
    for_credit: bool
    #: All that I have had from you of the thing that I wait for.
    count: int
    #: Each rank of the chain with its call, if this probe collects those.
    path: tuple[tuple[int, Tag], ...] = ()


@attrs.frozen
class CycleFound:
    """My probe came back, and you were the lowest rank on its way: collect the calls."""

    route: bytes


@attrs.frozen
class Finished:
    """My body has ended, and no more data follows."""


@attrs.frozen
class Goodbye:
    """Every body has ended, and I have consumed every collective's frame."""


@attrs.frozen
class Departure:
    """My body has ended, and I close without waiting for yours."""


@attrs.frozen
class Failure:
    """The mesh has failed, for these first causes. Nothing follows."""

    #: Empty if I leave it to the `finder` to tell you.
    causes: tuple[Cause, ...]
    recent: tuple[Tag, ...] = ()
    #: The rank that found the causes, if I only pass them on.
    finder: int | None = None
    #: Whether some rank's body had started, which shows that every rank is ready.
    formed: bool = False


Control = (
    Ready
    | GiveUp
    | Credit
    | WantCredit
    | Stop
    | Ping
    | Pong
    | Inquiry
    | Status
    | Probe
    | CycleFound
    | Finished
    | Goodbye
    | Departure
    | Failure
)


def encode_failure(notice: Failure, limit: int) -> bytes:
    """Encode as much of a notice as fits in `limit` bytes.

    A longer notice would break the format, and its receivers would then blame its sender.
    """
    for causes, recent in ((notice.causes[:MAX_RANKS], notice.recent), (notice.causes[:1], ())):
        body = records.dumps(attrs.evolve(notice, causes=causes, recent=recent))
        if len(body) <= limit:
            return body
    first = notice.causes[0]
    summary = TransportError(f"a {type(first).__name__} too long to pass on: {str(first)[:2000]}")
    return records.dumps(attrs.evolve(notice, causes=(summary,), recent=()))
