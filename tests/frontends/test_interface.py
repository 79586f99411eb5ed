"""Both front ends have all that trio's classes have, with the same arguments and types."""

import inspect
import subprocess
import sys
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
