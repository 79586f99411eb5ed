"""Signals, `fork` and the interpreter's exit, which need a process of their own.

Rank 0 is that process, and rank 1 is this one.
"""

import subprocess
import sys
import textwrap

import pytest

from trio_collective import CollectiveErrorGroup, PeerClosed, PeerFailed, Reduce, blocking

from ..cli.support import finish, linux_only, read_lines, started
from ..core.transports import cause
from .transports import until_failure

pytestmark = linux_only

PRELUDE = """
import asyncio, os, signal, sys, threading, time
import trio
from trio_collective import *
from trio_collective import blocking

listener = blocking.Listener.bind("127.0.0.1")
print(listener.address, flush=True)
arguments = 0, listener, [listener.address, input()]

class Alarm(Exception):
    pass

def ring(*_):
    raise Alarm

signal.signal(signal.SIGALRM, ring)

def signal_once(condition, number):
    def watch():
        while not condition():
            time.sleep(0.001)
        os.kill(os.getpid(), number)
    threading.Thread(target=watch).start()

def signal_once_waiting(mesh, number):
    signal_once(lambda: mesh.statistics().waits, number)
"""


def against(source, body):
    """Run `source` as rank 0 and `body` here as rank 1. Return that process's result and ours."""
    ignored = "ignore:This process:DeprecationWarning"  # from 3.12, for a fork beside threads
    command = (
        sys.executable,
        "-W",
        "error",
        "-W",
        ignored,
        "-c",
        PRELUDE + textwrap.dedent(source),
    )
    with started(command, stdin=subprocess.PIPE) as process:
        listener = blocking.Listener.bind("127.0.0.1")
        [address] = read_lines(process, 1)
        print(listener.address, file=process.stdin, flush=True)
        try:
            mesh = blocking.open_mesh(1, listener, [address, listener.address], timeout=60)
            with mesh, mesh.timeout(60):
                outcome = body(mesh)
        except CollectiveErrorGroup as failure:
            outcome = failure
        return finish(process, 60), outcome


