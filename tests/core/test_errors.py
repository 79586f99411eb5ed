"""The errors' messages, and their life as exceptions."""

import copy
import pickle

import attrs
import pytest

import trio_collective
from trio_collective import (
    Abandoned,
    CollectiveError,
    CollectiveErrorGroup,
    ConnectTimeout,
    Deadlock,
    DecodeError,
    Desync,
    HandshakeError,
    InvalidGroup,
    LengthMismatch,
    NoQuorum,
    PeerClosed,
    PeerFailed,
    PeerLost,
    Tag,
    TransportError,
    causes,
)
from trio_collective._core.errors import situate

REDUCE = Tag("all_reduce", "tp", 41, (0, 2), op="MAX", dtype="int64", shape=(3,))
BROADCAST = Tag("broadcast", "tp", 41, (0, 2), root=0)
BARRIER = Tag("barrier", 0, 7, (0, 1, 2), label="saved", lane="side")
SAME_ORDER = "every member must make the same calls in the same order"

TAGS = {
    "call 41, all_reduce(MAX, int64[3])": REDUCE,
    "call 41, all_reduce(MAX, int64)": attrs.evolve(REDUCE, shape=()),
    "call 41, broadcast(root=0)": BROADCAST,
    "call 7, barrier(label='saved')": BARRIER,
    "call 7, barrier(label=0)": attrs.evolve(BARRIER, label=0),
    "mailbox.receive()": Tag("mailbox.receive", "jobs", 0),
    "the end of the block": Tag("end", 0, 0),
}

