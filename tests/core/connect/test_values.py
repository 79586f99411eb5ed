"""Times, whole numbers and switches, as people type them."""

import os
import socket
import sys
from datetime import timedelta

import numpy as np
import pytest

from trio_collective import ConnectTimeout, Settings
from trio_collective._checks import as_int, as_seconds
from trio_collective._core.connect.interfaces import interface_address
from trio_collective._core.connect.variables import trace_directory

from .support import both_openers, member, run_hosts, seeds
from .test_launchers import launched_with


@pytest.mark.parametrize(
    "five",
    [
        5,
        np.int8(5),
        np.float32(5),
        timedelta(seconds=5),
        np.timedelta64(5, "s"),
        np.timedelta64(5000, "ms"),
        np.timedelta64(5 * 10**9, "ns"),
    ],
    ids=repr,
)
def test_a_time_may_be_any_number_or_timedelta(five):
    settings = Settings(liveness=five, unresponsive=five, stall_warning=five)
    for seconds in (settings.liveness, settings.unresponsive, settings.stall_warning):
        assert (type(seconds), seconds) == (float, 5.0)


@both_openers
@seeds(1)
async def test_a_timeout_may_be_a_timedelta(opener):
    [result] = await run_hosts(member(opener, 0, 2, timeout=timedelta(minutes=2)))
    assert result.cause(ConnectTimeout) and result.at == 120


@pytest.mark.parametrize(
    "value",
    [
        True,
        np.True_,
        "5",
        np.timedelta64(1, "M"),
        np.timedelta64("NaT", "s"),
        np.datetime64(5, "s"),
        timedelta(seconds=-1),
        timedelta(0),
    ],
    ids=repr,
)
def test_what_is_no_definite_and_positive_time_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="liveness must be"):
        as_seconds(value, "liveness")


def test_a_whole_number_may_be_numpys_but_no_duration():
    assert [type(as_int(n, "seed")) for n in (np.uint64(3), np.array(3))] == [int, int]
    with pytest.raises(TypeError, match="seed must be an int"):
        as_int(np.timedelta64(3, "ns"), "seed")


@pytest.mark.parametrize("word", ["0", "false", "False", " OFF\n", "no", "none", "disabled", ""])
def test_a_word_for_off_turns_tracing_off(word):
    with launched_with({"TRIO_COLLECTIVE_TRACE": word}):
        assert trace_directory() is None


@pytest.mark.parametrize("folder", ["./off", "~/traces"])
def test_any_other_value_is_the_folder_for_traces(folder):
    with launched_with({"TRIO_COLLECTIVE_TRACE": folder}):
        assert trace_directory() == os.path.expanduser(folder)


def test_an_interface_may_be_given_by_its_address():
    assert interface_address("10.1.0.3", "VARIABLE") == "10.1.0.3"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows takes only an address")
def test_an_interface_may_be_given_by_its_name_and_a_wrong_name_lists_the_right_ones():
    loopback = socket.if_indextoname(1)
    assert interface_address(loopback, "VARIABLE") == "127.0.0.1"
    with pytest.raises(ValueError, match=rf"VARIABLE names 'l0'.*one of .*\b{loopback}\b"):
        interface_address("l0", "VARIABLE")
