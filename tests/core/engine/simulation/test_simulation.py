import itertools
import logging

import attrs
import pytest
import trio

from trio_collective import (
    Abandoned,
    ConnectTimeout,
    Deadlock,
    Desync,
    LengthMismatch,
    PeerClosed,
    PeerFailed,
    PeerLost,
)
from trio_collective._core.engine import deadlock
from trio_collective._core.engine.engine import Engine
from trio_collective._core.engine.peer import Peers
from trio_collective._core.wire.control import Failure
from trio_collective._core.wire.native import NativeFormat

from .collectives import Collective
from .oracle import Violation
from .plan import HARMLESS, METHODS, MISTAKES, Kind, draw_plan
from .seeds import Tally, describe, run_seed, seed_to_replay
from .steps import LastMail, Mail, NearDeadlock, Ring, Ticks, Work, WrongCall

SEEDS = range(420)


@pytest.fixture(autouse=True)
def no_stall_reports(caplog):
    """Those of the seeds that passed would bury the story of one that failed."""
    caplog.set_level(logging.ERROR, "trio_collective")


@pytest.fixture
def no_replay(monkeypatch):
    monkeypatch.delenv("TRIO_COLLECTIVE_SEED", raising=False)


def test_the_first_seeds_keep_the_promises():
    for seed in range(56) if (replayed := seed_to_replay()) is None else [replayed]:
        run_seed(seed)


def test_a_crash_while_slow_links_connect_is_not_blamed_on_those_that_hang_up():
    plan = run_seed(8012).plan
    assert (plan.fault.kind, plan.fault.after, plan.latency[1]) == (Kind.CRASH, "start", 1.25)


@pytest.mark.long
@pytest.mark.usefixtures("no_replay")
def test_every_kind_of_fault_is_struck_and_reported():
    tally = Tally()
    for seed in SEEDS:
        tally.add(run_seed(seed))

    assert {kind for kind, _ in tally.struck} == set(Kind) - {Kind.NONE}
    assert {kind for kind, _ in tally.reported} == set(Kind) - set(HARMLESS)
    at_any_point = itertools.product(
        [Kind.PAUSE, Kind.SHORT_PARTITION, Kind.LONG_PARTITION, Kind.CRASH, Kind.CANCEL_BLOCK],
        ["connecting", "body", "ending"],
    )
    assert set(tally.struck) >= set(at_any_point)
    assert {cause for _, cause in tally.reported} == {
        *(PeerClosed, PeerFailed, PeerLost, ConnectTimeout),
        *(Abandoned, Desync, LengthMismatch, Deadlock),
    }


def test_the_seeds_draw_every_kind_of_step():
    plans = [draw_plan(seed) for seed in SEEDS]
    steps = [step for plan in plans for step in plan.steps()]
    calls = [step for step in steps if isinstance(step, Collective)]
    rings = [step for step in steps if isinstance(step, Ring)]
    arrays = [call for call in calls if call.method == "all_reduce" and "array" in call.form]

    assert {plan.fault.kind for plan in plans} == set(Kind)
    assert set(map(type, steps)) == {
        *(Collective, Work, Mail, LastMail, Ticks),
        *(NearDeadlock, Ring, WrongCall),
    }
    assert {call.method for call in calls} == set(METHODS)
    assert {step.mistake for step in steps if isinstance(step, WrongCall)} == set(MISTAKES)
    assert {frozenset(ring.floods) for ring in rings} == set(map(frozenset, [[0], [1], [0, 1]]))
    assert any(call.method == "barrier" and len(call.members) > 16 for call in calls)
    assert any(call.size > 2**20 and len(call.members) > 1 for call in arrays)
    assert any(call.poll and call.method == "broadcast" for call in calls)
    assert any(plan.fault.one_way for plan in plans)


@pytest.mark.usefixtures("no_replay")
def test_a_seed_replays_exactly():
    def story(seed):
        result = run_seed(seed)
        return describe(result.plan, result.history)

    assert [story(seed) for seed in range(10)] == [story(seed) for seed in range(10)]


def leave_the_operator_and_label_unchecked(monkeypatch):
    signature = NativeFormat.signature
    monkeypatch.setattr(
        NativeFormat,
        "signature",
        lambda wire, tag: signature(wire, attrs.evolve(tag, op=None, label=None)),
    )


def have_followers_blame_themselves(monkeypatch):
    tell_all = Peers.tell_all

    def tell(peers, message):
        if isinstance(message, Failure):
            causes = tuple(attrs.evolve(cause, rank=peers.rank) for cause in message.causes)
            message = attrs.evolve(message, causes=causes)
        tell_all(peers, message)

    monkeypatch.setattr(Peers, "tell_all", tell)


def have_probes_ignore_deadlines(monkeypatch):
    monkeypatch.setattr(deadlock.DeadlockFinder, "_is_stopped", lambda *_: True)


def send_no_probes(monkeypatch):
    monkeypatch.setattr(deadlock.DeadlockFinder, "probe", lambda *_: None)


def leave_sockets_open(monkeypatch):
    attach = Engine.attach

    def attach_and_leak(*args):
        trio.socket.socket()
        attach(*args)

    monkeypatch.setattr(Engine, "attach", attach_and_leak)


@pytest.mark.usefixtures("no_replay")
@pytest.mark.parametrize(
    ("plant", "kinds", "complaint"),
    [
        (
            leave_the_operator_and_label_unchecked,
            [Kind.WRONG_CALL],
            "wrong data|after a wrong call",
        ),
        (have_followers_blame_themselves, [Kind.RAISE], "blames PeerFailed"),
        (have_probes_ignore_deadlines, HARMLESS, "blames Deadlock"),
        (send_no_probes, [Kind.DEADLOCK], "never ended"),
        (leave_sockets_open, [Kind.NONE], "left <fake socket"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, kinds, complaint):
    seeds = (seed for seed in itertools.count() if draw_plan(seed).fault.kind in kinds)
    plant(monkeypatch)
    with pytest.raises((Violation, ResourceWarning), match=complaint):
        for seed in itertools.islice(seeds, 200):
            run_seed(seed)
