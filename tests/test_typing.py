import importlib
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_mypy_infers_the_results_rejects_the_mistakes_and_accepts_the_examples():
    examples = sorted(ROOT.glob("docs/examples/*.py"))
    assert examples
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "tests/typing_sample.py", *examples],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def functions_of(public):
    members = vars(public).values() if isinstance(public, type) else [public]
    for member in members:
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if inspect.isfunction(function):
            yield function
            yield from typing.get_overloads(function)


@pytest.mark.parametrize("module", ["", ".testing", ".blocking", ".asyncio"])
def test_every_public_annotation_can_be_resolved_at_run_time(module):
    package = importlib.import_module(f"trio_collective{module}")
    publics = [getattr(package, name) for name in package.__all__]
    annotated = [*publics, *(function for public in publics for function in functions_of(public))]
    hints = [typing.get_type_hints(each) for each in annotated]
    assert any(hints)
