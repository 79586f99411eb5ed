"""A pytest plugin, `-p tests.platforms.sampling`, that runs a few cases of each test.

Under emulation there is time for every test, but not for all its parameters. The choice depends
only on the tests' ids, so a failure can be repeated.
"""

import collections
import sys
import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=1, help="how many cases of each test to run")


def place_in_line(item):
    """Cases on a transport that only Linux has would be skipped elsewhere, so they come last."""
    words = item.name.partition("[")[2].rstrip("]").split("-")
    would_skip = sys.platform != "linux" and not {"rings", "unix"}.isdisjoint(words)
    return would_skip, zlib.crc32(item.nodeid.encode())


@pytest.hookimpl(trylast=True)  # After -m and -k have made their choice.
def pytest_collection_modifyitems(config, items):
    cases = collections.defaultdict(list)
    for item in sorted(items, key=place_in_line):
        cases[item.path, item.originalname].append(item)
    chosen = {item for each in cases.values() for item in each[: config.getoption("cases")]}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
