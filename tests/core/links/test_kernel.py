"""What is asked of a system on which the tests do not run."""

import socket
from types import SimpleNamespace

import trio

from trio_collective._core.links import kernel, streams


async def test_on_macos_a_guarded_socket_asks_for_no_sigpipe(monkeypatch):
    asked = []
    monkeypatch.setattr(kernel, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(kernel, "try_option", lambda _, *option: asked.append(option))
    ours, theirs = trio.socket.socketpair()
    with ours, theirs:
        streams.guard(trio.SocketStream(ours), liveness=30)
    assert (socket.SOL_SOCKET, 0x1022, 1) in asked
