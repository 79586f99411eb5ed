"""One member's copy: its log, the state that the log gives, and who waits for that state."""

import contextlib
import logging
from collections.abc import Callable
from typing import Final

import trio

from .log import Log
from .machine import Machine, Snapshot
from .requests import Requests

logger: Final = logging.getLogger("trio_collective")


class Copy:
    def __init__(
        self, log: Log, machine: Machine, max_payload: int, changed: Callable[[], None]
    ) -> None:
        self.log, self.machine, self.max_payload = log, machine, max_payload
        self.requests, self._changed = Requests(log.token), changed
        #: The least `max_payload` of any member of the generation.
        self.common_payload = max_payload
        #: What the user reads. It is the machine's state, except while the machine has gone back to
        #: another member's older snapshot, and is on its way to where it was.
        self.state, self._shown_position = machine.state, machine.position

    async def load(self) -> None:
        """Bring the state as far as the directory is known to be settled."""
        if self.log.snapshot is not None:
            self.machine.restore(self.log.snapshot, str(self.log.directory.log_file))
            self._show()
            await self.apply_through(self.log.settled)

    async def save(self) -> None:
        """Take a snapshot, if the state is settled and has moved since the last."""
        if self.log.base < self.machine.position <= self.log.settled and not self.machine.errors:
            await self.log.write(snapshot=self.machine.snapshot())

    def apply(self, entry: bytes) -> None:
        """Apply the next entry, which must be committed."""
        self.requests.note_applied(self.machine.apply(entry, self.requests.token))
        self._show()

    async def apply_through(self, position: int) -> None:
        """Apply committed entries. If a command of a settled one raises, so does this."""
        start = self.machine.position
        for entry in self.log.entries_after(start)[: position - start]:
            self._check_settled()
            await trio.lowlevel.checkpoint()
            self.apply(entry)
        self._check_settled()

    def take(self, snapshot: Snapshot) -> None:
        """Replace the state by another member's."""
        machine, stored = self.machine, self.log.snapshot
        if machine.errors and stored is not None and stored.lineage == snapshot.lineage:
            raise self.own_error(min(machine.errors))  # For the others, nothing has raised.
        agrees = machine.lineage == snapshot.lineage
        if not agrees and machine.position == snapshot.position > 0:
            logger.warning(
                "the other members went on after `apply` had raised for different commands than "
                "it did here, so the state in %s is replaced by theirs",
                self.log.directory.path,
            )
        machine.restore(snapshot, "the team's snapshot")
        self.requests.note_snapshot(machine.serials, outcomes_stand=agrees)
        self._show()

    def own_error(self, index: int) -> Exception:
        """What this command of the last entry raised, as the error that ends this member."""
        error = self.machine.errors[index]
        with contextlib.suppress(AttributeError):  # A frozen exception takes no note.
            error.add_note(
                "This command had another outcome on another member, or in an earlier run, so this "
                f"member ends. Keep {self.log.directory.path}, and start the member again with "
                "code that can apply the command."
            )
        return error

    def _show(self) -> None:
        if self.machine.position >= self._shown_position:
            self.state, self._shown_position = self.machine.state, self.machine.position
            self._changed()

    def _check_settled(self) -> None:
        if self.machine.errors and self.machine.position <= self.log.settled:
            raise self.own_error(min(self.machine.errors))
