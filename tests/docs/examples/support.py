"""Running an example as real processes, each of which a test can signal and restart."""

import contextlib
import os
import random
import socket
import sys

from trio_collective.testing import simulated

from ...cli.support import finish, read_until, started


class Processes:
    def __init__(self, stack, command, size, port):
        self._stack, self._command, self._size, self._port = stack, command, size, port
        self.ranks = {}

    def start(self, *ranks):
        for rank in ranks:
            variables = {
                "TRIO_COLLECTIVE_RANK": str(rank),
                "TRIO_COLLECTIVE_SIZE": str(self._size),
                "TRIO_COLLECTIVE_RENDEZVOUS": f"127.0.0.1:{self._port}",
            }
            self.ranks[rank] = self._stack.enter_context(started(self._command, variables))

    def wait_for(self, rank, text):
        """Read a rank's log up to `text`."""
        return read_until(self.ranks[rank].stderr.fileno(), text.encode())

    def kill(self, rank):
        self.ranks[rank].kill()
        self.ranks[rank].wait()

    def last_logs(self):
        """Wait for every rank to exit with 0, and return what is unread of their logs."""
        results = [finish(self.ranks[rank]) for rank in range(self._size)]
        logs = [result.stderr for result in results]
        assert [result.returncode for result in results] == [0] * self._size, logs
        return logs


@contextlib.contextmanager
def processes(example, size, *arguments):
    command = [sys.executable, "-W", "error", example.__file__, *arguments]
    with socket.socket() as reservation, contextlib.ExitStack() as stack:
        # Bound but not listening: Linux lets rank 0 have the port, and gives it to nobody else.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        group = Processes(stack, command, size, reservation.getsockname()[1])
        group.start(*range(size))
        yield group


def for_each_seed(seeds, scenario, *args):
    """Run `scenario(luck, *args)` under `simulated`, with the test's own luck seeded alike."""
    replayed = os.environ.get("TRIO_COLLECTIVE_SEED")
    return [
        simulated([seed])(scenario, random.Random(seed), *args)
        for seed in ([int(replayed)] if replayed else seeds)
    ]
