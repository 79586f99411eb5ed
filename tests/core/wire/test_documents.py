"""The numbers and keys in docs/limits.md and docs/wire.md are those of the code."""

import inspect
import re
import typing
from pathlib import Path

import attrs
import pytest

from trio_collective import Settings, open_mesh
from trio_collective._core.api import arrays, blocks, tree
from trio_collective._core.connect import connector
from trio_collective._core.engine import outcome, session, waits
from trio_collective._core.errors import Cause
from trio_collective._core.wire import control, hello, limits

from . import spec

DOCS = Path(__file__).parents[3] / "docs"
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}

# By the words with which each row begins.
LIMITS = {
    "A payload": Settings().max_payload,
    "Unconsumed data": Settings().window,
    "What a message counts": limits.OVERHEAD,
    "Ranks in a mesh": limits.MAX_RANKS,
    "Lanes and mailboxes": limits.MAX_ROUTES,
    "A group id": limits.MAX_NAME,
    "Dimensions": limits.MAX_DIMENSIONS,
    "A signature": spec.HEADER.unpack(b"\xff" * spec.HEADER.size)[2],
    "One piece": limits.MAX_PIECE,
    "A control message": limits.MAX_CONTROL,
    "The message of": outcome.MESSAGE_LENGTH,
    "Its traceback": outcome.TRACEBACK_LENGTH,
    "Recent calls": waits.RECENT_CALLS,
    "A handshake message": limits.MAX_HANDSHAKE,
    "Time for a caller": connector.HANDSHAKE_TIME,
    "Callers": connector.SPARE_HANDSHAKES,
    "Time to connect": inspect.signature(open_mesh).parameters["timeout"].default,
    "Time that a host": Settings().liveness,
    "Time that a call": Settings().stall_warning,
    "Time for which": session.GRACE,
}


def table(page, heading):
    """The rows of the table whose first column has this heading."""
    text = (DOCS / page).read_text(encoding="utf-8")
    lines = text[text.index(f"\n| {heading} |") + 1 :].split("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def number(cell):
    figure, unit, *_ = [*cell.split(), ""]
    return float(figure) * UNITS.get(unit, 1)


@pytest.mark.parametrize("start", LIMITS)
def test_the_table_of_limits_has_the_codes_number(start):
    what, limit, *_ = next(row for row in table("limits.md", "What") if row[0].startswith(start))
    assert number(limit) == LIMITS[start], what


def test_the_thresholds_are_the_codes():
    constants = {name.lstrip("_"): value for name, value in (vars(tree) | vars(arrays)).items()}
    constants |= {"BLOCK": blocks.BLOCK, "AHEAD": blocks.AHEAD}
    documented = {name.strip("`"): number(value) for name, value in table("wire.md", "Constant")}
    assert documented == {name: value for name, value in constants.items() if type(value) is int}


@pytest.mark.parametrize(
    ("heading", "union"),
    [
        ("Cause", Cause),
        ("Handshake message", hello.Handshake),
        ("Control message", control.Control),
    ],
)
def test_every_record_is_specified_with_its_keys(heading, union):
    documented = {
        name.strip("`"): re.findall(r"`(.+?)`", keys)
        for name, keys, *_ in table("wire.md", heading)
    }
    assert documented == {
        cls.__name__: [
            field.name + "?" * (field.default is not attrs.NOTHING)
            for field in attrs.fields(cls)
            if field.init
        ]
        for cls in typing.get_args(union)
    }
