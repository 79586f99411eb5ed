"""`open_replica`: its directory, and the task that takes part in one generation after another."""

import os
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Any, Final

import trio

from .._core import CollectiveErrorGroup, Mesh, Settings, open_block_nursery, protected_context
from .._team import Generation, Member, open_member
from .copy import Copy, logger
from .disk import Disk, is_simulated
from .doorbell import Doorbell
from .handover import LogKeeper
from .log import Log
from .machine import Machine
from .replica import Progress, Replica, StateT, check_plain_function
from .rounds import make_rounds
from .store import Contents, Store

#: Seconds for which a member that leaves waits for the others to end the generation with it.
_LEAVING: Final = 5.0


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
    timeout: float = 300,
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
    files = _Files(_as_directory(directory), name, state, apply)
    async with (
        open_member(
            address, voters, files.open, name=name, bind=bind, timeout=timeout, settings=settings
        ) as member,
        open_block_nursery() as nursery,
    ):
        progress, copy = Progress(), files.copy
        replica = Replica[StateT](copy, progress, member.settings.codec)
        nursery.start_soon(_take_part, member, files.disk, copy, progress, name="replica")
        try:
            await replica.catch_up()
            yield replica
        finally:
            progress.is_closed = True
            progress.changed()
            copy.requests.close()
        member.leave()
        # The task ends when the others know. With no majority to tell, there is no need to wait.
        is_running = progress.doorbell is not None
        nursery.cancel_scope.deadline = trio.current_time() + _LEAVING * is_running


class _Files:
    """Opens the directory, once the team has checked the arguments on which that depends."""

    def __init__(self, directory: Path, name: str, state: Any, apply: Callable[..., Any]) -> None:
        self._directory, self._name, self._state, self._apply = directory, name, state, apply
        self.disk: Disk
        self.copy: Copy

    @protected_context
    async def open(
        self, address: str, voters: tuple[str, ...], settings: Settings
    ) -> AsyncIterator[LogKeeper]:
        machine = Machine(self._state, self._apply, settings.codec)
        machine.restore(machine.snapshot(), "state=")  # Refuses a bad state, and copies a good one.
        owner = {"address": address, "voters": sorted(voters), "name": self._name}
        self.disk = disk = Disk(settings.liveness)
        store = Store(self._directory, flush=not is_simulated())
        async with open_block_nursery() as nursery:
            nursery.start_soon(disk.serve, store.close)
            found: list[Contents] = []
            await disk.run(lambda: found.append(store.open()))
            log = Log(store, disk.run, found.pop(), owner)
            self.copy = Copy(log, machine, settings.max_payload)
            await self.copy.load()
            yield LogKeeper(self.copy)
            # Upgraded code then starts from this state, and replays no old command.
            await self.copy.save()
            await disk.run(store.close)
            nursery.cancel_scope.cancel()


async def _take_part(member: Member, disk: Disk, copy: Copy, progress: Progress) -> None:
    """Run each generation until this member has left, and stand aside while its disk is stuck."""
    while True:
        with trio.CancelScope() as disk.while_quick:
            try:
                async for generation in member:
                    async with generation as mesh:
                        await _run_generation(generation, mesh, copy, progress)
            except CollectiveErrorGroup as error:
                error.add_note(f"this member's directory is {copy.log.path.parent}")
                raise
            return
        logger.warning(
            "a write to %s has taken more than %g s, which is Settings.liveness; the other members "
            "go on without this one until it ends",
            copy.log.path,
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
        progress.generation, progress.rank, progress.doorbell = generation, mesh.rank, doorbell
        async with open_block_nursery() as nursery:
            nursery.start_soon(doorbell.wake_for_stop)
            await make_rounds(copy, mesh.world, doorbell, progress.changed)
            nursery.cancel_scope.cancel()
    finally:
        progress.doorbell = None
        progress.changed()


def _as_directory(directory: str | os.PathLike[str]) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory must be a path, not {directory!r}")
    if not os.fspath(directory).strip():
        raise ValueError("directory is empty; give the path where this member keeps its copy")
    # It is absolute, since the program may change its working directory.
    return Path(os.path.expanduser(directory)).absolute()
