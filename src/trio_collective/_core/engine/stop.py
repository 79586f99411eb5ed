"""The request, by any rank, that every rank stop.

A request only sets a flag and wakes whoever waits for it. It is up to the program, or to `ticks`,
to find a point at which all the ranks can stop together.
"""

import contextlib
from collections.abc import Callable

import trio
from trio.lowlevel import enable_ki_protection

from ..tag import STOP, Tag
from .state import Phase, State
from .waits import SimpleWait, Waits


class StopRequest:
    """`request` may come from any thread or signal handler; all else runs in the event loop."""

    def __init__(self, state: State, waits: Waits, tell_peers: Callable[[], None]) -> None:
        self._state, self._waits, self._tell_peers = state, waits, tell_peers
        self._token = trio.lowlevel.current_trio_token()
        self.requested = self._known_to_all = False

    def request(self) -> None:
        self.requested = True
        if self._state.phase is Phase.DISOWNED:
            return
        # A signal handler may have interrupted the engine in the middle of writing a frame. The
        # engine's code is protected from Ctrl-C, and so is such a handler, which gives it away.
        if (
            trio.lowlevel.in_trio_task()
            and trio.lowlevel.current_trio_token() is self._token
            and not trio.lowlevel.currently_ki_protected()
        ):
            self.pass_on()
        else:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.pass_on, idempotent=True)

    @enable_ki_protection
    def pass_on(self) -> None:
        """Tell the peers that this rank has requested a stop, unless they already know of one."""
        # This also runs while this rank waits at the end of its block, since the others may be
        # waiting for that very stop.
        if self.requested and not self._known_to_all:
            self.heard()
            if not self._state.decided.is_set():
                self._tell_peers()

    def heard(self) -> None:
        self.requested = self._known_to_all = True
        self._waits.wake_all()

    @enable_ki_protection
    async def wait(self) -> None:
        state = self._state
        if state.halted:
            await state.refuse()
        await trio.lowlevel.checkpoint_if_cancelled()
        wait = SimpleWait(Tag(STOP, 0, 0), list, self._waits.now(), quiet=True)
        with self._waits.during(wait):
            while not self.requested:
                await wait.sleep()
                if state.closed:
                    await state.evict()
        await trio.lowlevel.cancel_shielded_checkpoint()
