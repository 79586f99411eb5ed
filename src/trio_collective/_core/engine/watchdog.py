"""The mesh's timers: stall reports, deadlock probes, idle links, and peers that stop answering."""

import math
from collections import Counter
from typing import Final

import trio

from ..._text import printable
from ..errors import PeerLost
from ..links.kernel import MIN_LIVENESS
from ..wire.control import Ping
from .call import Call
from .hooks import keep_open_every
from .peer import Peer
from .session import Session, logger
from .state import State
from .timers import RoutineTimer
from .waits import Wait, Waits

#: Seconds that a stall report waits for the absent ranks to say what they are doing.
_REPORT_PATIENCE: Final = 1.0
#: How many times a peer is checked within the time for which it may be silent.
_CHECKS: Final = 8


class Watchdog:
    """Each public method runs as a task. They read the rest, and act only through the session."""

    def __init__(self, state: State, waits: Waits, session: Session) -> None:
        self._state, self._waits, self._session, self._names = state, waits, session, state.names

    async def watch_waits(self) -> None:
        """Look at each wait that has lasted long enough to be probed for a deadlock, or logged.

        One timer serves all the waits, so that a call need not start a timer of its own.
        """
        waits = self._waits
        async with trio.open_nursery() as reports:
            while True:
                await waits.alarm.wait(needed_at=self._next_probe)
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

    def _next_probe(self) -> float:
        # A probe may find a deadlock and so end the wait, which a warning never does.
        times = (wait.probe_at for wait in self._waits if isinstance(wait, Call))
        return min(times, default=math.inf)

    def _report_slow_start(self) -> None:
        overdue = self._session.overdue()
        if overdue.missing:
            logger.warning(
                "rank %d has waited %.3g s to connect, for %s%s",
                self._names.number(self._state.rank),
                self._waits.stall_warning,
                self._names.several(overdue.missing),
                "".join(f"\n  {printable(detail)}" for detail in overdue.details),
            )

    @trio.lowlevel.enable_ki_protection
    async def _report_stall(self, wait: Wait) -> None:
        tag, awaited, waited = wait.tag, wait.awaited(), self._waits.now() - wait.began
        if not awaited:
            return
        absent = await self._session.find_absent(tag, awaited, _REPORT_PATIENCE)
        details = "".join(
            f"\n  {self._names.with_place(rank)}: {printable(activity)}"
            for rank, activity in absent.items()
            if activity
        )
        logger.warning(
            "rank %d has waited %.3g s in %s, for %s%s",
            self._names.number(self._state.rank),
            waited,
            self._names.call(tag),
            self._names.several(absent),
            details,
        )

    async def keep_links_open(self) -> None:
        """Send a few bytes on each TCP link now and then, so that no proxy closes it as idle.

        The kernel's keepalives cannot do this, since a proxy answers them without counting them.
        Nothing waits for an answer, so a peer that is only slow is still never taken for dead.
        """
        state, peers = self._state, self._session.peers.values()
        while not state.entered.is_set() or any(map(_is_on_tcp, peers)):
            await RoutineTimer.sleep(keep_open_every.get())
            for peer in filter(_is_on_tcp, peers):
                self._session.keep_open(peer)

    async def watch_hosts(self, liveness: float) -> None:
        """Notice a host that has stopped acknowledging what this rank sent.

        The kernel sends no keepalives while data is unacknowledged, and would go on resending for
        many minutes. So this asks each link how long ago it last heard from the other host.
        """
        peers = [peer for peer in self._session.peers.values() if peer.link.watchable]
        liveness = max(liveness, MIN_LIVENESS)
        period = min(1.0, liveness / _CHECKS)
        while peers and not math.isinf(liveness):
            await trio.sleep(period)
            for peer in peers:
                if not peer.read_to_end and peer.link.silent_for() >= liveness - period:
                    await self._lose(peer)

    async def watch_event_loops(self, unresponsive: float) -> None:
        """Ping each peer that has fallen silent, and give up on one that stays so.

        This counts checks and not seconds. If this rank is itself frozen for a while, that time
        counts as one check, so it does not blame its peers when it wakes.
        """
        peers = list(self._session.peers.values())
        heard: dict[int, int] = {}
        silent_checks: Counter[int] = Counter()
        while peers and not math.isinf(unresponsive):
            for peer in peers:
                if peer.signed_off or peer.link.bytes_read != heard.get(peer.rank):
                    heard[peer.rank], silent_checks[peer.rank] = peer.link.bytes_read, 0
                    continue
                if not silent_checks[peer.rank]:
                    peer.tell(Ping())
                silent_checks[peer.rank] += 1
                if silent_checks[peer.rank] > _CHECKS:
                    await self._lose(peer)
            await trio.sleep(unresponsive / _CHECKS)

    async def _lose(self, peer: Peer) -> None:
        if not self._state.decided.is_set():
            peer.lost = True
            await self._session.suspect(PeerLost(peer.rank))


def _is_on_tcp(peer: Peer) -> bool:
    return peer.link.kind in ("tcp", "tls")
