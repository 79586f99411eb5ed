"""This rank's place in one group, on one lane."""

from collections.abc import Hashable, Sequence
from typing import Final

from ..engine.call import Call, Plan
from ..engine.channel import Channel
from ..engine.engine import Engine
from ..engine.waits import Route
from ..tag import Tag
from ..wire.limits import MAX_ROUTES, WireError
from .arguments import as_key

_PLANS_KEPT: Final = 256

#: The channel to a member's parent, if any; those to its children; and their branches' sizes.
Tree = tuple[list[Channel], list[Channel], list[int]]


def open_route(engine: Engine, key: bytes, what: str) -> Route:
    if key:
        engine.session.require(what)
    try:
        return engine.waits.route(key)
    except WireError:
        raise ValueError(
            f"a rank can have {MAX_ROUTES} lanes and mailboxes, and they last as long as the "
            "mesh; reuse their names"
        ) from None


class Seat:
    """It holds only what can be worked out again, so any number may stand for one place."""

    def __init__(self, engine: Engine, id: int | str, ranks: tuple[int, ...], lane: Route) -> None:
        self.engine, self.id, self.ranks, self.lane = engine, id, ranks, lane
        self.rank, self.size, self.index = engine.rank, len(ranks), ranks.index(engine.rank)
        self.max_payload = engine.settings.max_payload
        self.on_one_host = engine.on_one_host(ranks)
        #: The other members' channels, by member index.
        self.channels = {
            index: engine.peers[rank].channel(lane.key)
            for index, rank in enumerate(ranks)
            if rank != engine.rank
        }
        #: The same, beginning after this member, so that not all send to the same one first.
        self.others = [self.channels[(self.index + n) % self.size] for n in range(1, self.size)]
        self.tree: Tree | None = None
        self._poller = engine.poller_for(ranks)
        self._plans: dict[Hashable, Plan] = {}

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
        plan = self._plans.get(key)
        if plan is None:
            tag = Tag(kind, self.id, 0, self.ranks, root, op, dtype, shape, label, self.lane.name)
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[key] = self.engine.plan(tag, self.lane, self._poller)
        return Call(plan)

    def check_lengths(
        self, call: Call, parts: dict[int, bytes], sources: Sequence[Channel], length: int
    ) -> None:
        for channel in sources:
            if (found := len(parts[channel.rank])) != length:
                cause = self.engine.session.wrong_length(channel.rank, call.tag, length, found)
                raise self.engine.state.failing(cause)
