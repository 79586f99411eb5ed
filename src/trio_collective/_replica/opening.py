"""`open_replica`: its directory, and the task that takes part in one generation after another."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Any, Final

import trio

from .._checks import Duration
from .._core import CollectiveErrorGroup, Mesh, Settings, open_block_nursery, protected_context
from .._team import Generation, Member, open_member
from .._text import printable
from .copy import Copy, logger
from .directory import Directory
from .disk import Disk, is_simulated
from .doorbell import Doorbell
from .handover import LogKeeper
from .log import Log
from .machine import Machine
from .replica import Progress, Replica, StateT, check_plain_function
from .rounds import make_rounds

#: Seconds for which a member that leaves waits for the others to end the generation with it.
_LEAVING: Final = 5.0
#: Seconds after which a member stores that its last entry is settled, if no write has said so.
_SETTLED_DELAY: Final = 1.0


@protected_context
async def open_replica(
    address: str,
    voters: Iterable[str],
    directory: str | os.PathLike[str],
    *,
    state: StateT,
    apply: Callable[[StateT, Any], object],
    name: str = "",
    bind: str | None = None,
    timeout: Duration = 300,
    settings: Settings | None = None,
) -> AsyncIterator[Replica[StateT]]:
    """Be one member of a team that keeps a log of commands on disk, and applies them to a state.

    The block is entered once this member has caught up with the others. A change of membership
    never cancels it. A normal exit leaves the team and stores a snapshot. An exception or a
    cancellation comes out as itself, and to the others it is a crash, which loses nothing.

    Args:
        address: This member's `host:port`, spelled the same way everywhere.
        voters: The addresses of which a majority must be present. A new team needs them all.
            Members at other addresses hold a copy too, but have no vote.
        directory: Where this member keeps its copy, on a local disk. It is made if need be.
        state: What a new team starts from. It is not used once any voter has a copy.
        apply: Called as `apply(state, command)` on every member, with the same commands in the
            same order. It changes `state` in place, and must depend on nothing else.
        name: Tells apart teams that could meet.
        bind: Where to listen, as for `join_team`.
        timeout: Seconds to wait for the first generation. Later waits have no limit.
        settings: As for `join_team`. The codec encodes the commands and the state.
            `unresponsive` defaults to `liveness`, which is also how long a write may take.

    Raises:
        TypeError: An argument is of the wrong type, or the codec refuses `state`.
        ValueError: An argument is wrong. Or the directory is another member's, is a backup, or
            has a newer format; it is then left as it was.
        OSError: The address cannot be listened on, or the directory is in use or damaged. Or, at
            any time, a write failed. The message names the file.
        CollectiveErrorGroup: With `NoQuorum` after `timeout`, or with `HandshakeError` if this
            member or its directory belongs to another team than the one that it meets.
        Exception: At any time, what `apply` raised here for a command that did not raise on every
            member; or what the codec raised for a snapshot.
    """
    check_plain_function(apply, "apply")
    path = _as_path(directory)

    @protected_context
    async def open_keeper(
        address: str, voters: tuple[str, ...], settings: Settings
    ) -> AsyncIterator[LogKeeper]:
        """The team calls this with the arguments in the form in which it has checked them."""
        machine = Machine(state, apply, settings.codec)
        machine.restore(machine.snapshot(), "state=")  # Refuses a bad state, and copies a good one.
        owner = {"address": address, "voters": sorted(voters), "name": name}
        disk.patience, files = settings.liveness, Directory(path, flush=not is_simulated())
        async with open_block_nursery() as nursery:
            nursery.start_soon(disk.serve, files.close)
            log = Log(files, disk.run, await disk.run(files.open), owner)
            copy = Copy(log, machine, settings.max_payload, progress.changed)
            await copy.load()
            nursery.start_soon(_store_settled, log, progress)
            yield LogKeeper(copy)
            # Upgraded code then starts from this state, and replays no old command.
            await copy.save()
            nursery.cancel_scope.cancel()

    disk, progress = Disk(), Progress()
    async with (
        open_member(
            address, voters, open_keeper, name=name, bind=bind, timeout=timeout, settings=settings
        ) as member,
        open_block_nursery() as nursery,
    ):
        assert isinstance(member.keeper, LogKeeper)
        copy = member.keeper.copy
        replica = Replica[StateT](copy, progress, member.settings.codec)
        nursery.start_soon(_take_part, member, disk, copy, progress, name="replica")
        try:
            member.set_ready(False)  # This is for `wait_connected`, in the tests' kit.
            await replica.catch_up()
            member.set_ready(True)
            yield replica
        finally:
            progress.is_closed = True
            progress.changed()
            copy.requests.close()
        member.leave()
        # The task ends when the others know. With no majority to tell, there is no need to wait.
        is_running = progress.doorbell is not None
        nursery.cancel_scope.deadline = trio.current_time() + _LEAVING * is_running


async def _take_part(member: Member, disk: Disk, copy: Copy, progress: Progress) -> None:
    """Run each generation until this member has left, and stand aside while its disk is stuck."""
    while True:
        with disk.while_quick():
            try:
                async for generation in member:
                    async with generation as mesh:
                        await _run_generation(generation, mesh, copy, progress)
            except CollectiveErrorGroup as error:
                note = f"this member's directory is {copy.log.directory.path}"
                if copy.log.record.is_restored:
                    note += ", which was recovered: start all the other voters, with empty ones"
                error.add_note(note)
                raise
            return
        logger.warning(
            "a write to %s has taken more than %g s, which is Settings.liveness; the other members "
            "go on without this one until it ends",
            copy.log.directory.log_file,
            member.settings.liveness,
        )
        with member.aside():
            await disk.run(lambda: None)


async def _run_generation(
    generation: Generation, mesh: Mesh, copy: Copy, progress: Progress
) -> None:
    doorbell = Doorbell(mesh, copy.requests)
    try:
        await copy.apply_through(copy.log.position)
        if copy.machine.errors and progress.generation is None:
            # Its submitter may be gone, and with new code it may even have been acknowledged.
            error = next(iter(copy.machine.errors.values()))
            logger.warning(
                "`apply` raised for one of the log's last commands: %s", printable(repr(error))
            )
        progress.generation, progress.rank, progress.doorbell = generation, mesh.rank, doorbell
        async with open_block_nursery() as nursery:
            nursery.start_soon(doorbell.wake_for_stop)
            await make_rounds(copy, mesh.world, doorbell, progress.changed)
            nursery.cancel_scope.cancel()
    finally:
        progress.doorbell = None
        progress.changed()


async def _store_settled(log: Log, progress: Progress) -> None:
    """Otherwise new code that raises for the log's last command could undo it, however old."""
    with contextlib.suppress(trio.ClosedResourceError):
        while True:
            await progress.until(lambda: not log.is_current)
            await trio.sleep(_SETTLED_DELAY)
            if not log.is_current:
                await log.write()


def _as_path(directory: str | os.PathLike[str]) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory must be a path, not {directory!r}")
    if not os.fspath(directory).strip():
        raise ValueError("directory is empty; give the path where this member keeps its copy")
    # It is absolute, since the program may change its working directory.
    return Path(os.path.expanduser(directory)).absolute()