# As rank 0 reports them, knowing where rank 2 runs.
MESSAGES = {
    "closed": (
        PeerClosed(2),
        "rank 2 (node2, pid 77) left the mesh: its connection closed without a reason, "
        "so look for a crash or a kill in its log",
    ),
    "finished": (
        PeerClosed(1, BARRIER),
        "rank 1 has finished, but call 7, barrier(label='saved') in group 0 on lane 'side' "
        "still needs it",
    ),
    "finished, with mail awaited": (
        PeerClosed(1, Tag("mailbox.receive", "jobs", 0)),
        "rank 1 has finished, but mailbox.receive() on mailbox 'jobs' still needs it",
    ),
    "failed": (
        PeerFailed(2, None, "KeyError", "'lr'", "Traceback:\n  train.py\nKeyError: 'lr'\n"),
        "rank 2 (node2, pid 77) failed with KeyError: 'lr'\n"
        "  | Traceback:\n"
        "  |   train.py\n"
        "  | KeyError: 'lr'",
    ),
    "cancelled": (PeerFailed(1, type_name="Cancelled"), "rank 1 failed with Cancelled"),
    "lost": (
        PeerLost(2),
        "rank 2 (node2, pid 77) is lost: it stopped answering, "
        "so check its process, its machine and the network to it",
    ),
    "another call": (
        Desync(2, REDUCE, BROADCAST, 0),
        "rank 2 (node2, pid 77) is out of step in group 'tp':\n"
        "  this rank (0): call 41, all_reduce(MAX, int64[3])\n"
        "  rank 2:        call 41, broadcast(root=0)\n" + SAME_ORDER,
    ),
    "other members, seen by a third rank": (
        Desync(2, BROADCAST, attrs.evolve(BROADCAST, members=(2, 0)), 1),
        "rank 2 (node2, pid 77) is out of step in group 'tp':\n"
        "  rank 1: call 41, broadcast(root=0) with members [0, 2]\n"
        "  rank 2: call 41, broadcast(root=0) with members [2, 0]\n" + SAME_ORDER,
    ),
    "a frame left over": (
        Desync(1, Tag("end", 0, 0), BROADCAST, 0, {1: (REDUCE, BROADCAST), 0: (REDUCE,)}),
        "rank 1 is out of step:\n"
        "  this rank (0): the end of the block\n"
        "  rank 1:        call 41, broadcast(root=0) in group 'tp'\n"
        "last calls of this rank (0):\n"
        "  call 41, all_reduce(MAX, int64[3]) in group 'tp'\n"
        "last calls of rank 1:\n"
        "  call 41, all_reduce(MAX, int64[3]) in group 'tp'\n"
        "  call 41, broadcast(root=0) in group 'tp'\n" + SAME_ORDER,
    ),
    "deadlock": (
        Deadlock(2, REDUCE, BROADCAST, 0, cycle=(0, 2), calls=(REDUCE, BROADCAST)),
        "ranks 0 and 2 wait on each other:\n"
        "  rank 0:                 call 41, all_reduce(MAX, int64[3]) in group 'tp', "
        "waits for rank 2\n"
        "  rank 2 (node2, pid 77): call 41, broadcast(root=0) in group 'tp', waits for rank 0\n"
        "make the calls on one lane in the same order on every rank, or use on_lane",
    ),
    "lengths": (
        LengthMismatch(2, 3, 4, 0, REDUCE),
        "rank 2 (node2, pid 77) passed 4 values where this rank (0) passed 3 to call 41, "
        "all_reduce(MAX, int64[3]) in group 'tp'; every member must pass the same number",
    ),
    "abandoned": (
        Abandoned(1, REDUCE, (2, 4, 5), {2: "it has finished"}),
        "rank 1 was cancelled half-way through call 41, all_reduce(MAX, int64[3]) in group 'tp', "
        "waiting for ranks 2, 4 and 5\n"
        "  rank 2 (node2, pid 77): it has finished\n"
        "a call cannot be resumed; to stop a loop cleanly, use request_stop and ticks",
    ),
    "undecodable": (
        DecodeError(2, "EOFError: no input"),
        "an object from rank 2 (node2, pid 77) could not be decoded: EOFError: no input",
    ),
    "timeout": (
        ConnectTimeout((3,), ("rank 3 at node3:1: no answer",)),
        "rank 3 did not connect in time\n  rank 3 at node3:1: no answer",
    ),
    "handshake": (HandshakeError("rank 1 has a different secret"), "rank 1 has a different secret"),
    "transport": (
        TransportError("it sent a malformed control frame", 2),
        "the connection to rank 2 (node2, pid 77) failed: it sent a malformed control frame",
    ),
    "no quorum": (
        NoQuorum(("a:1",), ("a:1", "b:1", "c\x1b:1")),
        "the team could form no generation in time: of its voters, this member could count on a:1, "
        "and not on b:1, c\\x1b:1",
    ),
    "no quorum, with every voter reached": (
        NoQuorum(("a:1", "b:1"), ("a:1", "b:1")),
        "the team could form no generation in time, though this member reached every voter: "
        "a:1, b:1",
    ),
    "transport, with no peer": (TransportError("the port is taken"), "the port is taken"),
}
LEAVES = [situate(error, 0, {2: ("node2", 77)}) for error, _ in MESSAGES.values()]
COPIERS = {
    "pickle 0": lambda value: pickle.loads(pickle.dumps(value, 0)),
    "pickle 5": lambda value: pickle.loads(pickle.dumps(value, 5)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize(("text", "tag"), TAGS.items())
def test_a_tag_prints_like_the_call(text, tag):
    assert str(tag) == text


@pytest.mark.parametrize(("error", "text"), MESSAGES.values(), ids=MESSAGES)
def test_messages(error, text):
    assert str(error) == text


def test_a_desync_says_who_skipped_a_call_that_it_refused():
    old, refused = (attrs.evolve(REDUCE, sequence=n, refused=True) for n in (39, 41))
    later = attrs.evolve(REDUCE, sequence=42)
    lines = str(Desync(2, REDUCE, later, 0, {2: (old, refused, later)})).splitlines()
    assert "  call 39, all_reduce(MAX, int64[3]) in group 'tp' (refused)" in lines
    assert [line for line in lines if "skipped" in line] == [
        "rank 2 skipped call 41, all_reduce(MAX, int64[3]): it refused its arguments, "
        "and a refused call still uses up its place"
    ]


def test_every_leaf_has_its_parent_and_a_pinned_message():
    exported = [getattr(trio_collective, name) for name in trio_collective.__all__]
    leaves = {cls for cls in exported if isinstance(cls, type) and issubclass(cls, CollectiveError)}
    assert {type(error) for error in LEAVES} == leaves - {CollectiveError}
    parents = {PeerFailed: PeerClosed, PeerLost: PeerClosed, Deadlock: Desync}
    for cls in leaves - {CollectiveError}:
        assert cls.__base__ is parents.get(cls, CollectiveError)
    assert InvalidGroup.__base__ is ValueError


@pytest.mark.parametrize(
    ("error", "culprits"),
    [
        (PeerClosed(2), (2,)),
        (PeerFailed(2), (2,)),
        (PeerLost(0), (0,)),
        (Desync(2, REDUCE, REDUCE, 0), (2,)),
        (Deadlock(3, REDUCE, REDUCE, 1, {}, (1, 3, 0)), (0, 1, 3)),
        (LengthMismatch(2, 1, 3, 0), (2,)),
        (Abandoned(1, REDUCE, (2, 4)), (2, 4)),
        (DecodeError(2), (2,)),
        (ConnectTimeout((1, 3)), (1, 3)),
        (TransportError("", 2), (2,)),
        (TransportError(""), ()),
        (HandshakeError(""), ()),
        (NoQuorum((), ("a:1",)), ()),
    ],
)
def test_culprits_are_the_ranks_to_look_at(error, culprits):
    assert error.culprits == culprits


def test_host_and_pid_are_those_of_the_rank_named_if_known():
    places = [
        (MESSAGES[key][0].host, MESSAGES[key][0].pid) for key in ("lost", "finished", "timeout")
    ]
    assert places == [("node2", 77), (None, None), (None, None)]


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_every_leaf_survives_pickling_and_copying(copier):
    for error in LEAVES:
        twin = copier(error)
        assert (type(twin), str(twin)) == (type(error), str(error))
        assert attrs.asdict(twin) == attrs.asdict(error)


def test_a_note_survives_pickling():
    error = Abandoned(1, REDUCE, (4,), {4: "it is in no call"})
    error.add_note("a note")
    twin = pickle.loads(pickle.dumps(error))
    assert (str(twin), twin.__notes__) == (str(error), ["a note"])


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_the_group_survives_pickling_and_copying(copier):
    twin = copier(CollectiveErrorGroup("rank 0's mesh failed", LEAVES))
    assert (type(twin), twin.message) == (CollectiveErrorGroup, "rank 0's mesh failed")
    assert list(map(str, twin.exceptions)) == list(map(str, LEAVES))


def test_pickles_name_no_private_module():
    assert b"trio_collective._" not in pickle.dumps(CollectiveErrorGroup("failed", LEAVES))


def test_the_group_keeps_its_type_when_split():
    lost, late = PeerLost(1), ConnectTimeout((2,))
    group = CollectiveErrorGroup("failed", [lost, late])
    parts = [*group.split(PeerClosed), group.subgroup(ConnectTimeout)]
    assert [(type(part), part.message, part.exceptions) for part in parts] == [
        (CollectiveErrorGroup, "failed", (leaf,)) for leaf in (lost, late, late)
    ]


def test_except_star_keeps_the_type_of_what_it_catches_and_of_the_rest():
    lost, late, caught = PeerLost(1), ConnectTimeout((2,)), []
    with pytest.raises(CollectiveErrorGroup) as rest:
        try:
            raise CollectiveErrorGroup("failed", [lost, late])
        except* PeerClosed as group:
            caught.append((type(group), group.exceptions))
    assert caught == [(CollectiveErrorGroup, (lost,))]
    assert rest.value.exceptions == (late,)


def test_causes_finds_each_leaf_once_in_any_nest():
    first, lookalike = PeerClosed(1), PeerClosed(1)
    inner = ExceptionGroup("inner", [ValueError(), CollectiveErrorGroup("", [first, lookalike])])
    nest = BaseExceptionGroup("outer", [CollectiveErrorGroup("", [first]), SystemExit(), inner])
    assert list(map(id, causes(nest))) == [id(first), id(lookalike)]


def test_causes_of_what_is_no_group():
    leaf = PeerLost(1)
    assert causes(leaf) == [leaf]
    assert causes(ValueError()) == causes(ExceptionGroup("", [ValueError()])) == []
