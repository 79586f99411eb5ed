"""docs/api.md keeps up with the public names, their members and their signatures."""

import enum
import inspect
import re
from pathlib import Path

import pytest

import trio_collective
from trio_collective import CollectiveErrorGroup, blocking, join_team, testing
from trio_collective import asyncio as for_asyncio
from trio_collective._cli import main

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()


def section(title):
    found = re.search(rf"^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", PAGE, re.S | re.M)
    return found and found[1]


def entry(name):
    """The section about a name, or else the row or the line that begins with it."""
    row = re.search(rf"^(\| )?`(await )?{name}\(.*|^\| `{name}`.*", PAGE, re.M)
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


def assert_call_is_spelled(name, function, text, before=""):
    spelled = re.escape(f"{before}{spell_call(name, function)}`")
    assert re.search(spelled, text), spell_call(name, function)
    awaited = re.search(rf"`await \w*{spelled}", text)
    assert bool(awaited) == inspect.iscoroutinefunction(function), name


def assert_members_are_described(cls, names, text):
    for name in names:
        value = getattr(cls, name, None)
        if inspect.isfunction(value) or inspect.ismethod(value):
            assert_call_is_spelled(name, value, text, before=".")
        else:
            assert f".{name}`" in text


def public_members(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("module", "name"),
    [
        pytest.param(module, name, id=name)
        for module in (trio_collective, testing)
        for name in module.__all__
    ],
)
def test_a_public_name_is_described_in_full(module, name):
    thing, text = getattr(module, name), entry(name)
    if isinstance(thing, type):
        assert_members_are_described(thing, members(thing), text)
    else:
        assert_call_is_spelled(name, thing, text)


@pytest.mark.parametrize("module", [blocking, for_asyncio], ids=lambda module: module.__name__)
def test_a_front_end_is_described_by_how_it_differs(module):
    text = section(f"`{module.__name__}`")
    for name in module.__all__:
        assert f"`{name}`" in text
        ours, trios = getattr(module, name), getattr(trio_collective, name)
        if not isinstance(ours, type):
            assert spell_call(name, ours) == spell_call(name, trios)
            continue
        assert_members_are_described(ours, public_members(ours) - members(trios), text)
        for member in members(trios) & public_members(trios):
            value, original = getattr(ours, member), getattr(trios, member)
            if callable(original):
                assert spell_call(member, value) == spell_call(member, original)


async def test_a_team_and_its_generation_are_described(autojump_clock):
    async with testing.open_cluster(1) as cluster:

        async def describe(address):
            async with join_team(address, [address]) as team:
                async for generation in team:
                    async with generation:
                        for cls in type(team), type(generation):
                            assert_members_are_described(cls, members(cls), section("Teams"))

        cluster.start(describe, cluster.address(0))


@pytest.mark.parametrize("command", ["run", "check", "trace"])
def test_every_option_of_a_command_is_listed(command, capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    option = r"(?<![\w-])--?[a-z]+"
    [row] = re.findall(rf"^\| `trio-collective {command} .*", section("Command line"), re.M)
    offered = set(re.findall(option, capsys.readouterr().out)) - {"-h", "--help"}
    assert set(re.findall(option, row)) == offered


def test_every_variable_is_listed():
    variable = r"\bTRIO_COLLECTIVE_[A-Z_]*[A-Z]\b"
    sources = Path(trio_collective.__file__).parent.rglob("*.py")
    used = {name for path in sources for name in re.findall(variable, path.read_text("utf-8"))}
    used |= {f"TRIO_COLLECTIVE_TLS_{field.upper()}" for field in members(trio_collective.TLS)}
    assert set(re.findall(variable, section("Environment variables"))) == used
