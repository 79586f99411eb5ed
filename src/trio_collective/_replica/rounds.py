"""How the members of a generation keep their logs and states alike, with ordinary collectives.

Every member begins with the same log (see `handover`). Then they make rounds:

1. The members gather their new commands, which together are the next entry.
2. Each stores the entry, and they pass a barrier. The entry is now *committed*, since every later
   generation has a voter that stored it.
3. Each applies the entry.
4. The next round's gather also shows which commands raised. If the members agree, the entry is
   *settled*, and its submitters get their outcomes. Otherwise those that raised end.

So only the last entry of a log can be in doubt, and a member applies it only after a barrier.

If commands raised everywhere, all members store a snapshot before any submitter hears of it. Those
commands then never run again, as they might under upgraded code. It follows that no command of a
settled entry in a log has raised, and that a member for which one does raise must end.

A failure can leave a member with an outcome that the next generation, without it, does not have.
Its lineage then differs from the team's, and it is given the team's snapshot when it returns.
"""

import struct
from collections.abc import Callable
from typing import Final, NamedTuple, NoReturn

import trio

from .._core import Group
from .copy import Copy
from .doorbell import Doorbell
from .requests import MAX_BYTES

_HEAD: Final = struct.Struct("<????16s")
#: More than the bytes that a gather adds to one command.
HEADROOM: Final = 64
#: The index of a command that raised, and the name of the error's class.
_ERROR: Final = struct.Struct("<Q56s")
_NO_ERROR: Final = 2**64 - 1


class _Head(NamedTuple):
    """What a member says in a gather, before its commands."""

    #: It has a `catch_up` that needs one more round.
    reading: bool
    #: It has heard that the membership is to change.
    stopping: bool
    #: It rang the doorbell for this round.
    rang: bool
    #: It needs a snapshot, because a command raised or its log is long. All members then take one,
    #: so that the team pauses only once.
    saving: bool
    lineage: bytes


async def make_rounds(
    copy: Copy, world: Group, doorbell: Doorbell, changed: Callable[[], None]
) -> None:
    """Go on until a stop is requested. The whole log must have been applied."""
    log, machine, requests = copy.log, copy.machine, copy.requests
    room = min(MAX_BYTES + HEADROOM, copy.common_payload) - _HEAD.size
    earlier_reads, rang, entry = requests.reads_confirmed, False, b""
    while True:
        reads, saving = requests.reads_asked, bool(machine.errors) or log.is_long
        own = _Head(reads > earlier_reads, doorbell.stop_requested, rang, saving, machine.lineage)
        reports = await world.all_gather(_HEAD.pack(*own) + requests.unapplied(room))
        heads = [_Head(*_HEAD.unpack_from(report)) for report in reports]
        await doorbell.clear([rank for rank, head in enumerate(heads) if head.rang])

        if any(head.lineage != own.lineage for head in heads):
            await _part_ways(copy, world)
        if any(head.saving for head in heads):
            await _save_together(copy, world)
        log.settle()
        requests.acknowledge(machine.serials)
        # One gather can complete from frames that the others sent before they moved on without
        # this member. The second proves that they were still here after the first had begun.
        requests.reads_confirmed = earlier_reads
        changed()
        if any(head.stopping for head in heads):
            return

        earlier_reads, rang, has_answered = reads, False, bool(entry)
        if entry := b"".join(report[_HEAD.size :] for report in reports):
            await log.append(entry)
            await world.barrier()
            copy.apply(entry)
        elif has_answered:
            # Tasks that have just had an answer often submit again, so one more round is cheaper
            # than the doorbell. They are sure to have run only after two turns of the loop.
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        elif not any(head.reading for head in heads):
            rang = await doorbell.wait()


async def _save_together(copy: Copy, world: Group) -> None:
    snapshot, copy.machine.errors = copy.machine.snapshot(), {}
    await copy.log.write(snapshot=snapshot, settled=snapshot.position)
    await world.barrier()


async def _part_ways(copy: Copy, world: Group) -> NoReturn:
    """Find the first command whose outcome differs, and end the members for which it raised."""
    errors = [(index, type(error).__name__) for index, error in copy.machine.errors.items()]
    for index, name in [*errors, (_NO_ERROR, "")]:
        own = _ERROR.pack(index, name.encode())
        everyones = await world.all_gather(own)
        # If it raised on all, but not the same error, those with the commonest go on.
        chosen = max(everyones, key=lambda one: (_ERROR.unpack(one)[0], everyones.count(one)))
        if own != chosen:
            raise copy.own_error(index)
        if len(set(everyones)) > 1:
            await world.barrier()  # This fails, since the members that differ have ended.
    raise AssertionError("the members' lineages differ, though the same commands raised")
