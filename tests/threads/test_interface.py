"""Both front ends have all that trio's classes have, with the same arguments and types."""

import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import trio_collective
import trio_collective.asyncio
from trio_collective import blocking

either = pytest.mark.parametrize("module", [blocking, trio_collective.asyncio])
CLASSES = ["Group", "Listener", "Mailbox", "Mesh"]


def public(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@either
@pytest.mark.parametrize("name", CLASSES)
def test_every_public_name_of_a_trio_class_has_its_counterpart(module, name):
    original, counterpart = getattr(trio_collective, name), getattr(module, name)
    own = {"submit", "timeout", "on_failure", "close"} if counterpart is blocking.Mesh else set()
    assert public(counterpart) == public(original) | own
    for member in public(original):
        theirs, ours = getattr(original, member), getattr(counterpart, member)
        assert isinstance(ours, property) == isinstance(theirs, property), member
        if callable(theirs):
            assert parameters(ours) == parameters(theirs), member
            awaited = inspect.iscoroutinefunction(theirs) and module is not blocking
            assert inspect.iscoroutinefunction(ours) == awaited, member
            assert ours.__doc__ or not theirs.__doc__, member


@either
@pytest.mark.parametrize("name", ["join_mesh", "open_mesh"])
def test_the_openers_take_trios_arguments(module, name):
    assert parameters(getattr(module, name)) == parameters(getattr(trio_collective, name))


@either
def test_every_public_names_hints_can_be_read_and_the_openers_have_trios(module):
    for name in CLASSES:
        cls = getattr(module, name)
        for member in [cls, cls.__init__, *(getattr(cls, member) for member in public(cls))]:
            typing.get_type_hints(getattr(member, "fget", member))
    for name in ("join_mesh", "open_mesh"):
        opener = getattr(module, name)
        ours, theirs = map(typing.get_type_hints, (opener, getattr(trio_collective, name)))
        assert ours.keys() == theirs.keys()
        assert ours["return"] == inspect.signature(opener).return_annotation
        assert module.Mesh in (ours["return"], *typing.get_args(ours["return"]))


@pytest.mark.long
def test_mypy_infers_the_results_and_rejects_the_mistakes():
    sample = Path(__file__).with_name("typing_sample.py")
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", sample],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_plain_with_under_asyncio_says_what_to_write():
    with pytest.raises(TypeError, match="use `async with`"), trio_collective.asyncio.join_mesh():
        pass
