"""What this member's tasks are waiting for: commands to be applied, and reads to be confirmed."""

from typing import Final

import attrs
import trio

from .machine import Result, pack_command

#: The most bytes of one encoded command, and roughly of all that a member holds or sends at once.
MAX_BYTES: Final = 16 * 2**20
#: What a waiting command costs in memory beside its bytes, so that tiny ones are bounded too.
_OVERHEAD: Final = 256


class ResultLost(Exception):
    """The command was applied, but what `apply` returned or raised is not known here.

    `Replica.submit` raises this when its member was cut off, and then received the command's
    effect as part of a snapshot. Do not submit the command again.
    """


@attrs.define(eq=False)
class Submission:
    serial: int
    packed: bytes
    #: Set when the command is applied here. It may still change, until `done` is set.
    outcome: Result | None = None
    done: trio.Event = attrs.Factory(trio.Event)


class Requests:
    """Callers add to this, and the rounds take from it. It outlasts every generation."""

    def __init__(self, token: int) -> None:
        #: What marks this directory's commands in the log.
        self.token = token
        self._serial = self._bytes = 0
        #: By serial, which is also the order in which they enter the log.
        self.submissions: dict[int, Submission] = {}
        #: Calls of `catch_up` are numbered from 1, and are confirmed in order.
        self.reads_asked = self.reads_confirmed = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= MAX_BYTES

    @property
    def need_a_round(self) -> bool:
        return bool(self.submissions) or self.reads_asked > self.reads_confirmed

    def add(self, encoded: bytes) -> Submission:
        """Queue a command. This member must have finished a round since it started."""
        self._serial = serial = self._serial + 1
        self.submissions[serial] = new = Submission(
            serial, pack_command(self.token, serial, encoded)
        )
        self._bytes += len(new.packed) + _OVERHEAD
        return new

    def remove(self, submission: Submission) -> None:
        """It is never sent again. It may be in the log already."""
        if self.submissions.pop(submission.serial, None) is not None:
            self._bytes -= len(submission.packed) + _OVERHEAD

    def unapplied(self, limit: int) -> bytes:
        """The oldest commands that are not yet applied, as many as fit, and at least one."""
        chosen: list[bytes] = []
        for submission in self.submissions.values():
            if submission.outcome is None:
                if (limit := limit - len(submission.packed)) < 0 and chosen:
                    break
                chosen.append(submission.packed)
        return b"".join(chosen)

    def note_applied(self, outcomes: dict[int, Result]) -> None:
        for serial, outcome in outcomes.items():
            if serial in self.submissions:
                self.submissions[serial].outcome = outcome

    def note_snapshot(self, serials: dict[int, int], *, outcomes_stand: bool) -> None:
        """The state was replaced by a snapshot, which has the commands up to these serials."""
        for serial, submission in self.submissions.items():
            if serial > serials.get(self.token, 0):
                submission.outcome = None
            elif submission.outcome is None or not outcomes_stand:
                lost = ResultLost("the command was applied while this member was cut off")
                submission.outcome = Result(error=lost)

    def acknowledge(self, serials: dict[int, int]) -> None:
        """Every member has applied the whole log, which has the commands up to these serials."""
        # A restarted member goes on from where its directory's last process stopped.
        self._serial = max(self._serial, serials.get(self.token, 0))
        for submission in [one for one in self.submissions.values() if one.outcome is not None]:
            self.remove(submission)
            submission.done.set()

    def close(self) -> None:
        """End every wait for a command, whose fate is not known."""
        for submission in self.submissions.values():
            closed = trio.ClosedResourceError(
                "the replica's block ended while this command waited; it may yet be applied"
            )
            submission.outcome = Result(error=closed)
        self.acknowledge({})
