"""The mesh's timers: stall reports, deadlock probes, and hosts that stop answering."""

import math
from typing import Final

import trio

from .._errors import PeerLost, name_rank
from .._tag import spell
from .._text import name_ranks, printable
from .call import Call
from .core import Engine, logger
from .deadlock import DeadlockFinder
from .inquiry import Inquirer
from .tcp import MIN_LIVENESS, KernelSocket
from .waiting import Wait

#: Seconds that a stall report waits for the absent ranks to say what they are doing.
_PATIENCE: Final = 1.0


async def watch_waits(engine: Engine, finder: DeadlockFinder, inquirer: Inquirer) -> None:
    """Sleep until some wait is due for a look. An idle mesh has no timer at all."""
    async with trio.open_nursery() as reports:
        while True:
            await engine.alarm.wait()
            if engine.decided.is_set():
                return
            if not engine.entered.is_set():
                _report_slow_start(engine)
            now = engine.now()
            for wait in engine.waits():
                if isinstance(wait, Call) and wait.probe_at <= now:
                    finder.probe(wait)
                report_at = math.inf if wait.quiet else wait.since + engine.settings.stall_warning
                if report_at <= now:
                    wait.quiet, report_at = True, math.inf
                    reports.start_soon(_report_stall, engine, inquirer, wait)
                engine.alarm.ring_by(min(wait.probe_at, report_at))


def _report_slow_start(engine: Engine) -> None:
    holdup = engine.holdup()
    if holdup.missing:
        logger.warning(
            "rank %d has waited %.3g s to connect, for %s%s",
            engine.rank,
            engine.settings.stall_warning,
            name_ranks(holdup.missing),
            "".join(f"\n  {printable(detail)}" for detail in holdup.details),
        )


@trio.lowlevel.enable_ki_protection
async def _report_stall(engine: Engine, inquirer: Inquirer, wait: Wait) -> None:
    tag, awaited, waited = wait.tag, wait.awaited(), engine.now() - wait.since
    if not awaited:
        return
    relayed = isinstance(wait, Call) and wait.relayed
    absent = await inquirer.find_absent(tag, awaited, relayed=relayed, patience=_PATIENCE)
    details = "".join(
        f"\n  {name_rank(rank, engine.places)}: {printable(activity)}"
        for rank, activity in absent.items()
        if activity
    )
    logger.warning(
        "rank %d has waited %.3g s in %s, for %s%s",
        engine.rank,
        waited,
        spell(tag),
        name_ranks(absent),
        details,
    )


async def watch_hosts(engine: Engine) -> None:
    """Keepalive is silent while data is unacknowledged, so ask the kernel what it has heard."""
    sockets = {
        peer: sock
        for peer in engine.peers.values()
        if isinstance(sock := peer.link.inline, KernelSocket) and sock.has_tcp_info
    }
    liveness = max(engine.settings.liveness, MIN_LIVENESS)
    period = min(1.0, liveness / 8)
    while sockets and not math.isinf(liveness) and not engine.decided.is_set():
        for peer, sock in sockets.items():
            if not peer.read_to_end and sock.unanswered_for() >= liveness - period:
                peer.lost = True
                await engine.suspect(PeerLost(peer.rank))
        with trio.move_on_after(period):
            await engine.decided.wait()
