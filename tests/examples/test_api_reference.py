"""docs/api.md keeps up with the public names, their members and their signatures."""

import enum
import inspect
import re
from pathlib import Path

import attrs
import pytest

import trio_collective
from trio_collective import CollectiveErrorGroup
from trio_collective.testing import run_ranks

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()


def section(title):
    found = re.search(rf"^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", PAGE, re.S | re.M)
    return found and found[1]


def entry(name):
    """The section about a name, or else its row of a table."""
    row = re.search(rf"^\| `{name}[`(].*", PAGE, re.M)
    assert section(f"`{name}`") or row, f"{name} has no entry"
    return section(f"`{name}`") or row[0]


def members(cls):
    if issubclass(cls, enum.Enum):
        return set(cls.__members__)
    if cls is CollectiveErrorGroup:
        return set()  # it only overrides what ExceptionGroup has
    names = {*vars(cls), *inspect.get_annotations(cls)}
    return {name for name in names if not name.startswith("_")}


def spell_call(name, function):
    """A call as the page writes it: no annotations, no self, and no mark after positionals."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace("'", '"').replace(", /", "")


@pytest.mark.parametrize("name", trio_collective.__all__)
def test_a_public_name_is_described_in_full(name):
    thing, text = getattr(trio_collective, name), entry(name)
    if not isinstance(thing, type):
        assert f"`{spell_call(name, thing)}`" in text
        return
    for member in members(thing):
        value = getattr(thing, member, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        spelled = f".{spell_call(member, value) if is_method else member}`"
        assert spelled in text
        if is_method:
            awaited = re.search(rf"`await \w*{re.escape(spelled)}", text)
            assert bool(awaited) == inspect.iscoroutinefunction(value), member


async def test_every_field_of_the_statistics_is_described():
    async def snapshot(mesh):
        return mesh.statistics()

    statistics, _ = await run_ranks(2, snapshot)
    records = {
        "The mesh": statistics,
        "A lane": statistics.lanes[""],
        "A peer": statistics.peers[1],
    }
    for title, record in records.items():
        [table] = re.findall(rf"^\| {title}'s record.*?\n\n", section("Statistics"), re.S | re.M)
        assert set(re.findall(r"`\.(\w+)`", table)) == set(attrs.fields_dict(type(record)))
