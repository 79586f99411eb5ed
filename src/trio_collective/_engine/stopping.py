"""Waiting for any rank to request a stop."""

from trio.lowlevel import cancel_shielded_checkpoint, enable_ki_protection

from .._tag import STOP, Tag
from .core import Engine
from .waiting import Wait


class _StopWait(Wait):
    @property
    def tag(self) -> Tag:
        return Tag(STOP, 0, 0)

    def awaited(self) -> list[int]:
        return []


@enable_ki_protection
async def wait_stop_requested(engine: Engine) -> None:
    await engine.start_call()
    wait = _StopWait(quiet=True)
    engine.other_waits[wait] = None
    try:
        while not engine.stop_requested:
            await wait.sleep()
            if engine.closed:
                await engine.evict()
    finally:
        del engine.other_waits[wait]
    await cancel_shielded_checkpoint()
