"""The mesh's timers: stall reports, deadlock probes, and peers that stop answering."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Final

import trio

from ..._text import name_ranks, printable
from ..errors import PeerLost, name_rank
from ..links.kernel import MIN_LIVENESS
from ..tag import spell
from ..wire.control import Ping
from .call import Call
from .peer import Peer
from .session import Session, logger
from .state import State
from .waits import Wait, Waits

#: Seconds that a stall report waits for the absent ranks to say what they are doing.
_PATIENCE: Final = 1.0
#: Looks at a peer within the time for which it may be silent.
_LOOKS: Final = 8


class Watchdog:
    """Each `watch_` method is a task. They read the rest, and act only through the session."""

    def __init__(
        self, state: State, waits: Waits, session: Session, places: Mapping[int, tuple[str, int]]
    ) -> None:
        self._state, self._waits, self._session, self._places = state, waits, session, places

    async def watch_waits(self) -> None:
        """Sleep until some wait is due for a look. An idle mesh has no timer at all."""
        waits = self._waits
        async with trio.open_nursery() as reports:
            while True:
                await waits.alarm.wait()
                if self._state.decided.is_set():
                    return
                if not self._state.entered.is_set():
                    self._report_slow_start()
                now = waits.now()
                for wait in waits:
                    if isinstance(wait, Call):
                        if wait.probe_at <= now:
                            wait.probe_at = math.inf
                            self._session.probe(wait)
                        waits.alarm.ring_by(wait.probe_at)
                    if not wait.quiet and wait.began + waits.stall_warning <= now:
                        wait.quiet = True
                        reports.start_soon(self._report_stall, wait)
                    waits.watch(wait)

    def _report_slow_start(self) -> None:
        overdue = self._session.overdue()
        if overdue.missing:
            logger.warning(
                "rank %d has waited %.3g s to connect, for %s%s",
                self._state.rank,
                self._waits.stall_warning,
                name_ranks(overdue.missing),
                "".join(f"\n  {printable(detail)}" for detail in overdue.details),
            )

    @trio.lowlevel.enable_ki_protection
    async def _report_stall(self, wait: Wait) -> None:
        tag, awaited, waited = wait.tag, wait.awaited(), self._waits.now() - wait.began
        if not awaited:
            return
        relayed = isinstance(wait, Call) and wait.relayed
        absent = await self._session.find_absent(tag, awaited, relayed=relayed, patience=_PATIENCE)
        details = "".join(
            f"\n  {name_rank(rank, self._places)}: {printable(activity)}"
            for rank, activity in absent.items()
            if activity
        )
        logger.warning(
            "rank %d has waited %.3g s in %s, for %s%s",
            self._state.rank,
            waited,
            spell(tag),
            name_ranks(absent),
            details,
        )

    async def watch_hosts(self, liveness: float) -> None:
        """Keepalive is silent while data is unacknowledged, so ask the links what they hear."""
        peers = [peer for peer in self._session.peers.values() if peer.link.watchable]
        liveness = max(liveness, MIN_LIVENESS)
        period = min(1.0, liveness / _LOOKS)
        while peers and not math.isinf(liveness) and await self._running_after(period):
            for peer in peers:
                if not peer.read_to_end and peer.link.silent_for() >= liveness - period:
                    await self._lose(peer)

    async def watch_event_loops(self, unresponsive: float) -> None:
        """Ping the peers that have fallen silent.

        It counts looks, not seconds: time for which this rank itself was stopped is one look.
        """
        peers = list(self._session.peers.values())
        heard: dict[int, int] = {}
        silent_looks: Counter[int] = Counter()
        while peers and not math.isinf(unresponsive):
            for peer in peers:
                if peer.signed_off or peer.link.bytes_read != heard.get(peer.rank):
                    heard[peer.rank], silent_looks[peer.rank] = peer.link.bytes_read, 0
                    continue
                if not silent_looks[peer.rank]:
                    peer.tell(Ping())
                silent_looks[peer.rank] += 1
                if silent_looks[peer.rank] > _LOOKS:
                    await self._lose(peer)
            if not await self._running_after(unresponsive / _LOOKS):
                return

    async def _running_after(self, seconds: float) -> bool:
        with trio.move_on_after(seconds):
            await self._state.decided.wait()
        return not self._state.decided.is_set()

    async def _lose(self, peer: Peer) -> None:
        peer.lost = True
        await self._session.suspect(PeerLost(peer.rank))
