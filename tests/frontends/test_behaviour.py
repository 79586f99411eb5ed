"""The behaviour suite again, through `blocking` and `asyncio`.

A test applies if it takes any transport and needs nothing of trio: no virtual time, nursery or
cancel scope. The other modules here say the rest in each front end's own terms.
"""

import importlib
import inspect
import pkgutil
import re

import pytest

from .. import arrays, behaviour
from ..behaviour.conftest import either_wire, warnings_logged  # noqa: F401
from .transports import Asyncio, Blocking, TrioNames

DOES_NOT_APPLY = {
    # These need trio after all, in a helper or for virtual time.
    "test_an_error_raised_while_handling_a_failure_stays_the_bodys_own",
    "test_they_are_named_through_a_tree_too",
    # A thread may hear of the mismatch before it has made its call, and so cannot take sides.
    "test_everyone_else_names_the_rank_that_strays",
    "test_lengths_on_two_sides_of_a_threshold_are_a_length_mismatch",
    "test_lengths_that_pick_different_algorithms_are_a_length_mismatch",
    # Only trio has `wrap_streams`.
    "test_a_trusting_pickle_needs_no_secret_off_tcp",
}
# Under asyncio, a call that has not begun is in no deadlock.
BLOCKING_ONLY = {
    "test_a_deadlock_through_a_tree_is_found",
    "test_members_that_each_take_themselves_for_the_root_do_not_hang",
}


def pytest_generate_tests(metafunc):
    kinds = [Blocking] if metafunc.function.__name__ in BLOCKING_ONLY else [Blocking, Asyncio]
    metafunc.parametrize("transport", kinds, indirect=True, ids=lambda kind: kind.__name__.lower())


@pytest.fixture
def transport(request, monkeypatch):
    transport = request.param()
    if "trio" in request.function.__globals__:
        monkeypatch.setitem(request.function.__globals__, "trio", TrioNames(transport))
    return transport


@pytest.fixture
def memory(transport):
    return transport


def _applies(test):
    fixtures = set(inspect.signature(test).parameters)
    uses = set(re.findall(r"\btrio\.(\w+)", inspect.getsource(test)))
    return fixtures & {"transport", "memory"} and uses <= TrioNames.AVAILABLE


def _collect():
    for package in (behaviour, arrays):
        for found in pkgutil.iter_modules(package.__path__):
            # Importing torch is slow, and a tensor crosses threads like any other value.
            if not found.name.startswith("test_") or found.name == "test_tensors":
                continue
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            for name, test in vars(module).items():
                if name.startswith("test_") and name not in DOES_NOT_APPLY and _applies(test):
                    yield f"{found.name}__{name.removeprefix('test_')}", test


globals().update(_collect())
