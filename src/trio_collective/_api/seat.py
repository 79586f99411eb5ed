"""This rank's place in one group, on one lane."""

from collections.abc import Hashable, Sequence
from typing import Final

from .._engine.call import Call, Signature
from .._engine.channel import Channel
from .._engine.core import Engine
from .._engine.waiting import Route
from .._errors import LengthMismatch, TransportError
from .._tag import Tag
from .._wire.limits import MAX_ROUTES, WireError
from .._wire.ts import unsupported
from .arguments import as_key

_SIGNATURES_KEPT: Final = 256


def open_route(engine: Engine, key: bytes, what: str) -> Route:
    if key and not engine.wire.has_control:
        raise unsupported(what)
    try:
        return engine.route(key)
    except WireError:
        raise ValueError(
            f"a rank can have {MAX_ROUTES} lanes and mailboxes, and they last as long as the "
            "mesh; reuse their names"
        ) from None


class Seat:
    def __init__(self, engine: Engine, id: int | str, ranks: tuple[int, ...], lane: Route) -> None:
        self.engine, self.id, self.ranks, self.lane = engine, id, ranks, lane
        self.rank, self.size, self.index = engine.rank, len(ranks), ranks.index(engine.rank)
        self.max_payload = engine.settings.max_payload
        #: The other members' channels, by member index.
        self.channels = {
            index: engine.peers[rank].channel(lane.key)
            for index, rank in enumerate(ranks)
            if rank != engine.rank
        }
        #: The same, beginning after this member, so that not all send to the same one first.
        self.others = [self.channels[(self.index + n) % self.size] for n in range(1, self.size)]
        self._signatures: dict[Hashable, Signature] = {}

    def call(
        self,
        kind: str,
        label: int | str | None,
        root: int | None = None,
        op: str | None = None,
        dtype: str | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> Call:
        if label is not None:
            label = as_key(label, "label")
        key = (kind, label, root, op, dtype, shape)
        signature = self._signatures.get(key)
        if signature is None:
            tag = Tag(kind, self.id, 0, self.ranks, root, op, dtype, shape, label, self.lane.name)
            signature = Signature(tag, self.engine.wire.signature(tag))
            if len(self._signatures) >= _SIGNATURES_KEPT:
                self._signatures.clear()
            self._signatures[key] = signature
        return Call(self.engine, self.lane, signature)

    def check_lengths(
        self, call: Call, parts: dict[int, bytes], sources: Sequence[Channel], length: int
    ) -> None:
        for channel in sources:
            found = len(parts[channel.rank])
            if found == length:
                continue
            if self.engine.wire.has_control:
                # The tags were equal, and they give the shape.
                reason = f"it sent {found} bytes for a call that takes {length}"
                raise self.engine.failing(TransportError(reason, channel.rank))
            raise self.engine.failing(
                LengthMismatch(channel.rank, length // 8, found // 8, self.rank, call.tag)
            )
