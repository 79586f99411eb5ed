"""The hosts' disks: real folders, on which a replica's writes take virtual time."""

import random
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import trio

# Each half of a write takes this many seconds. It is never none, so that a rank which has crashed
# lets go of its files before its next start opens them.
_SHORTEST, _LONGEST = 0.0001, 0.002


class Disks:
    def __init__(self, seed: int, cleanup: ExitStack) -> None:
        self._luck = random.Random(f"disks {seed}")
        self._cleanup = cleanup
        self._folders: dict[int, Path] = {}

    def folder(self, rank: int) -> Path:
        if rank not in self._folders:
            made = tempfile.TemporaryDirectory(prefix=f"rank{rank}-")
            self._folders[rank] = Path(self._cleanup.enter_context(made))
        return self._folders[rank]

    async def run(self, write: Callable[[], None]) -> None:
        """A crash in the first pause loses the write. One in the second keeps it, unconfirmed."""
        await trio.sleep(self._luck.uniform(_SHORTEST, _LONGEST))
        write()
        await trio.sleep(self._luck.uniform(_SHORTEST, _LONGEST))