def printed(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


@pytest.mark.parametrize("where", ["mesh.world.barrier()", "pass"], ids=["a call", "the end"])
def test_ctrl_c_leaves_the_block_as_itself_and_the_peer_is_told(where):
    source = f"""
        try:
            with blocking.open_mesh(*arguments) as mesh:
                signal_once_waiting(mesh, signal.SIGINT)
                {where}
        except KeyboardInterrupt:
            print("interrupted", sum(t.name == "trio-collective" for t in threading.enumerate()))
    """
    result, outcome = against(source, until_failure)
    assert printed(result) == ["interrupted", "0"]
    assert cause(outcome, PeerFailed).rank == 0


def test_a_handler_that_raises_withdraws_an_idle_call_and_abandons_one_that_has_begun():
    source = """
        other = blocking.Listener.bind("127.0.0.1")
        try:
            signal_once(lambda: other._is_handed_over, signal.SIGALRM)
            blocking.open_mesh(0, other, [other.address, "127.0.0.1:1"])
        except Alarm:
            print("not-joined")

        mesh = blocking.open_mesh(*arguments)
        for call in (lambda: mesh.world.broadcast(root=1), mesh.world.barrier):
            try:
                signal_once_waiting(mesh, signal.SIGALRM)
                call()
            except Alarm:
                print(mesh.failure and type(causes(mesh.failure)[0]).__name__)
            if mesh.failure is None:
                mesh.request_stop()
                print(call().decode())
        try:
            mesh.close()
        except CollectiveErrorGroup as failure:
            print(*causes(failure)[0].culprits)
    """

    def body(mesh):
        mesh.wait_stop_requested()
        mesh.world.broadcast(b"next", root=1)
        until_failure(mesh)

    result, outcome = against(source, body)
    assert printed(result) == ["not-joined", "None", "next", "Abandoned", "1"]
    assert outcome.exceptions[0].culprits == (1,)


def test_a_handler_that_raises_just_after_a_call_completes_loses_nothing_in_silence():
    source = """
        class Ringing:
            "Has the handler run once a frame has been taken, and lets the call end only then."
            armed, rung = True, threading.Event()

            def encode(self, value):
                return value

            def decode(self, payload):
                if self.armed:
                    self.armed = False
                    self.rung.clear()
                    os.kill(os.getpid(), signal.SIGALRM)
                    self.rung.wait()
                return payload.decode()

        signal.signal(signal.SIGALRM, lambda *_: (Ringing.rung.set(), ring()))
        mesh = blocking.open_mesh(*arguments)
        box, group = mesh.mailbox("box", codec=Ringing()), mesh.group(1, [1, 0], codec=Ringing())
        for call in (box.receive, box.receive, box.receive, *[group.broadcast_object] * 2):
            try:
                print(call().value)
            except (Alarm, CollectiveErrorGroup) as error:
                print(type(error).__name__)
    """

    class Raw:
        encode = decode = staticmethod(bytes)

    def body(mesh):
        for word in (b"first", b"second"):
            mesh.mailbox("box", codec=Raw()).send(word, to=0)
            mesh.group(1, [1, 0], codec=Raw()).broadcast_object(word)
        until_failure(mesh)

    result, outcome = against(source, body)
    assert printed(result) == ["Alarm", "first", "second", "Alarm", "CollectiveErrorGroup"]
    assert cause(outcome, PeerFailed).type_name == "Alarm"


def test_a_storm_of_raising_handlers_loses_and_repeats_no_mail():
    source = """
        import gc, random
        luck, got, armed = random.Random(0), [], False
        # A handler may run inside a finaliser, where Python prints its exception and drops it.
        gc.disable()

        def ring_if_armed(*_):
            if armed:
                raise Alarm

        signal.signal(signal.SIGALRM, ring_if_armed)
        with blocking.open_mesh(*arguments) as mesh:
            # The window follows the length of a call, so that any machine completes some.
            box, interruptions, window = mesh.mailbox("box"), 0, 3e-4
            while len(got) < 500:
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, 1e-6 + luck.uniform(0, window))
                    message = box.receive()
                    armed = False
                    got.append(message.value)
                    window /= 1.5
                except Alarm:
                    armed, interruptions = False, interruptions + 1
                    window = min(window * 1.1, 1)
                signal.setitimer(signal.ITIMER_REAL, 0)
        print(got == list(range(500)), interruptions > 0)
    """
    result, _ = against(source, lambda m: [m.mailbox("box").send(n, to=0) for n in range(500)])
    assert printed(result) == ["True", "True"]


def test_a_periodic_signal_puts_off_no_timeout():
    source = """
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        with blocking.open_mesh(*arguments) as mesh:
            def direct(seconds):
                with mesh.timeout(seconds):
                    mesh.wait_stop_requested()

            for wait in (direct, mesh.submit(mesh.wait_stop_requested).result):
                try:
                    wait(0.2)
                except TimeoutError:
                    print("timed-out")
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert printed(against(source, id)[0]) == ["timed-out"] * 2


def test_two_signals_that_come_together_leave_no_call_behind():
    source = """
        both = signal.SIGUSR1, signal.SIGUSR2

        def send_both():
            while not mesh.statistics().waits:
                time.sleep(0.001)
            signal.pthread_sigmask(signal.SIG_BLOCK, both)
            for number in both:
                signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, both)

        for number in both:
            signal.signal(number, ring)
        with blocking.open_mesh(*arguments) as mesh:
            box = mesh.mailbox("box")
            threading.Thread(target=send_both).start()
            try:
                box.receive()
            except Alarm as second:
                print(type(second.__context__).__name__)
            mesh.request_stop()
            print(box.receive().value)
    """

    def body(mesh):
        mesh.wait_stop_requested()
        mesh.mailbox("box").send("kept", to=0)

    assert printed(against(source, body)[0]) == ["Alarm", "kept"]


def test_a_forked_child_cannot_use_or_harm_the_mesh_and_may_open_its_own():
    source = """
        with blocking.open_mesh(*arguments) as mesh:
            pending = mesh.submit(mesh.world.all_reduce, 1, Reduce.SUM)
            child = os.fork()
            if child == 0:
                for call in (mesh.world.barrier, pending.result, mesh.mailbox("box").receive):
                    try:
                        call()
                    except trio.ClosedResourceError as error:
                        print("forked" in str(error))
                with blocking.join_mesh(rank=0, size=1) as own:
                    print(own.world.all_reduce(5, Reduce.SUM))
                import gc; gc.collect()
                sys.exit(7)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            mesh.request_stop()
            print(pending.result())
    """

    def body(mesh):
        mesh.wait_stop_requested()
        return mesh.world.all_reduce(1, Reduce.SUM)

    result, outcome = against(source, body)
    assert (printed(result), outcome) == (["True"] * 3 + ["5", "7", "2"], 2)


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        ("pass", 0, "exited without closing"),
        ("raise KeyError('why')", 1, "KeyError: 'why'"),
    ],
)
def test_an_exit_without_closing_does_not_hang_and_tells_the_peer(ending, code, words):
    source = f"""
        mesh = blocking.open_mesh(*arguments)
        mesh.submit(mesh.world.barrier).add_done_callback(id)
        idle = mesh.submit(mesh.wait_stop_requested)
        threading.Thread(target=idle.exception, daemon=True).start()
        {ending}
    """
    result, outcome = against(source, until_failure)
    assert result.returncode == code
    assert code or not result.stderr
    assert words in str(cause(outcome, PeerFailed))


@pytest.mark.parametrize("parent", ["the main process", "a child too"])
def test_an_exit_without_closing_does_not_wait_for_a_child_that_waits_for_it(parent):
    source = f"""
        import multiprocessing
        fork = multiprocessing.get_context("fork")

        def child(address):
            own = blocking.Listener.bind("127.0.0.1")
            try:
                blocking.open_mesh(1, own, [address, own.address]).close(60)
            except CollectiveErrorGroup as failure:
                print(causes(failure)[0].type_name)

        def parent():
            own = blocking.Listener.bind("127.0.0.1")
            fork.Process(target=child, args=[own.address]).start()
            blocking.open_mesh(0, own, [own.address, "127.0.0.1:1"])

        blocking.open_mesh(*arguments).close()
        parent() if {parent == "the main process"} else fork.Process(target=parent).start()
    """
    assert printed(against(source, id)[0]) == ["RuntimeError"]


def test_a_killed_process_is_named_while_the_survivor_computes():
    source = """
        with blocking.open_mesh(*arguments) as mesh:
            mesh.wait_stop_requested()
            os.kill(os.getpid(), signal.SIGKILL)
    """

    def body(mesh):
        mesh.request_stop()
        while mesh.failure is None:
            pass

    assert cause(against(source, body)[1], PeerClosed).rank == 0


def test_ctrl_c_under_asyncio_run_ends_the_block_and_tells_the_peer():
    source = """
        from trio_collective.asyncio import open_mesh

        async def main():
            async with open_mesh(*arguments) as mesh:
                signal_once_waiting(mesh, signal.SIGINT)
                await mesh.mailbox("box").receive()

        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            print("interrupted")
    """
    result, outcome = against(source, until_failure)
    assert printed(result) == ["interrupted"]
    assert cause(outcome, PeerFailed).rank == 0
