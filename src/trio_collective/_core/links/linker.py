"""The engine's way into this package: which link a connection gets, and whether to poll it."""

from collections.abc import Collection, Mapping

import trio

from ..wire.hello import SHARED_MEMORY, Hello
from ..wire.process import ProcessInfo
from .base import Link
from .polling import Poller
from .processors import count_rivals, describe_this_process, must_take_turns, quota_is_short
from .shared import moving
from .streams import open_link


class Linker:
    """Makes one rank's links to its peers in one mesh, and holds what those links share.

    A `simulated` rank says nothing of its real process, which differs between replays of a seed.
    """

    def __init__(
        self, rank: int, size: int, host: str, *, shared_memory: bool, simulated: bool
    ) -> None:
        self._rank, self._host = rank, host
        #: These two go in this rank's hello.
        self.features = (SHARED_MEMORY,) if shared_memory and moving.POSSIBLE else ()
        self.process = ProcessInfo() if simulated else describe_this_process()
        #: The ranks that name this host, this one included.
        self._on_this_host = {rank: self.process}
        self._neighbourhood = moving.Neighbourhood(size)
        self._poller: Poller | None = None

    def open(self, rank: int, stream: trio.abc.Stream, hello: Hello | None) -> Link:
        """Take over the connection to `rank`. The crate's wire has no hello."""
        if hello is not None and hello.host == self._host:
            self._on_this_host[rank] = hello.process
            if SHARED_MEMORY in self.features and SHARED_MEMORY in hello.features:
                return moving.MovingLink(stream, self._neighbourhood, self._rank, rank)
        return open_link(stream)

    def share_cores(self, ranks: Collection[int]) -> bool:
        """Whether a group is on one host, whose cores or quota cannot run all of it at once.

        Every member gets the same answer, since it comes from their hellos alone.
        """
        here = [self._on_this_host[rank] for rank in ranks if rank in self._on_this_host]
        return len(here) == len(ranks) and must_take_turns(here)

    def poller_for(self, links: Mapping[int, Link]) -> Poller | None:
        """The poller for waits on these ranks' settled links, or None if they should just sleep.

        A peer in this process cannot answer while this rank polls, and needs no waking. Under a
        short quota, a poll would spend the time that the other ranks need for their work.
        """
        here = self._on_this_host
        for rank, link in links.items():
            if not link.pollable or (rank in here and here[rank].token == self.process.token):
                return None
        if quota_is_short(self.process, len(here)):
            return None
        if self._poller is None:
            neighbours = [process for rank, process in here.items() if rank != self._rank]
            self._poller = Poller(count_rivals(self.process, neighbours))
        return self._poller

    def close(self) -> None:
        """Free what the links shared, once all of them are closed."""
        self._neighbourhood.close()
