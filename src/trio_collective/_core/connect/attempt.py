"""One rank's attempt to form a mesh: its connections, its deadline, and how they fail it."""

import os
import sys
from collections.abc import Iterable

import trio

from ..engine.engine import Engine
from ..errors import ConnectTimeout, TransportError, name_rank
from ..wire.hello import Hello
from .connector import Connector, out_of_descriptors
from .credentials import Credentials


class Attempt(Connector):
    """A connector whose disputes and socket errors fail the engine."""

    def __init__(
        self, engine: Engine, credentials: Credentials, timeout: float, identity: str = ""
    ) -> None:
        super().__init__(credentials, engine.settings.liveness, engine.size)
        self.engine = engine
        self.deadline = trio.current_time() + timeout
        #: Tells this mesh from an earlier one at the same addresses. `open_mesh` has none.
        self.identity = identity
        self.on_dispute, self.on_os_error = engine.fail, self.fail_for

    def hello(self) -> Hello:
        return self.engine.hello(self.identity)

    def name(self, rank: int) -> str:
        """A rank as messages call it. A group of torch's goes by global ranks."""
        return f"rank {self.engine.names.number(rank)}"

    def claimant(self, hello: Hello) -> str:
        """The sender of a hello, with its host and process id."""
        number = self.engine.names.number(hello.rank)
        return name_rank(number, {number: (hello.host, hello.pid)} if hello.host else {})

    def timed_out(self, missing: Iterable[int]) -> ConnectTimeout:
        return ConnectTimeout(tuple(sorted(missing)), tuple(dict.fromkeys(self.notes.values())))

    def fail_for(self, error: OSError) -> None:
        reason = error.strerror or str(error)
        if sys.platform != "win32" and out_of_descriptors(error):
            # Not the resource module, since importing it would take a descriptor.
            limit = os.sysconf("SC_OPEN_MAX")
            reason = (
                f"{self.name(self.engine.rank)} ran out of file descriptors ({reason}): the "
                f"limit, RLIMIT_NOFILE, is {limit}, and a mesh of {self.engine.size} needs one for "
                "each rank; raise it with `ulimit -n`"
            )
        cause = TransportError(reason)
        cause.__cause__ = error
        self.engine.fail(cause)
