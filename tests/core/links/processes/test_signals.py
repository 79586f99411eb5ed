"""Ranks that are killed, interrupted or stopped.

After every mesh, `rank.py` checks that it holds the descriptors and tasks that it held before.
"""

import signal
import socket
import time

import pytest

from ...connect.support import reserved
from .support import bind, connect, connected, finish, started


@pytest.mark.parametrize("wire_is_busy", [False, True], ids=["idle", "with data unread"])
def test_a_waiting_rank_and_a_busy_one_both_name_the_killed_one(wire_is_busy):
    with connected(3) as (waiting, busy, killed):
        busy.tell("block")
        busy.expect("blocked")
        waiting.tell("gather", 2**24 if wire_is_busy else 1)
        waiting.expect("waiting")
        killed.signal(signal.SIGKILL)
        # The busy rank is held until the waiting one has failed, and closed its connections.
        [cause] = waiting.expect("failed")["causes"]
        assert (cause["type"], cause["rank"], cause["pid"]) == ("PeerClosed", 2, killed.pid)
        busy.tell("carry on")
        blamed = busy.blames()
        assert ("PeerClosed", 2) in blamed
        # A notice that is stuck behind unread data may be lost.
        assert wire_is_busy or len(blamed) == 1


@pytest.mark.parametrize("number", [0, 1], ids=["accepting", "dialling"])
@pytest.mark.parametrize("way", ["open_mesh", "join_mesh"])
def test_sigint_while_connecting(way, number):
    # This port takes connections, and never answers them.
    with started(1) as [rank], socket.create_server(("127.0.0.1", 0)) as silent, reserved() as free:
        other = f"127.0.0.1:{silent.getsockname()[1]}"
        if way == "open_mesh":
            [own] = bind([rank])
            rank.tell("open", number, [other, own] if number else [own, other], {})
        else:
            rank.tell("join", other if number else free, number, 2)
        rank.expect("connecting")
        rank.signal(signal.SIGINT)
        rank.expect("interrupted")


@pytest.mark.parametrize(
    ("order", "event"),
    [(["gather", 1], "waiting"), (["spin"], "spinning")],
    ids=["in a call", "in its own code"],
)
def test_sigint_comes_out_as_itself_and_the_peer_is_told(order, event):
    with connected(2) as (interrupted, peer):
        interrupted.tell(*order)
        interrupted.expect(event)
        interrupted.signal(signal.SIGINT)
        interrupted.expect("interrupted")
        [cause] = peer.expect("failed")["causes"]
        assert (cause["type"], cause["rank"]) == ("PeerFailed", 0)
        assert "failed with KeyboardInterrupt" in cause["text"]


def test_sigint_does_not_wait_for_a_peer_that_reads_nothing():
    with connected(2) as (interrupted, stopped):
        stopped.stop()
        interrupted.tell("broadcast", 2**26)
        interrupted.expect("waiting")
        interrupted.signal(signal.SIGINT)
        interrupted.expect("interrupted")


def test_sigint_under_load_comes_out_as_itself_wherever_it_lands():
    with started(3) as ranks:
        for turn in range(30):
            connect(ranks)
            for rank in ranks:
                rank.tell("load")
            for rank in ranks:
                rank.expect("loaded")
            time.sleep(turn / 3000)  # to land somewhere else each time
            victim = turn % 3
            ranks[victim].signal(signal.SIGINT)
            ranks[victim].expect("interrupted")
            for rank in ranks[:victim] + ranks[victim + 1 :]:
                assert [blamed for _, blamed in rank.blames()] == [victim]


def test_a_stopped_rank_with_64_mib_on_its_way_is_not_lost():
    liveness = 2
    with connected(3, liveness=liveness) as ranks:
        ranks[1].stop()
        for rank in ranks:
            rank.tell("broadcast", 2**26)
        ranks[0].expect("waiting")
        time.sleep(2.5 * liveness)  # the pause is what is tested
        ranks[1].signal(signal.SIGCONT)
        for rank in ranks[1:]:
            rank.expect("waiting")
        assert [rank.expect("broadcast") for rank in ranks] == [True] * 3
        finish(ranks)
