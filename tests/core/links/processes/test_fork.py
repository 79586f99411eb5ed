"""A forked child neither hides its parent's death, nor uses or harms its parent's mesh."""

import os
import signal

from .support import connected, finish


def test_a_sleeping_child_does_not_hide_that_its_parent_was_killed():
    with connected(3, liveness=float("inf")) as (parent, *others):
        parent.tell("fork", "sleeps")
        child = parent.expect("forked")
        parent.signal(signal.SIGKILL)
        for rank in others:
            assert rank.blames() == [("PeerClosed", 0)]
        assert os.getpgid(child) == parent.pid


def test_a_child_that_lives_or_exits_leaves_its_parents_mesh_intact():
    with connected(2) as ranks:
        ranks[0].tell("fork", "exits")
        assert ranks[0].expect("reaped") == 0
        ranks[1].tell("fork", "sleeps")
        ranks[1].expect("forked")
        finish(ranks)


def test_a_child_cannot_use_the_mesh():
    with connected(2) as ranks:
        ranks[0].tell("fork", "calls")
        refusal = "ClosedResourceError: a mesh cannot be used in a forked child"
        assert ranks[0].expect("called") == [refusal] * 3
        assert ranks[0].expect("reaped") == 0
        ranks[1].tell("stop_requested")
        assert ranks[1].expect("stop_requested") is False
        finish(ranks)
