"""This rank's place in one group, on one lane."""

from collections.abc import Sequence
from typing import Any

from ..engine.call import Call, Plan
from ..engine.channel import Channel
from ..engine.engine import Engine
from ..engine.waits import Route
from ..tag import Tag
from ..wire.limits import MAX_ROUTES, WireError
from .arguments import as_key
from .tree import longest_tree_row

#: The channel to a member's parent, if any; those to its children; and their branches' sizes.
Tree = tuple[list[Channel], list[Channel], list[int]]


def open_route(engine: Engine, key: bytes, what: str) -> Route:
    """The lane or mailbox for `key`. `what` names its kind, in case the wire has none."""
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
    """This rank's place in one group, on one lane: the channels to the other members.

    A seat holds only what can be worked out again, so any number may stand for one place. The
    group's position in its order of calls is kept by the lane.
    """

    def __init__(self, engine: Engine, id: int | str, ranks: tuple[int, ...], lane: Route) -> None:
        self._engine, self.id, self.ranks, self.lane = engine, id, ranks, lane
        self.rank, self.size, self.index = engine.rank, len(ranks), ranks.index(engine.rank)
        self.max_payload, self.stop = engine.settings.max_payload, engine.session.stop
        self.longest_tree_row = longest_tree_row(
            self.size, engine.session.relay_limit, shares_cores=engine.linker.share_cores(ranks)
        )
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
        self._plans: dict[str, Plan] = {}

    def call(self, kind: str, label: Any) -> Call:
        """A new call. Check its other arguments inside `with call:`, so that a refusal counts.

        Raises:
            TypeError, ValueError: The label is bad, or the wire cannot carry this kind of call.
        """
        plan = self._plans.get(kind)
        if plan is None:
            tag = Tag(kind, self.id, 0, self.ranks, lane=self.lane.name)
            plan = self._plans[kind] = self._engine.plan(tag, self.lane, self._poller)
        if label is not None and not (type(label) is int and label.bit_length() < 64):
            try:
                label = as_key(label, "label")
            except Exception:
                with Call(plan, None):
                    raise
        return Call(plan, label)

    def check_lengths(
        self, call: Call, parts: dict[int, bytes], sources: Sequence[Channel], length: int
    ) -> None:
        for channel in sources:
            if (found := len(parts[channel.rank])) != length:
                raise self.wrong_length(call, channel.rank, length, found)

    def wrong_length(self, call: Call, rank: int, expected: int, found: int) -> Exception:
        """Fail the mesh for a payload of the wrong length, and return what the call must raise."""
        cause = self._engine.session.wrong_length(rank, call.tag, expected, found)
        return self._engine.state.failing(cause)
