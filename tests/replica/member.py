"""A member under load, for test_processes.py: `DIRECTORY JOURNAL PADDING ADDRESS VOTER...`.

It appends each call's start and end to the journal. SIGTERM makes it leave, and SIGUSR1 makes it
stop its clients, and print its state.
"""

import itertools
import json
import os
import signal
import sys
import time
import zlib

import trio

from trio_collective import ResultLost, Settings, open_replica

from . import history


def digest(state):
    return len(state), zlib.crc32(" ".join(state).encode())


def apply(state, command):
    return history.apply(state, command[0])


async def main(directory, journal, padding, address, *voters):
    def note(*event):
        os.write(file, json.dumps([time.monotonic_ns(), *event]).encode() + b"\n")

    async def client():
        for number in numbers:
            note(name := f"{'bad' if number % 50 == 49 else 'a'}-{os.getpid()}-{number}.")
            try:
                note(name, await replica.submit((name, bytes(int(padding)))))
            except (history.Refused, ResultLost) as error:
                note(name, type(error).__name__)
            note(name := f"read-{name}")
            await replica.catch_up()
            note(name, digest(replica.state))
            await trio.sleep(0.005)

    file, numbers = os.open(journal, os.O_WRONLY | os.O_APPEND), itertools.count()
    options = {"state": [], "apply": apply, "settings": Settings(liveness=3)}
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGUSR1) as signals:
        async with open_replica(address, voters, directory, **options) as replica:
            async with trio.open_nursery() as clients:
                for _ in range(3):
                    clients.start_soon(client)
                number = await anext(signals)
                clients.cancel_scope.cancel()
            while number == signal.SIGUSR1:
                await replica.catch_up()
                print(json.dumps(replica.state), flush=True)
                number = await anext(signals)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
