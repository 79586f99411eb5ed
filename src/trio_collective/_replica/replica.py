"""What the user holds."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar, final

import attrs
import trio

from .._codecs import Codec
from .._team import Generation
from .copy import Copy
from .doorbell import Doorbell
from .requests import MAX_BYTES
from .rounds import HEADROOM

StateT = TypeVar("StateT")


@attrs.define(eq=False)
class Progress:
    """What the member's task tells the user's tasks."""

    generation: Generation | None = None
    #: The running generation's doorbell, or None between generations.
    doorbell: Doorbell | None = None
    rank: int = 0
    is_closed: bool = False
    _sleepers: trio.lowlevel.ParkingLot = attrs.field(factory=trio.lowlevel.ParkingLot, init=False)

    def changed(self) -> None:
        self._sleepers.unpark_all()

    def ask_for_round(self) -> None:
        if self.doorbell is not None:
            self.doorbell.wake()

    def check_open(self) -> None:
        if self.is_closed:
            raise trio.ClosedResourceError("this replica's block has ended")

    async def until(self, predicate: Callable[[], object]) -> None:
        self.check_open()
        while not predicate():
            await self._sleepers.park()
            self.check_open()


@final
class Replica(Generic[StateT]):
    """One member's view of a replicated state. Get one from `open_replica`.

    Any number of tasks may use it at once. Once its block has ended, every call raises
    `trio.ClosedResourceError`, and so does any that was still waiting.
    """

    def __init__(self, copy: Copy, progress: Progress, codec: Codec) -> None:
        self._copy, self._progress, self._codec = copy, progress, codec
        self._max_command = min(MAX_BYTES, copy.max_payload - HEADROOM)
        self._waiting_for_room = trio.Lock()

    def __repr__(self) -> str:
        return f"<Replica in {self._copy.log.directory.path}>"

    @property
    def state(self) -> StateT:
        """This member's state, which may lag behind the others'. Only `apply` may change it.

        Read the attribute again after each `await`, since a snapshot replaces the whole object.
        """
        state: StateT = self._copy.state
        return state

    @property
    def generation(self) -> Generation:
        """The latest generation that this member was in.

        Its `number` never repeats within a team, also across restarts, so it can be a fencing
        token.
        """
        assert self._progress.generation is not None
        return self._progress.generation

    @property
    def is_leader(self) -> bool:
        """Whether this member is rank 0 of a generation that is running.

        A leader that is cut off believes in itself until it notices, so for a moment there can be
        two. They have different generation numbers.
        """
        return self._progress.doorbell is not None and self._progress.rank == 0

    async def submit(self, command: object) -> Any:
        """Apply `command` on every member, and return what `apply` returned here.

        This returns once every member of the generation has stored and applied the command. The
        command is applied exactly once, whatever fails meanwhile. If this call is cancelled, or
        the block ends first, it is applied at most once. Without a majority this waits. It also
        waits, before it encodes the command, while 16 MiB of this member's commands are waiting.

        Raises:
            Exception: Whatever `apply` raised, if it raised that on every member.
            ResultLost: The command was applied while this member was cut off.
            TypeError: The codec refuses the command. Nothing has happened.
            ValueError: It takes more than 16 MiB, or `Settings.max_payload`. Nothing has happened.
        """
        requests, progress = self._copy.requests, self._progress
        await trio.lowlevel.checkpoint_if_cancelled()
        progress.check_open()
        if requests.is_full or self._waiting_for_room.locked():
            async with self._waiting_for_room:
                await progress.until(lambda: not requests.is_full)
        encoded = bytes(self._codec.encode(command))
        if len(encoded) > self._max_command:
            raise ValueError(
                f"a command may take {self._max_command:,} bytes, and this one takes "
                f"{len(encoded):,}; keep large data elsewhere, and submit a reference to it"
            )
        submission = requests.add(encoded)
        del encoded
        try:
            progress.ask_for_round()
            await submission.done.wait()
        except BaseException:
            was_full = requests.is_full
            requests.remove(submission)
            if was_full:
                progress.changed()
            raise
        assert submission.outcome is not None
        if submission.outcome.error is not None:
            raise submission.outcome.error
        return submission.outcome.value

    async def catch_up(self) -> None:
        """Wait until `state` has every command that was acknowledged anywhere before this call.

        It takes two rounds of messages, and writes nothing to disk. A member that is cut off
        waits. It is safe to cancel.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        requests = self._copy.requests
        requests.reads_asked = number = requests.reads_asked + 1
        self._progress.ask_for_round()
        await self._progress.until(lambda: requests.reads_confirmed >= number)

    async def wait_until(self, predicate: Callable[[], object]) -> None:
        """Wait until `predicate()` is true. It is called again after each change.

        A change is one of the state or of the membership. Several may come between two calls, so
        a condition that holds only for a moment can be missed. It is safe to cancel.

        Raises:
            TypeError: `predicate` is no plain function.
        """
        check_plain_function(predicate, "predicate")
        await trio.lowlevel.checkpoint()
        await self._progress.until(predicate)


def check_plain_function(function: object, what: str) -> None:
    # Calling any of these would run none of its body, and give a value that counts as true.
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if not callable(function) or any(is_kind(function) for is_kind in lazy):
        raise TypeError(f"{what} must be a plain function, with no async or yield: {function!r}")
