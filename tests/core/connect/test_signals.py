"""Ctrl-C and SIGPIPE while connecting, on the kernel's sockets."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest
import trio

from trio_collective import CollectiveErrorGroup, Listener, Settings, join_mesh, open_mesh
from trio_collective._core.engine.interrupts import protected_context

from .support import reserved

SETTINGS = Settings(secret="hush")


@protected_context
async def by_listener(address, rank, size, **options):
    host, _, port = address.rpartition(":")
    listener = await Listener.bind(host, int(port) * (rank == 0))
    async with open_mesh(rank, listener, [address] * size, **options) as mesh:
        yield mesh


def by_rendezvous(address, rank, size, **options):
    return join_mesh(address, rank=rank, size=size, **options)


@contextlib.contextmanager
def other_ranks(opener, address, ranks, size):
    """They run on a thread of their own, which Ctrl-C does not reach."""
    started, control = threading.Event(), []

    async def stay(rank):
        with contextlib.suppress(CollectiveErrorGroup):
            async with opener(address, rank, size, settings=SETTINGS):
                await trio.sleep_forever()

    async def main():
        async with trio.open_nursery() as nursery:
            control.extend([trio.lowlevel.current_trio_token(), nursery.cancel_scope])
            for rank in ranks:
                nursery.start_soon(stay, rank)
            started.set()
            await trio.sleep_forever()

    thread = threading.Thread(target=trio.run, args=(main,))
    thread.start()
    started.wait()
    try:
        yield
    finally:
        control[0].run_sync_soon(control[1].cancel)
        thread.join()


def join_with_ctrl_c_at(step, opener, address, rank, size):
    """Return whether joining ran that many lines of Python, trio's own included."""
    steps, interrupted = itertools.count(), []

    def trace(frame, event, _):
        if event == "line" and next(steps) == step:
            interrupted.append(True)
            sys.settrace(None)
            # As the interpreter does, so that trio sees the frame that was interrupted.
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace

    async def main():
        opening = opener(address, rank, size, settings=SETTINGS)
        sys.settrace(trace)
        async with opening:
            sys.settrace(None)
            await trio.lowlevel.checkpoint()
            raise SystemExit

    earlier = sys.gettrace()
    try:
        with pytest.raises((KeyboardInterrupt, SystemExit, BaseExceptionGroup)) as caught:
            trio.run(main)
    finally:
        sys.settrace(earlier)
    assert caught.type is (KeyboardInterrupt if interrupted else SystemExit)
    return bool(interrupted)


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in Linux's /proc")
@pytest.mark.parametrize(
    ("opener", "rank", "size"),
    [*((by_rendezvous, rank, 3) for rank in range(3)), (by_listener, 0, 2), (by_listener, 1, 2)],
)
def test_ctrl_c_at_any_moment_of_joining_is_a_keyboard_interrupt_that_leaves_nothing(
    opener, rank, size, request
):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    # The collector must not close what was left open.
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    # Set the variable to 1 to try every line.
    stride = int(os.environ.get("CTRL_C_STRIDE", 499))
    with reserved() as address:
        before = os.listdir("/proc/self/fd")
        for step in itertools.count(0, stride):
            with other_ranks(opener, address, set(range(size)) - {rank}, size):
                interrupted = join_with_ctrl_c_at(step, opener, address, rank, size)
            assert os.listdir("/proc/self/fd") == before, step
            if not interrupted:
                break
    assert step > 2000


WRITE_TO_A_CLOSED_SOCKET = """
import signal, ssl, trio
from trio_collective import CollectiveErrorGroup, causes, wrap_streams

async def main(encrypted):
    near, far = trio.socket.socketpair()
    far.close()
    stream = trio.SocketStream(near)
    if encrypted:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        stream = trio.SSLStream(stream, context, server_hostname="rank0")
    try:
        async with wrap_streams(1, {0: stream}):
            pass
    except CollectiveErrorGroup as error:
        print(type(*causes(error)).__name__)

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
trio.run(main, False)
trio.run(main, True)
"""


def test_a_handshake_with_a_closed_peer_raises_no_sigpipe():
    command = [sys.executable, "-c", WRITE_TO_A_CLOSED_SOCKET]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "PeerClosed\n" * 2)
